"""Taking a shortcut only where it gives the update that ordinary training does.

The choice must not let one user's data change another's update. So the shortcut is tried on a
generated batch, and the verdict follows from the task and the form of the user's own batches alone.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fedpriv.privacy.clipping import Clipping
from fedpriv.training.failures import leaving_out_failed_user
from fedpriv.training.local import (
    LocalTask,
    TorchTrainer,
    preserved_generators,
    run_sgd,
    seed_generators,
)
from fedpriv.training.recipe import Recipe

_TRIAL = Recipe(
    client_lr=1.0,
    batch_size=None,
    local_epochs=1,
    single_step=True,
    clipping=Clipping(1.0),
    clip_every_batch=False,
)
_TRIAL_EXAMPLES = 4
_TOLERANCE = 0.01  # of the update: rounding can tip a ReLU or a maximum, which moves it by 0.1%
_MOST_VERDICTS = 1000  # that are remembered


class _Form(NamedTuple):
    """A batch's first few examples, without their values."""

    container: type
    columns: tuple[tuple[Any, tuple[int, ...], torch.dtype], ...]  # name, shape and type

    @classmethod
    def of(cls, batch: Any) -> "_Form | None":
        """Return the form of a tensor, or of a tuple, list or dictionary of tensors."""
        if type(batch) is dict:
            named = list(batch.items())
        else:
            named = list(enumerate(batch if type(batch) in (tuple, list) else [batch]))
        if not all(_has_plain_rows(column) for _, column in named):
            return None
        columns = ((name, _shortened(c.shape), c.dtype) for name, c in named)
        return cls(type(batch), tuple(columns))

    def generate(self) -> Any:
        """Return a batch of numbers from 0 to 1, which are valid as inputs, classes and ids."""
        columns = {}
        for name, shape, dtype in self.columns:
            numbers = torch.rand(shape)
            columns[name] = (numbers if dtype.is_floating_point else numbers.round()).to(dtype)
        if self.container is torch.Tensor:
            return columns[0]
        return columns if self.container is dict else self.container(columns.values())


def _shortened(shape: torch.Size) -> tuple[int, ...]:
    return min(shape[0], _TRIAL_EXAMPLES), *shape[1:]


def _has_plain_rows(column: Any) -> bool:
    is_tensor = type(column) is torch.Tensor
    return is_tensor and column.layout == torch.strided and not column.is_nested and column.ndim > 0


@dataclass(frozen=True)
class _Begun(Sequence[Any]):
    """Batches whose first is loaded already."""

    first: Any
    batches: Sequence[Any]

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Any]:
        return (self[step] for step in range(len(self)))

    def __getitem__(self, step: int | slice) -> Any:
        return self.first if step == 0 else self.batches[step]


class ShortcutTrainer(TorchTrainer, ABC):
    """Trains a user by a shortcut if it passes a trial, and by ordinary autograd otherwise."""

    def __init__(self, task: LocalTask, model: nn.Module) -> None:
        super().__init__(task, model)
        self._verdicts: dict[_Form, bool] = {}

    @staticmethod
    @abstractmethod
    def suits(model: nn.Module) -> bool:
        """Say whether the model's layers are those that the shortcut is for."""

    @abstractmethod
    def _shortcut(
        self, start: NDArray[np.float32], batches: Sequence[Any], recipe: Recipe
    ) -> torch.Tensor:
        """Return the update, or raise if the task does something that the shortcut cannot."""

    def _compute_update(
        self, start: NDArray[np.float32], user: int, recipe: Recipe, rng: np.random.Generator
    ) -> torch.Tensor:
        unused_stream = rng.bit_generator.state
        batches = self._task.user_batches(user, recipe, rng)
        seed_generators(rng)
        if not batches:
            return self._train_copy(start, batches, recipe, run_sgd)
        batches = _Begun(batches[0], batches)
        if not self._is_sound_for(_Form.of(batches[0])):
            return self._train_copy(start, batches, recipe, run_sgd)
        with leaving_out_failed_user():
            return self._shortcut(start, batches, recipe)
        # This user's data led the task where the trial's did not, so they start again.
        rng.bit_generator.state = unused_stream
        return super()._compute_update(start, user, recipe, rng)

    def _is_sound_for(self, form: _Form | None) -> bool:
        if form is None:
            return False
        if form not in self._verdicts:
            if len(self._verdicts) == _MOST_VERDICTS:
                self._verdicts.clear()
            with preserved_generators():
                self._verdicts[form] = self._passes_trial(form)
        return self._verdicts[form]

    def _passes_trial(self, form: _Form) -> bool:
        """Take one step both ways. A failure of the worker is raised, since it is no verdict."""

        def batches() -> list[Any]:
            seed_generators(np.random.default_rng(0))
            return [form.generate()]

        start = torch.cat([weight.detach().flatten() for weight in self._trainable]).numpy()
        with leaving_out_failed_user():
            ordinary = self._train_copy(start, batches(), _TRIAL, run_sgd)
            quick = self._shortcut(start, batches(), _TRIAL)
            return bool((quick - ordinary).norm() < _TOLERANCE * ordinary.norm())
        return False
