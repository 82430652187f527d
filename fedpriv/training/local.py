"""One user's update by PyTorch's autograd, for any model."""

import copy
import math
import random
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fedpriv.privacy.clipping import Clipping, Update
from fedpriv.training.cloning import Cloner
from fedpriv.training.failures import WorkerError
from fedpriv.training.parameters import trainable
from fedpriv.training.recipe import Job, Recipe, one_by_one
from fedpriv.training.user_data import count_examples, take_batch


class LocalTask(Protocol):
    """The part of a `Task` that local training needs. Users are given by their position."""

    @property
    def data(self) -> Sized:
        """One entry for each user."""

    @property
    def loss(self) -> Callable[[Any, Any], torch.Tensor]:
        """The function from (model, batch) to the mean loss."""

    def user_data(self, user: int) -> Any:
        """Return the user's examples."""

    def user_size(self, user: int) -> int:
        """Return the amount of data that the user's weight is computed from."""

    def user_key(self, user: int) -> int:
        """Return a number that identifies the user."""


class TorchTrainer:
    """Trains a new copy of the model for every user."""

    def __init__(self, task: LocalTask, model: nn.Module, device: str = "cpu") -> None:
        self._task, self._device = task, device
        self.backend = "pytorch" if device == "cpu" else f"pytorch-{device}"
        model, loss = copy.deepcopy((model, task.loss))
        model.train().to(device)
        self._clone = Cloner((model, loss))
        self._trainable = list(trainable(model).values())

    def key(self, user: int) -> int:
        """Return the number that identifies the user."""
        return self._task.user_key(user)

    def examples(self, user: int) -> int:
        """Return the amount of data that the user's weight is computed from."""
        return self._task.user_size(user)

    def update(
        self, start: NDArray[np.float32], user: int, recipe: Recipe, rng: np.random.Generator
    ) -> Update:
        """Run the recipe on the user's data, and return the trained weights minus `start`."""
        with preserved_generators():
            return self._update(start, user, recipe, rng)

    def updates(
        self, start: NDArray[np.float32], jobs: list[Job], recipe: Recipe
    ) -> Iterator[tuple[int, Update]]:
        """Yield (user, update) for every job that does not fail."""
        with preserved_generators():
            yield from one_by_one(self._update, start, jobs, recipe)

    def first_step(self, user: int, recipe: Recipe) -> tuple[Cloner[Any], Any]:
        """Return a Cloner of (model, loss), and the user's first batch."""
        data, rng = self._task.user_data(user), np.random.default_rng(0)
        with preserved_generators():
            seed_generators(rng)
            indices = recipe.batches(count_examples(data), rng)[0]
            return self._clone, take_batch(data, indices, self._device)

    def _update(
        self, start: NDArray[np.float32], user: int, recipe: Recipe, rng: np.random.Generator
    ) -> Update:
        try:
            return self._run_sgd(start, user, recipe, rng)
        except Exception:
            self._check_device()
            raise

    def _check_device(self) -> None:
        """Raise WorkerError if the GPU is unusable, as it is after a device-side assertion."""
        if self._device == "cuda":
            try:
                torch.cuda.synchronize()
            except RuntimeError as error:
                raise WorkerError(str(error)) from error

    def _run_sgd(
        self, start: NDArray[np.float32], user: int, recipe: Recipe, rng: np.random.Generator
    ) -> Update:
        data = self._task.user_data(user)
        batches = recipe.batches(count_examples(data), rng)
        seed_generators(rng)
        origins = self._split_start(start)
        # A forward pass can leave data in buffers, frozen weights or plain attributes, of the model
        # or of the loss. If the next user saw it, one user could affect many updates.
        pairs = zip(origins, self._trainable, strict=True)
        parameters = [nn.Parameter(origin.to(like.dtype, copy=True)) for origin, like in pairs]
        model, loss_of = self._clone(zip(self._trainable, parameters, strict=True))
        # Small steps vanish in 16-bit weights, so those get float32 master weights.
        masters = {i: o.clone() for i, o in enumerate(origins) if o.dtype != parameters[i].dtype}
        weights = [masters.get(i, p.data) for i, p in enumerate(parameters)]
        with torch.enable_grad():
            for step, indices in enumerate(batches, start=1):
                loss = loss_of(model, take_batch(data, indices, self._device))
                gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
                if all(gradient is None for gradient in gradients):
                    raise ValueError("the loss ignores the model, or the model is TorchScript")
                # A forward pass may have moved the parameters, as flatten_parameters() does.
                weights = [masters.get(i, p.data) for i, p in enumerate(parameters)]
                for weight, gradient in zip(weights, gradients, strict=True):
                    if gradient is not None:
                        weight.add_(gradient, alpha=-recipe.client_lr)
                if recipe.l2_penalty:
                    torch._foreach_lerp_(weights, origins, 1 - recipe.shrinkage)
                # The last clip is the one that the guarantee rests on; ClippedSum makes it.
                if recipe.clip_every_batch and step < len(batches):
                    _clip_in_place(weights, origins, recipe.clipping)
                for i, master in masters.items():
                    parameters[i].data.copy_(master)
        torch._foreach_sub_(weights, origins)
        return (
            torch.cat([change.reshape(-1) for change in weights]).to("cpu", torch.float32).numpy()
        )

    def _split_start(self, start: NDArray[np.float32]) -> list[torch.Tensor]:
        """Return the round's model as tensors like the trainable parameters, in 32 bits or more."""
        parts = torch.from_numpy(start).to(self._device).split([p.numel() for p in self._trainable])
        return [
            part.view_as(like).to(torch.promote_types(like.dtype, torch.float32))
            for part, like in zip(parts, self._trainable, strict=True)
        ]


def seed_generators(rng: np.random.Generator) -> None:
    """Seed the global generators from `rng`, so dropout never depends on the previous user."""
    seed = int(rng.integers(2**63))
    random.seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


@contextmanager
def preserved_generators() -> Iterator[None]:
    """Restore the global generators after the block, since their state would depend on users."""
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002


def _clip_in_place(
    parameters: list[torch.Tensor], origins: list[torch.Tensor], clipping: Clipping
) -> None:
    """Set the parameters to origin + Clip(parameters - origin)."""
    changes = (change.reshape(-1).float() for change in torch._foreach_sub(parameters, origins))
    squares = [float(change @ change) for change in changes]
    for tensors, bound in clipping.bounds([1] * len(parameters)):
        norm = math.sqrt(sum(squares[tensors]))
        if norm > bound:
            for parameter, origin in zip(parameters[tensors], origins[tensors], strict=True):
                parameter.lerp_(origin, 1 - bound / norm)
