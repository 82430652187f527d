"""Detecting custom layers that update their buffers in training, as BatchNorm does.

Every user trains a fresh copy, so whatever a forward pass leaves in a buffer is thrown away.
"""

import copy
import math
import warnings
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn

from fedpriv.errors import InputError, warn
from fedpriv.training.cloning import Cloner
from fedpriv.training.layers import name_layer
from fedpriv.training.local import preserved_generators, seed_generators

_PASSES = 10  # forward passes, so that even a slow moving average moves


def check_lost_state(clone: Cloner[Any], batch: Any) -> None:
    """Raise if training updates a buffer that only evaluation uses; warn of other learnt ones.

    `clone` makes (model, loss) pairs. Counters and caches that do not affect the loss are fine.
    """
    (fresh, _), (used, loss) = clone(), clone()
    if not _state(fresh, recurse=True):
        return
    for _ in range(_PASSES):
        _loss(used, loss, batch, training=True)

    def affects_loss(name: str, state: dict[str, torch.Tensor], *, training: bool) -> bool:
        (plain, plain_loss), (other, other_loss) = clone(), clone()
        for key, tensor in state.items():
            setattr(other.get_submodule(name), key, tensor)
        before = _loss(plain, plain_loss, batch, training=training)
        after = _loss(other, other_loss, batch, training=training)
        return abs(after - before) > 1e-4 * abs(before)

    for name, layer in fresh.named_modules():
        old, new = _state(layer), _state(used.get_submodule(name))
        changed = {key: t for key, t in new.items() if key not in old or not _same(t, old[key])}
        is_evaluated = bool(changed) and affects_loss(name, changed, training=False)
        is_learnt = any(
            key in old and t.is_floating_point() and t.shape == old[key].shape
            for key, t in changed.items()
        )
        if not (is_evaluated or is_learnt):
            continue
        fault = (
            f"{name_layer(name, layer)} changes its '{next(iter(changed))}' in training. Every "
            "user trains a fresh copy, so the trained model keeps the first value."
        )
        remedy = "Fix the value from public data, or make it a parameter that the loss trains."
        if is_evaluated and not affects_loss(name, changed, training=True):
            raise InputError(f"{fault} Only evaluation uses it, and would be wrong. {remedy}")
        warn(f"{fault} {remedy}")


def _state(layer: nn.Module, *, recurse: bool = False) -> dict[str, torch.Tensor]:
    """Return the dense tensors that are in no update: buffers and frozen parameters."""
    tensors = [*layer.named_buffers(recurse=recurse), *layer.named_parameters(recurse=recurse)]
    return {
        name: tensor
        for name, tensor in tensors
        if tensor.layout == torch.strided and not (tensor.requires_grad and tensor.is_leaf)
    }


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.nan_to_num().equal(second.nan_to_num())


def _loss(model: nn.Module, loss: Any, batch: Any, *, training: bool) -> float:
    """Return the loss under the same dropout every time, or NaN if this mode cannot compute it."""
    with preserved_generators(), warnings.catch_warnings(action="ignore"), suppress(Exception):
        seed_generators(np.random.default_rng(0))
        model.train(training)
        return float(loss(model, copy.deepcopy(batch)))
    return math.nan
