"""Server optimisers. They see only noised averages, so they cost no privacy."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fedpriv.privacy.clipping import Update
from fedpriv.training.layout import Arrays


class ServerOptimizer(ABC):
    """Turns each round's average update into the change of the model. It holds no state."""

    state_vectors: ClassVar[int] = 2  # float64 vectors of the model's size, to leave room for

    @abstractmethod
    def step(
        self, update: Update, model: Arrays, state: Arrays, lr_factor: float = 1.0
    ) -> tuple[Update, Arrays]:
        """Return what to add to the model, and the next state. The first state is empty."""

    def check(self, model: Arrays, state: Arrays) -> None:
        """Refuse, before a round is charged, to go on from a state that `step` would fail on."""


@dataclass(kw_only=True)
class BuiltInOptimizer(ServerOptimizer):
    """An optimiser that is chosen by name. Each uses the constants that it lists in `settings`."""

    kind: ClassVar[str]
    settings: ClassVar[tuple[str, ...]]
    default_lr: ClassVar[float] = 1.0
    default_floor: ClassVar[float] = 1e-3
    normalizes: ClassVar[bool] = False  # its steps keep their size when all updates are scaled

    server_lr: float
    momentum: float
    beta2: float
    floor: float


class Plain(BuiltInOptimizer):
    """Adds the average, as FedAvg does."""

    kind, state_vectors, settings = "plain", 0, ("server_lr",)

    def step(
        self, update: Update, model: Arrays, state: Arrays, lr_factor: float = 1.0
    ) -> tuple[Update, Arrays]:
        return self.server_lr * lr_factor * update, {}


class Momentum(BuiltInOptimizer):
    """FedAvgM (Hsu et al. 2019)."""

    kind, state_vectors, settings = "momentum", 1, ("server_lr", "server_momentum")

    def step(
        self, update: Update, model: Arrays, state: Arrays, lr_factor: float = 1.0
    ) -> tuple[Update, Arrays]:
        velocity = self.momentum * state.get("velocity", 0.0) + update
        return self.server_lr * lr_factor * velocity, {"velocity": velocity}


class Adam(BuiltInOptimizer):
    """FedAdam, with the bias correction of torch.optim.Adam."""

    kind, default_lr, default_floor = "adam", 0.01, 1e-8
    settings = ("server_lr", "server_momentum", "server_beta2", "server_floor")
    normalizes = True

    def step(
        self, update: Update, model: Arrays, state: Arrays, lr_factor: float = 1.0
    ) -> tuple[Update, Arrays]:
        new = Arrays()

        def moving_average(name: str, decay: float, value: Update) -> Update:
            # Dividing a decayed sum by the sum of its weights is the bias correction.
            new[name] = decay * state.get(name, 0.0) + value
            new[f"{name}_weight"] = decay * state.get(f"{name}_weight", 0.0) + np.ones(1)
            return new[name] / float(new[f"{name}_weight"][0])

        mean = moving_average("velocity", self.momentum, update)
        square = moving_average("square", self.beta2, update * update)
        return self.server_lr * lr_factor * mean / (np.sqrt(square) + self.floor), new


class _Adaptive(BuiltInOptimizer):
    """Algorithm 2 of Reddi et al. (2021), which has no bias correction. Its τ is `floor`."""

    normalizes = True

    @abstractmethod
    def _second_moment(self, before: Update | float, square: Update) -> Update: ...

    def step(
        self, update: Update, model: Arrays, state: Arrays, lr_factor: float = 1.0
    ) -> tuple[Update, Arrays]:
        update = update.astype(np.float64, copy=False)
        mean = self.momentum * state.get("mean", 0.0) + (1 - self.momentum) * update
        square = self._second_moment(state.get("square", self.floor**2), update * update)
        change = self.server_lr * lr_factor * mean / (np.sqrt(square) + self.floor)
        return change, {"mean": mean, "square": square}


class Yogi(_Adaptive):
    """FedYogi."""

    kind, default_lr, settings = "yogi", 0.01, Adam.settings

    def _second_moment(self, before: Update | float, square: Update) -> Update:
        direction: Update = np.sign(before - square)
        return before - (1 - self.beta2) * square * direction


class Adagrad(_Adaptive):
    """FedAdagrad."""

    kind, default_lr = "adagrad", 0.1
    settings = ("server_lr", "server_momentum", "server_floor")

    def _second_moment(self, before: Update | float, square: Update) -> Update:
        return before + square


BUILT_IN: dict[str, type[BuiltInOptimizer]] = {
    optimizer.kind: optimizer for optimizer in (Plain, Momentum, Adam, Yogi, Adagrad)
}
