"""The server's state after a round, and the model file. Neither is ever a pickle."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy
import safetensors.torch
import torch
from torch import nn

from fedpriv.durable import replace_file
from fedpriv.errors import InputError
from fedpriv.runs.folder import to_json
from fedpriv.training.layout import Arrays

_VERSION = "1"


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """What a run needs to continue. It holds released values only, and no random state."""

    round: int
    charges: int  # the ledger's length when it was made
    arrays: Arrays
    optimizer: Arrays
    record: dict[str, Any] | None  # its line of metrics.jsonl, which is written after it
    adapted_clip_norm: float | None = None  # adaptive clipping's bound for the next round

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
                tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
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


def save_model(path: Path, model: nn.Module) -> None:
    """Write the whole state dictionary, so that `load_state_dict` takes it as it is."""
    tensors = {
        name: value.detach().to("cpu", copy=True).contiguous()
        for name, value in model.state_dict().items()
        if isinstance(value, torch.Tensor)
    }
    replace_file(path, safetensors.torch.save(tensors, {"format": "pt"}))


def load_model(path: Path, model: nn.Module) -> None:
    """Fill `model` from a file that `save_model` wrote for the same architecture."""
    try:
        tensors = safetensors.torch.load(path.read_bytes())
    except (OSError, safetensors.SafetensorError):
        raise InputError(f"{path} is missing or damaged; restore it from a copy.") from None
    state = model.state_dict()
    wanted = {name: v.shape for name, v in state.items() if isinstance(v, torch.Tensor)}
    found = {name: tensor.shape for name, tensor in tensors.items()}
    for name in wanted | found:
        if wanted.get(name) != found.get(name):
            raise InputError(
                f"{path} is of another model: its tensor {name!r} does not match. "
                "Use the task and the model sizes that it was trained with."
            )
    model.load_state_dict(tensors, strict=False)
