"""The server's state after a round, as a file that is never a pickle."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy

from fedpriv.durable import replace_file
from fedpriv.errors import InputError
from fedpriv.federation.state import ServerState
from fedpriv.runs.store.documents import to_json
from fedpriv.training.layout import Arrays

_VERSION = "1"


@dataclass(frozen=True, kw_only=True)
class Checkpoint(ServerState):
    """What a run needs to continue."""

    charges: int  # the ledger's length when it was made
    record: dict[str, Any] | None = None  # its line of metrics.jsonl, which is written after it

    def save(self, path: Path) -> None:
        """Replace the file atomically."""
        tensors = {f"arrays/{name}": array for name, array in self.arrays.items()}
        tensors |= {f"optimizer/{name}": array for name, array in self.optimizer.items()}
        facts = {"round": self.round, "charges": self.charges, "record": self.record}
        state = to_json(
            facts | {"adapted_clip_norm": self.adapted_clip_norm, "order": list(self.arrays)}
        )
        metadata = {"version": _VERSION, "state": state, "checksum": checksum(state, tensors)}
        replace_file(path, safetensors.numpy.save(tensors, metadata))

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        """Read a checkpoint, refusing a damaged one."""
        try:
            with safetensors.safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            intact = metadata["checksum"] == checksum(metadata["state"], tensors)
        except (OSError, safetensors.SafetensorError, KeyError):
            intact = False
        if not intact:
            raise InputError(
                f"{path} is missing or damaged. Restore it from a copy, or start a new run from "
                "this one's last saved model with `init`."
            )
        state = json.loads(metadata["state"])
        arrays = {name: tensors.pop(f"arrays/{name}") for name in state.pop("order")}
        optimizer = {name.removeprefix("optimizer/"): array for name, array in tensors.items()}
        return cls(arrays=arrays, optimizer=optimizer, **state)


def checksum(state: str, tensors: Arrays) -> str:
    """Return a code that shows accidental damage to the text or to any tensor."""
    code = zlib.crc32(state.encode())
    for name in sorted(tensors):
        code = zlib.crc32(tensors[name].ravel().data, zlib.crc32(name.encode(), code))
    return f"{code:08x}"
