"""DP-FTRL's secrets between sittings, kept apart from the run folder, which people share."""

import os
import uuid
from pathlib import Path

import safetensors
import safetensors.numpy

from fedpriv.accounting.ledger import Ledger
from fedpriv.durable import replace_file, reserved_space
from fedpriv.errors import InputError
from fedpriv.privacy.blt import DECAYS, History
from fedpriv.runs.store.checkpoint import checksum

_VERSION = "2"  # version 1 does not name the charge that left it
_ARRAYS = ("buffers", "keys", "counts", "last_steps")


def state_folder() -> Path:
    """Return where a simulation keeps its secrets."""
    states = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
    return Path(os.environ.get("FEDPRIV_STATE") or Path(states, "fedpriv")).absolute()


class HistoryFile:
    """One run's history, readable by its owner alone."""

    def __init__(self, folder: Path, run: str) -> None:
        self._ledger = Ledger()
        self._run, self._path = run, folder / f"ftrl-{run}.safetensors"

    def load(self, ledger: Ledger) -> History:
        """Return the history that the ledger's last charge left, or else that of a new mechanism.

        A lost, damaged or older file cannot be continued: it would forget who has taken part.
        Nor can a mechanism that was charged for more steps than the file has taken, or whose file
        another copy of the run has written.
        """
        self._ledger = ledger
        try:
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"Cannot create {self._path.parent}: {error.strerror}. Set FEDPRIV_STATE elsewhere."
            ) from None
        steps = [c.release.ftrl for c in ledger if c.run == self._run and c.release.ftrl]
        try:
            with safetensors.safe_open(self._path, "numpy") as file:
                metadata, arrays = (
                    file.metadata(),
                    {name: file.get_tensor(name) for name in _ARRAYS},
                )
            mechanism = steps[-1]["id"]
            taken = sum(step["id"] == mechanism for step in steps)
            history = History(id=mechanism, step=taken, **arrays)
            if metadata in (_metadata(history, self._last_charge()), _first_metadata(history)):
                return history
        except (OSError, safetensors.SafetensorError, IndexError):
            pass
        return History(id=uuid.uuid4().hex)

    def require_space(self, parameters: int, users: int) -> None:
        """Raise OSError unless the history of a model and a population of these sizes would fit."""
        with reserved_space(self._path.parent, 8 * (len(DECAYS) * parameters + 3 * users)):
            pass

    def save(self, history: History) -> None:
        """Replace the file atomically."""
        arrays = {name: getattr(history, name) for name in _ARRAYS}
        metadata = _metadata(history, self._last_charge())
        replace_file(self._path, safetensors.numpy.save(arrays, metadata), secret=True)

    def _last_charge(self) -> str:
        return next(c.id for c in reversed(list(self._ledger)) if c.run == self._run)

    def delete(self) -> None:
        """Forget the buffers for good, with any copy that a crash left."""
        for path in (self._path, self._path.with_name(f".{self._path.name}.partial")):
            path.unlink(missing_ok=True)


def _metadata(history: History, charge: str) -> dict[str, str]:
    return _first_metadata(history) | {"version": _VERSION, "charge": charge}


def _first_metadata(history: History) -> dict[str, str]:
    state = f"{history.id} {history.step}"
    arrays = {name: getattr(history, name) for name in _ARRAYS}
    return {"version": "1", "state": state, "checksum": checksum(state, arrays)}
