"""Moving a user's data to the device once, rather than batch by batch.

Every copy from the host waits for the GPU to finish its work, and so leaves it idle afterwards.
"""

from collections.abc import Sequence, Sized
from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils import _pytree as pytree

from fedpriv.training.local import Batches, LocalTask
from fedpriv.training.recipe import Recipe
from fedpriv.training.user_data import count_examples, is_plain_arrays, take_batch

_MOST_BYTES = 1 << 28  # a larger user's batches still move one by one


def are_rows_of_arrays(batches: Sequence[Any]) -> TypeGuard[Batches]:
    """Say whether the batches only pick rows, so that the device can gather them."""
    return type(batches) is Batches and is_plain_arrays(batches.data)


def used_rows(batches: Batches) -> tuple[Any, list[NDArray[np.intp]]]:
    """Return the examples that such batches use, as tensors, and each batch's rows among them."""
    if len(batches) == 1:  # FedSGD may need few of the examples
        (rows,) = batches.indices
        return take_batch(batches.data, rows), [np.arange(len(rows))]
    return take_batch(batches.data, np.arange(count_examples(batches.data))), batches.indices


class TaskView:
    """Stands for a task, so that a subclass can change its batches or its loss."""

    def __init__(self, task: LocalTask) -> None:
        self._task, self.loss = task, task.loss

    @property
    def data(self) -> Sized:
        """One entry for each user."""
        return self._task.data

    def user_data(self, user: int) -> Any:
        """Return the user's examples."""
        return self._task.user_data(user)

    def user_size(self, user: int) -> int:
        """Return the amount of data that the user's weight is computed from."""
        return self._task.user_size(user)

    def user_key(self, user: int) -> int:
        """Return a number that identifies the user."""
        return self._task.user_key(user)


@dataclass(frozen=True)
class _GatheredBatches(Sequence[Any]):
    examples: Any
    rows: Sequence[torch.Tensor]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, step: int | slice) -> Any:
        if isinstance(step, slice):
            return _GatheredBatches(self.examples, self.rows[step])
        rows = self.rows[step]
        return pytree.tree_map(lambda column: column.index_select(0, rows), self.examples)


class ResidentTask(TaskView):
    """A task that keeps a user's arrays on the device for as long as that user trains."""

    def user_batches(
        self, user: int, recipe: Recipe, rng: np.random.Generator, device: str = "cpu"
    ) -> Sequence[Any]:
        """Return the batch of each of the user's steps."""
        batches = self._task.user_batches(user, recipe, rng, device)
        if device == "cpu" or len(batches) < 2 or not are_rows_of_arrays(batches):
            return batches
        one_example = pytree.tree_leaves(take_batch(batches.data, np.arange(1)))
        if sum(c.nbytes for c in one_example) * count_examples(batches.data) > _MOST_BYTES:
            return batches
        examples, indices = used_rows(batches)
        rows = torch.from_numpy(np.concatenate(indices)).to(device).split(list(map(len, indices)))
        return _GatheredBatches(pytree.tree_map(lambda column: column.to(device), examples), rows)
