"""Server optimisers. They see only noised averages, so they cost no privacy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv.errors import InputError, require_choice, require_number
from fedpriv.privacy.clipping import Update

DEFAULT_SERVER_LR = {"plain": 1.0, "momentum": 1.0, "adam": 0.01}
STATE_VECTORS = {"plain": 0, "momentum": 1, "adam": 2}  # how many of the model's size each keeps
_ADAM_DECAY, _ADAM_FLOOR = 0.99, 1e-8


class ServerOptimizer:
    """Turns each round's average update into the change of the model."""

    def __init__(self, kind: str, server_lr: float | None, momentum: float) -> None:
        require_choice("server_optimizer", kind, DEFAULT_SERVER_LR)
        self.kind, self.momentum = kind, momentum
        self.server_lr = DEFAULT_SERVER_LR[kind] if server_lr is None else server_lr
        require_number("server_lr", self.server_lr)
        if not 0 <= momentum < 1:
            raise InputError(f"`server_momentum` is {momentum!r}; give at least 0 and below 1.")
        self.state: dict[str, NDArray[Any]] = {}

    def step(self, update: Update) -> Update:
        """Return what to add to the model."""
        if self.kind == "plain":
            return self.server_lr * update
        velocity = self._accumulate("velocity", self.momentum, update)
        if self.kind == "momentum":
            return self.server_lr * velocity
        # Dividing each decayed sum by the sum of its weights is Adam's bias correction.
        mean = velocity / float(self._accumulate("velocity_weight", self.momentum, np.ones(1))[0])
        square = self._accumulate("square", _ADAM_DECAY, update * update)
        square = square / float(self._accumulate("square_weight", _ADAM_DECAY, np.ones(1))[0])
        change: Update = self.server_lr * mean / (np.sqrt(square) + _ADAM_FLOOR)
        return change

    def _accumulate(self, name: str, decay: float, value: Update) -> Update:
        self.state[name] = decay * self.state.get(name, 0.0) + value
        return self.state[name]
