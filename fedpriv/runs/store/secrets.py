"""A mechanism's secrets on disk, kept apart from the run folder, which people share."""

import os
from pathlib import Path

import platformdirs
import safetensors
import safetensors.numpy

from fedpriv.accounting.charge import Charge
from fedpriv.accounting.ledger import Ledger
from fedpriv.durable import replace_file, reserved_space
from fedpriv.errors import InputError
from fedpriv.federation.secret_store import SecretStore
from fedpriv.privacy.mechanism import Secrets
from fedpriv.runs.store.checkpoint import checksum

_VERSION = "2"  # version 1 does not name the charge that left it


def state_folder() -> Path:
    """Return where a simulation keeps its secrets."""
    return Path(
        os.environ.get("FEDPRIV_STATE") or platformdirs.user_state_dir("fedpriv")
    ).absolute()


class SecretFile(SecretStore):
    """One run's secrets, readable by their owner alone.

    It continues the secrets that the run's last charge left, or else starts a new history. A file
    that is lost, damaged, older than the ledger or written by another copy of the run cannot be
    continued: it would forget who has taken part.
    """

    def __init__(self, folder: Path, mechanism: str, run: str, ledger: Ledger) -> None:
        self._path = folder / f"{mechanism}-{run}.safetensors"
        self._run, self._ledger = run, ledger
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"Cannot create {folder}: {error.strerror}. Set FEDPRIV_STATE elsewhere."
            ) from None
        super().__init__(self._load())

    def require_space(self, size: int) -> None:
        """Raise OSError unless a new file of so many bytes would fit beside the old one."""
        with reserved_space(self._path.parent, size):
            pass

    def save(self) -> None:
        """Replace the file atomically."""
        metadata = _metadata(self.current) | {"version": _VERSION, "charge": self._steps()[-1].id}
        replace_file(self._path, safetensors.numpy.save(self.current.arrays, metadata), secret=True)

    def delete(self) -> None:
        """Delete the file, with any copy that a crash left."""
        for path in (self._path, self._path.with_name(f".{self._path.name}.partial")):
            path.unlink(missing_ok=True)

    def _steps(self) -> list[Charge]:
        return [c for c in self._ledger if c.run == self._run and c.release.history is not None]

    def _load(self) -> Secrets | None:
        steps = self._steps()
        if not steps:
            return None
        try:
            with safetensors.safe_open(self._path, "numpy") as file:
                metadata = file.metadata()
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (OSError, safetensors.SafetensorError):
            return None
        ids = [history[0] for charge in steps if (history := charge.release.history)]
        secrets = Secrets(id=ids[-1], step=ids.count(ids[-1]), arrays=arrays)
        expected = _metadata(secrets)
        versions = [{"version": "1"}, {"version": _VERSION, "charge": steps[-1].id}]
        return secrets if any(metadata == expected | version for version in versions) else None


def _metadata(secrets: Secrets) -> dict[str, str]:
    state = f"{secrets.id} {secrets.step}"
    return {"state": state, "checksum": checksum(state, secrets.arrays)}
