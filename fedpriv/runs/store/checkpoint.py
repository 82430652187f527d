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
from fedpriv.runs.store.folder import to_json
from fedpriv.training.layout import Arrays

_VERSION = "1"
# safetensors has no sparse tensors, so each is stored as two dense ones.
_INDICES, _VALUES = ".sparse_indices", ".sparse_values"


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


def save_model(path: Path, model: nn.Module) -> None:
    """Write the whole state dictionary, as `load_state_dict` takes it if no tensor is sparse."""
    dense, sparse = _tensors(model)
    for name, tensor in sparse.items():
        entries = tensor.to_sparse().coalesce()
        dense |= {name + _INDICES: entries.indices(), name + _VALUES: entries.values()}
    tensors = {name: t.detach().to("cpu", copy=True).contiguous() for name, t in dense.items()}
    replace_file(path, safetensors.torch.save(tensors, {"format": "pt"}))


def load_model(path: Path, model: nn.Module) -> None:
    """Fill `model` from a file that `save_model` wrote for the same architecture."""
    try:
        tensors = safetensors.torch.load(path.read_bytes())
    except (OSError, safetensors.SafetensorError):
        raise InputError(f"{path} is missing or damaged; restore it from a copy.") from None
    dense, sparse = _tensors(model)
    for name, like in sparse.items():
        try:
            entries = (tensors.pop(name + _INDICES), tensors.pop(name + _VALUES))
            stored = torch.sparse_coo_tensor(*entries, like.shape, check_invariants=True)
        except (KeyError, RuntimeError):
            raise _of_another_model(path, name) from None
        tensors[name] = stored.coalesce().to_sparse(layout=like.layout)
    wanted = {name: tensor.shape for name, tensor in (dense | sparse).items()}
    found = {name: tensor.shape for name, tensor in tensors.items()}
    for name in wanted | found:
        if wanted.get(name) != found.get(name):
            raise _of_another_model(path, name)
    model.load_state_dict(tensors, strict=False)


def _tensors(model: nn.Module) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    """Return the dense and the sparse tensors of the state dictionary."""
    state = {name: v for name, v in model.state_dict().items() if isinstance(v, torch.Tensor)}
    dense = {name: tensor for name, tensor in state.items() if tensor.layout == torch.strided}
    return dense, {name: tensor for name, tensor in state.items() if name not in dense}


def _of_another_model(path: Path, name: str) -> InputError:
    return InputError(
        f"{path} is of another model: its tensor {name!r} does not match. "
        "Use the task and the model sizes that it was trained with."
    )
