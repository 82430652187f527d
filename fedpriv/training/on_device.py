"""A trainer that is built and pickled on the CPU, and moves to its device where it first trains."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fedpriv.privacy.clipping import ClippedSum, Update
from fedpriv.training.cloning import copy_model
from fedpriv.training.device_sum import add_stacks
from fedpriv.training.failures import NoGpuError
from fedpriv.training.local import LocalTask, TorchTrainer
from fedpriv.training.recipe import Job, Recipe
from fedpriv.training.resident import ResidentTask

Build = Callable[[LocalTask, nn.Module, str], TorchTrainer]  # from (task, model, device)


def require_gpu() -> None:
    """Refuse to go on in a process that has no GPU."""
    if not torch.cuda.is_available():
        raise NoGpuError(
            "`device` is cuda, but PyTorch finds no GPU. Install a CUDA build of torch, or set "
            "`device` to cpu."
        )


class DeviceTrainer:
    """Keeps the model, users' data and their clipped sum on a device. Only workers need one."""

    def __init__(
        self, build: Build, task: LocalTask, model: nn.Module, device: str, name: str = "pytorch"
    ) -> None:
        self._build, self._task, self._device = build, task, device
        self._model = copy_model(model).cpu()
        self.backend = f"{name}-{device}"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "moved"}

    @cached_property
    def moved(self) -> TorchTrainer:
        """The trainer that does the work. If it cannot be built, the worker fails, not a user."""
        if self._device == "cuda":
            require_gpu()
        return self._build(ResidentTask(self._task), self._model, self._device)

    def on_cpu(self) -> TorchTrainer:
        """Return the same trainer for this machine's CPU."""
        return self._build(self._task, self._model, "cpu")

    def key(self, user: int) -> int:
        """Return the number that identifies the user."""
        return self._task.user_key(user)

    def examples(self, user: int) -> int:
        """Return the amount of data that the user's weight is computed from."""
        return self._task.user_size(user)

    def update(
        self, start: NDArray[np.float32], user: int, recipe: Recipe, rng: np.random.Generator
    ) -> Update:
        """Train one user, and bring their update to the host."""
        trainer = self.moved
        with self._preserved_generator():
            return trainer.update(start, user, recipe, rng)

    def updates(
        self, start: NDArray[np.float32], jobs: list[Job], recipe: Recipe
    ) -> Iterator[tuple[int, Update]]:
        """Bring every update to the host, as an `update_transform` needs."""
        trainer = self.moved
        with self._preserved_generator():
            yield from trainer.updates(start, jobs, recipe)

    def add_updates(
        self,
        total: ClippedSum,
        start: NDArray[np.float32],
        jobs: list[Job],
        recipe: Recipe,
        weights: Mapping[int, float],
    ) -> None:
        """Train the users, and clip and sum their updates on the device."""
        trainer = self.moved
        with self._preserved_generator():
            add_stacks(total, trainer.stacked_updates(start, jobs, recipe), weights)

    def _preserved_generator(self) -> AbstractContextManager[None]:
        """Restore the GPU's generator after the block, since its state would depend on users."""
        gpus = [torch.cuda.current_device()] if self._device == "cuda" else []
        return torch.random.fork_rng(devices=gpus)
