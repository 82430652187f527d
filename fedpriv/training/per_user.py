"""A model's accuracy on each held-out user."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from fedpriv.training.evaluation import device_of
from fedpriv.training.user_data import count_examples, take_batch

Count = tuple[int, int]  # the predictions that are right, and all of them

_BATCH_SIZE = 64


@dataclass(frozen=True)
class HeldOutUsers:
    """The users whom a built-in task is scored on. Nothing protects them."""

    users: Sequence[Any]  # each in the form of a training user's data
    count_correct: Callable[[Any, Any], Count]  # of (model, batch)
    keys: Sequence[int] = ()  # the hashes of their ids

    def count(self, model: nn.Module, data: Any) -> Count:
        """Return how many of the model's predictions on some data are right, and of how many."""
        right, total, examples = 0, 0, count_examples(data)
        device = str(device_of(model))
        with torch.no_grad():
            for first in range(0, examples, _BATCH_SIZE):
                rows = np.arange(first, min(first + _BATCH_SIZE, examples))
                batch = take_batch(data, rows, device)
                batch_right, batch_total = self.count_correct(model.eval(), batch)
                right, total = right + batch_right, total + batch_total
        return right, total
