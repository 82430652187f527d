"""model.safetensors: the whole model, with its frozen weights and buffers. It is no pickle."""

import hashlib
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import nn

from fedpriv.durable import replace_file
from fedpriv.errors import InputError
from fedpriv.training.layout import Arrays, Layout
from fedpriv.training.parameters import load_arrays, to_arrays

# safetensors has no sparse tensors, so each is stored as two dense ones.
_INDICES, _VALUES = ".sparse_indices", ".sparse_values"


def save_model(path: Path, model: nn.Module) -> None:
    """Write the whole state dictionary, as `load_state_dict` takes it if no tensor is sparse."""
    replace_file(path, _file_content(model))


def model_sha256(model: nn.Module) -> str:
    """Return the hash of the file that `save_model` writes."""
    return hashlib.sha256(_file_content(model)).hexdigest()


def _file_content(model: nn.Module) -> bytes:
    dense, sparse = _tensors(model)
    for name, tensor in sparse.items():
        entries = tensor.to_sparse().coalesce()
        dense |= {name + _INDICES: entries.indices(), name + _VALUES: entries.values()}
    tensors = {name: t.detach().to("cpu", copy=True).contiguous() for name, t in dense.items()}
    return safetensors.torch.save(tensors, {"format": "pt"})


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


def restore_model(path: Path, arrays: Arrays, model: nn.Module) -> None:
    """Give `model` a checkpoint's arrays, and from the file what no checkpoint has."""
    load_model(path, model)
    if Layout.of(to_arrays(model)) != Layout.of(arrays):
        raise InputError("The model's trainable parameters differ from this run's; use its task.")
    load_arrays(model, arrays)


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
