"""Server optimisers. They see only noised averages, so they cost no privacy."""

import numpy as np

from fedpriv.errors import InputError, require_choice, require_number
from fedpriv.privacy.clipping import Update
from fedpriv.training.layout import Arrays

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

    def step(self, update: Update, state: Arrays, lr_factor: float = 1.0) -> tuple[Update, Arrays]:
        """Return what to add to the model, and the next state. The first state is empty."""
        rate, new = self.server_lr * lr_factor, Arrays()

        def decayed_sum(name: str, decay: float, value: Update) -> Update:
            new[name] = decay * state.get(name, 0.0) + value
            return new[name]

        if self.kind == "plain":
            return rate * update, new
        velocity = decayed_sum("velocity", self.momentum, update)
        if self.kind == "momentum":
            return rate * velocity, new
        # Dividing each decayed sum by the sum of its weights is Adam's bias correction.
        mean = velocity / float(decayed_sum("velocity_weight", self.momentum, np.ones(1))[0])
        square = decayed_sum("square", _ADAM_DECAY, update * update)
        square = square / float(decayed_sum("square_weight", _ADAM_DECAY, np.ones(1))[0])
        return rate * mean / (np.sqrt(square) + _ADAM_FLOOR), new
