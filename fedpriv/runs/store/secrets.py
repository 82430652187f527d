"""A mechanism's secrets on disk, kept apart from the run folder, which people share."""

import json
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
from fedpriv.training.layout import Arrays

# Version 1 does not name the charge that left it, and version 2 has neither vectors nor an order.
_VERSION = "3"


def state_folder() -> Path:
    """Return where a simulation keeps its secrets."""
    return Path(
        os.environ.get("FEDPRIV_STATE") or platformdirs.user_state_dir("fedpriv")
    ).absolute()


class SecretFile(SecretStore):
    """One run's secrets, readable by their owner alone.

    It continues the secrets that the run's last charge left, or else starts a new history. A file
    that is lost, damaged, older than the ledger or written by another copy of the run cannot be
    continued: it would forget who has taken part. One that was made for another `order`, in
    which the users had other keys, is refused, since it would take one user for another.

    Each of the secrets' vectors has a file of its own beside the main one, so a round writes only
    the vector that it made.
    """

    def __init__(self, folder: Path, mechanism: str, run: str, ledger: Ledger, order: str) -> None:
        self._path = folder / f"{mechanism}-{run}.safetensors"
        self._run, self._ledger, self._order = run, ledger, order
        self._checksums: dict[int, str] = {}  # of the current vectors that are on disk, by step
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"Cannot create {folder}: {error.strerror}. Set FEDPRIV_STATE elsewhere."
            ) from None
        super().__init__(self._load())

    def require_space(self, size: int) -> None:
        """Raise OSError unless the secrets could grow to so many bytes beside the old main file."""
        stored = sum(self.current.vectors[step].nbytes for step in self._checksums)
        with reserved_space(self._path.parent, max(size - stored, 0)):
            pass

    def save(self) -> None:
        """Write any new vector, replace the main file atomically, and delete what it outdates."""
        vectors = self.current.vectors
        for step in vectors.keys() - self._checksums.keys():
            tensors = {"vector": vectors[step]}
            replace_file(self._vector_path(step), safetensors.numpy.save(tensors), secret=True)
            self._checksums[step] = checksum(self.current.id, tensors)
        self._checksums = {step: self._checksums[step] for step in vectors}
        metadata = _metadata(self.current) | _links(self._steps()[-1], self._checksums, self._order)
        replace_file(self._path, safetensors.numpy.save(self.current.arrays, metadata), secret=True)
        self._delete_all_but({self._path, *map(self._vector_path, vectors)})

    def delete(self) -> None:
        """Delete the files, with any copy that a crash left."""
        self._delete_all_but(set())

    def _delete_all_but(self, kept: set[Path]) -> None:
        for path in set(self._path.parent.glob(f"*{self._path.stem}.*")) - kept:
            path.unlink(missing_ok=True)

    def _vector_path(self, step: int) -> Path:
        return self._path.with_suffix(f".{step}.safetensors")

    def _steps(self) -> list[Charge]:
        return [c for c in self._ledger if c.run == self._run and c.release.history is not None]

    def _load(self) -> Secrets | None:
        steps = self._steps()
        if not steps:
            return None
        try:
            metadata, arrays = _read(self._path)
            listed = map(int, json.loads(metadata.get("vectors", "{}")))
            vectors = {step: _read(self._vector_path(step))[1]["vector"] for step in listed}
        except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError):
            return None
        ids = [history[0] for charge in steps if (history := charge.release.history)]
        secrets = Secrets(id=ids[-1], step=ids.count(ids[-1]), arrays=arrays, vectors=vectors)
        checksums = {step: checksum(secrets.id, {"vector": v}) for step, v in vectors.items()}
        order, expected = metadata.get("order", self._order), _metadata(secrets)
        earlier = [{"version": "1"}, {"version": "2", "charge": steps[-1].id}]
        versions = [*earlier, _links(steps[-1], checksums, order)]
        if not any(metadata == expected | version for version in versions):
            return None
        if order not in ("", self._order):
            raise InputError(
                "The task's users cannot be matched to those that this run began with, so their "
                "turns would be miscounted. Either their ids have changed, as from 7 to 7.0 or "
                "'7'; or they have no ids, and their order or their data have changed. Restore "
                f"the data; or delete {self._path} to go on with a new mechanism, which costs "
                "more privacy. A dictionary whose keys are plain strings avoids this."
            )
        self._checksums = checksums
        return secrets


def _read(path: Path) -> tuple[dict[str, str], Arrays]:
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata() or {}, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def _links(charge: Charge, checksums: dict[int, str], order: str) -> dict[str, str]:
    """Return what ties the main file to the ledger, to its vectors and to the users."""
    vectors = json.dumps(checksums, sort_keys=True)
    return {"version": _VERSION, "charge": charge.id, "vectors": vectors, "order": order}


def _metadata(secrets: Secrets) -> dict[str, str]:
    state = f"{secrets.id} {secrets.step}"
    return {"state": state, "checksum": checksum(state, secrets.arrays)}
