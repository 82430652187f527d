"""Moving weights between a torch module and arrays, and refusing modules that would leak."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn

from fedpriv.errors import InputError
from fedpriv.training.cloning import copy_model
from fedpriv.training.constraints import bound_embeddings
from fedpriv.training.layers import check_layers, check_statistics
from fedpriv.training.layout import Arrays


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that are trained, sent and noised. A tied one appears once."""
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def to_arrays(model: nn.Module) -> Arrays:
    """Return float32 copies of the trainable parameters."""
    return {
        name: parameter.detach().to("cpu", torch.float32, copy=True).contiguous().numpy()
        for name, parameter in trainable(model).items()
    }


def load_arrays(model: nn.Module, arrays: Mapping[str, NDArray[Any]]) -> None:
    """Copy arrays into the trainable parameters."""
    with torch.no_grad():
        for name, parameter in trainable(model).items():
            parameter.copy_(torch.from_numpy(arrays[name]))


def check_model(model: object) -> nn.Module:
    """Return a copy of `model` if it can be trained privately, or say which layer is at fault.

    A factory may return the same object every time. Training that object would hand the next run
    a model whose privacy cost is in no ledger.
    """
    if not isinstance(model, nn.Module):
        raise InputError(
            f"The task's model returned {type(model).__name__}; it must return a torch.nn.Module."
        )
    check_layers(model)
    parameters = trainable(model).values()
    if not parameters:
        raise InputError("The model has no trainable parameter; set requires_grad on at least one.")
    if not all(parameter.is_floating_point() for parameter in parameters):
        raise InputError("The model has complex parameters; store them as pairs of real ones.")
    try:
        model = copy.deepcopy(model)  # in full, since the caller may hold arrays of its memory
        in_training = copy_model(model)
    except Exception as error:
        raise InputError(
            f"The model cannot be copied ({error}), and every user needs their own. Keep files, "
            "locks and tensors computed from parameters out of its attributes."
        ) from error
    in_training.train()
    check_statistics(in_training)
    bound_embeddings(model)
    return model
