"""A Task that chooses a class for each example, or for each position of a sequence."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn

from fedpriv.training.evaluation import device_of
from fedpriv.training.per_user import HeldOutUsers
from fedpriv.training.task import Task

Batches = Callable[[], Iterable[Any]]  # of (inputs, targets), anew for each evaluation


class Users(Protocol):
    """Users whose data are (inputs, targets), loaded when they are asked for."""

    def __len__(self) -> int: ...

    def __getitem__(self, user: int) -> Any: ...

    def size(self, user: int) -> int:
        """Return the user's number of targets."""

    def key(self, user: int) -> int:
        """Return the hash of the user's id."""


@dataclass(frozen=True, kw_only=True)
class Objective:
    """Cross-entropy and accuracy, for logits that have the classes in their last dimension."""

    padding: int = -1  # the target that does not count
    first_class: int = 0  # those below it are never guessed, so as targets they are always missed

    def loss(self, model: nn.Module, batch: Any) -> torch.Tensor:
        """Return the mean cross-entropy."""
        logits, targets = self._outputs(model, batch)
        return nn.functional.cross_entropy(logits, targets, ignore_index=self.padding)

    def count_correct(self, model: nn.Module, batch: Any) -> tuple[int, int]:
        """Return how many targets the model's first guess is, and how many there are."""
        logits, targets = self._outputs(model, batch)
        return int(self._right(logits, targets)), int((targets != self.padding).sum())

    def evaluate(self, batches: Batches, model: nn.Module) -> dict[str, float]:
        """Return the accuracy, the loss, and the accuracy of guessing the most frequent target."""
        device, counts = device_of(model), Counter[int]()
        sums = torch.zeros(2, dtype=torch.float64, device=device)  # read only once, at the end
        for inputs, classes in batches():
            logits, targets = self._outputs(model, (inputs.to(device), classes.to(device)))
            sums[0] += self._right(logits, targets)
            sums[1] += nn.functional.cross_entropy(
                logits, targets, ignore_index=self.padding, reduction="sum"
            )
            counts.update(classes[classes != self.padding].tolist())
        (right, loss), total = sums.cpu().tolist(), counts.total()
        most = max((n for target, n in counts.items() if target >= self.first_class), default=0)
        return {"accuracy": right / total, "loss": loss / total, "baseline_accuracy": most / total}

    def _outputs(self, model: nn.Module, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        inputs, targets = batch
        return model(inputs).flatten(0, -2), targets.flatten().long()

    def _right(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        best, guesses = logits[:, self.first_class :].max(dim=1)
        return ((guesses + self.first_class == targets) & ~best.isnan()).sum()


class ClassificationTask(Task):
    """Trains a built-in network on images or on characters."""

    is_built_in = True
    starts_untrained = True

    def __init__(
        self,
        model: Callable[[], nn.Module],
        users: Users,
        objective: Objective,
        test_batches: Batches | None = None,
        test_users: Users | None = None,
    ) -> None:
        evaluate = None if test_batches is None else partial(objective.evaluate, test_batches)
        training: Any = users
        super().__init__(model, training, objective.loss, evaluate)
        self.users = users
        if test_users:
            scored: Any = test_users
            keys = list(map(test_users.key, range(len(test_users))))
            self.held_out = HeldOutUsers(scored, objective.count_correct, keys)

    def user_size(self, user: int) -> int:
        """Return the user's number of images or characters."""
        return self.users.size(user)

    def user_key(self, user: int) -> int:
        """Return the hash of the user's id."""
        return self.users.key(user)
