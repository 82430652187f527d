"""Any torch.optim.Optimizer as the server's optimiser, with its state as plain arrays."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from fedpriv.errors import InputError
from fedpriv.federation.optimizers import ServerOptimizer
from fedpriv.privacy.clipping import Update
from fedpriv.training.failures import describe_error
from fedpriv.training.hooks.digests import digest
from fedpriv.training.hooks.trainers import build_optimizer
from fedpriv.training.layout import Arrays, Layout

_STRUCTURE = "torch"  # the array that holds, as JSON, all of the state but its tensors
_TRIAL_STEPS = 3
_STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")


class TorchServerOptimizer(ServerOptimizer):
    """Steps a user's optimiser, whose gradient is minus the noised average.

    It is built anew from its stored state in every round, so a resumed run steps the same way.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def step(
        self, update: Update, model: Arrays, state: Arrays, lr_factor: float = 1.0
    ) -> tuple[Update, Arrays]:
        parameters, optimizer = self._restore(model, state)
        change = _step(optimizer, parameters, update, model)
        return lr_factor * change, _pack(optimizer)

    def check(self, model: Arrays, state: Arrays) -> None:
        """Take a few made-up steps, both with one optimiser and through its stored state."""
        rng, layout = np.random.default_rng(0), Layout.of(model)
        try:
            with torch.random.fork_rng(devices=[]):
                parameters, kept = self._restore(model, state)
                for _ in range(_TRIAL_STEPS):
                    update = 0.01 * rng.standard_normal(sum(layout.sizes))
                    torch.default_generator.manual_seed(0)
                    expected = _step(kept, parameters, update, model)
                    torch.default_generator.manual_seed(0)
                    change, state = self.step(update, model, state)
                    model = layout.split((layout.flatten(model, np.float64) + change).astype("f4"))
                _load(parameters, model)
                is_whole = _attributes(kept) == _attributes(self._restore(model, state)[1])
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"`server_optimizer` fails with {describe_error(error)}. It must be a function "
                "such as lambda parameters: torch.optim.Adam(parameters, lr=0.01), whose "
                "optimiser steps without a closure."
            ) from error
        if not np.isfinite(change).all():
            raise InputError("`server_optimizer` makes the model NaN or infinite; check its step.")
        has_step_hooks = any(value for name, value in vars(kept).items() if name in _STEP_HOOKS)
        if has_step_hooks or not (is_whole and np.allclose(change, expected, 1e-3, 1e-7)):
            raise InputError(
                "`server_optimizer` has a step hook, or state that its state_dict() leaves out, "
                "which a checkpoint would lose. Keep all state in self.state or self.param_groups; "
                "`server_lr_decay` lowers the rate."
            )

    def _restore(
        self, model: Arrays, state: Arrays
    ) -> tuple[list[nn.Parameter], torch.optim.Optimizer]:
        shapes = Layout.of(model).shapes
        parameters = [nn.Parameter(torch.zeros(shape)) for shape in shapes.values()]
        _load(parameters, model)
        optimizer = build_optimizer(self._function, parameters)
        if state:
            stored = json.loads(state[_STRUCTURE].tobytes())
            if stored["type"] != type(optimizer).__name__:
                raise InputError(
                    f"The stored state is {stored['type']}'s, but `server_optimizer` now builds "
                    f"{type(optimizer).__name__}. Give the function that the run began with."
                )
            optimizer.load_state_dict(_decode(stored["state"], state))
        return parameters, optimizer


def _attributes(optimizer: torch.optim.Optimizer) -> dict[str, str]:
    """Return a digest of each attribute that an optimiser has beyond those of any other."""
    usual = vars(torch.optim.SGD([torch.zeros(1)]))
    return {name: digest(value) for name, value in vars(optimizer).items() if name not in usual}


def _load(parameters: list[nn.Parameter], model: Arrays) -> None:
    for parameter, name in zip(parameters, Layout.of(model).shapes, strict=True):
        parameter.data.copy_(torch.tensor(model[name]))


def _step(
    optimizer: torch.optim.Optimizer, parameters: list[nn.Parameter], update: Update, model: Arrays
) -> Update:
    """Return how far the optimiser moves the model."""
    layout = Layout.of(model)
    _load(parameters, model)
    for parameter, part in zip(parameters, layout.split(update).values(), strict=True):
        parameter.grad = -torch.tensor(part, dtype=torch.float32)
    optimizer.step()
    moved = torch.cat([parameter.detach().reshape(-1) for parameter in parameters]).numpy()
    change: Update = moved.astype(np.float64) - layout.flatten(model, np.float32)
    return change


def _pack(optimizer: torch.optim.Optimizer) -> Arrays:
    arrays = Arrays()
    structure = {"type": type(optimizer).__name__, "state": _encode(optimizer.state_dict(), arrays)}
    return arrays | {_STRUCTURE: np.frombuffer(json.dumps(structure).encode(), np.uint8)}


def _encode(value: Any, arrays: Arrays) -> Any:
    """Return a nested value as JSON, and put its tensors into `arrays`."""
    if isinstance(value, torch.Tensor):
        name = f"{_STRUCTURE}/{len(arrays)}"
        arrays[name] = value.detach().numpy().copy()
        return {"tensor": name}
    if isinstance(value, dict):
        return {"dict": [[key, _encode(item, arrays)] for key, item in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": [_encode(item, arrays) for item in value]}
    if isinstance(value, list):
        return [_encode(item, arrays) for item in value]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise InputError(
        f"`server_optimizer` keeps a {type(value).__name__} in its state, which a checkpoint "
        "cannot hold. Keep to tensors, numbers and text, and to lists and dictionaries of them."
    )


def _decode(value: Any, arrays: Arrays) -> Any:
    match value:
        case {"tensor": name}:
            return torch.tensor(arrays[name])
        case {"dict": pairs}:
            return {key: _decode(item, arrays) for key, item in pairs}
        case {"tuple": items}:
            return tuple(_decode(item, arrays) for item in items)
        case list():
            return [_decode(item, arrays) for item in value]
    return value
