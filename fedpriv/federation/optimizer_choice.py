"""Building the server optimiser that a name or a function stands for."""

from collections.abc import Callable
from typing import Any

from fedpriv.errors import InputError, require_choice, require_number
from fedpriv.federation.optimizers import BUILT_IN, ServerOptimizer


def choose_optimizer(
    choice: str | Callable[..., Any],
    server_lr: float | None = None,
    momentum: float = 0.9,
    beta2: float = 0.99,
    floor: float | None = None,
) -> ServerOptimizer:
    """Return a built-in optimiser with these constants, or a function's, which sets its own."""
    if callable(choice):
        from fedpriv.federation.torch_optimizer import TorchServerOptimizer  # it loads torch

        return TorchServerOptimizer(choice)
    require_choice("server_optimizer", choice, BUILT_IN)
    kind = BUILT_IN[choice]
    optimizer = kind(
        server_lr=kind.default_lr if server_lr is None else server_lr,
        momentum=momentum,
        beta2=beta2,
        floor=kind.default_floor if floor is None else floor,
    )
    require_number("server_lr", optimizer.server_lr)
    require_number("server_floor", optimizer.floor)
    for name, decay in (("server_momentum", momentum), ("server_beta2", beta2)):
        if not 0 <= decay < 1:
            raise InputError(f"`{name}` is {decay!r}; give at least 0 and below 1.")
    return optimizer
