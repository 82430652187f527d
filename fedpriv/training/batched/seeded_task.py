"""A task whose dropout follows from a seed that comes with each batch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fedpriv.training.batched.dropout import draw_seeds
from fedpriv.training.batched.schedule import Plan, plan_batches, plan_rows
from fedpriv.training.batched.substitutes import Substitutes
from fedpriv.training.local import LocalTask, seed_generators
from fedpriv.training.recipe import Recipe
from fedpriv.training.resident import TaskView, are_rows_of_arrays


class _SeededLoss(nn.Module):
    """A module, so that the tensors of a loss that is one are still found."""

    def __init__(self, loss: Callable[[Any, Any], torch.Tensor]) -> None:
        super().__init__()
        self.loss = loss

    def forward(self, model: nn.Module, seeded_batch: tuple[torch.Tensor, Any]) -> torch.Tensor:
        seed, batch = seeded_batch
        with Substitutes(seed):
            return self.loss(model, batch)


@dataclass(frozen=True)
class _SeededBatches(Sequence[Any]):
    seeds: torch.Tensor
    batches: Sequence[Any]

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Any]:
        return zip(self.seeds, self.batches, strict=True)

    def __getitem__(self, step: Any) -> Any:
        return self.seeds[step], self.batches[step]


class SeededTask(TaskView):
    """Its batches are (seed, the task's batch), and its loss runs under `Substitutes`."""

    def __init__(self, task: LocalTask) -> None:
        super().__init__(task)
        self.loss = _SeededLoss(task.loss)

    def user_batches(
        self, user: int, recipe: Recipe, rng: np.random.Generator, device: str = "cpu"
    ) -> Sequence[Any]:
        """Return the seed and the batch of each of the user's steps."""
        batches, seeds = self._batches_and_seeds(user, recipe, rng, device)
        return _SeededBatches(torch.from_numpy(seeds).to(device), batches)

    def plan(self, user: int, recipe: Recipe, rng: np.random.Generator) -> Plan:
        """Load those same steps, for a chunk. It may seed the global generators."""
        batches, seeds = self._batches_and_seeds(user, recipe, rng, "cpu")
        if are_rows_of_arrays(batches):
            return plan_rows(batches, seeds)
        seed_generators(rng)  # for a Dataset's own augmentation
        return plan_batches(batches, seeds)

    def _batches_and_seeds(
        self, user: int, recipe: Recipe, rng: np.random.Generator, device: str
    ) -> tuple[Sequence[Any], NDArray[np.int64]]:
        batches = self._task.user_batches(user, recipe, rng, device)
        return batches, draw_seeds(rng, len(batches))
