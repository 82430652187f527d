"""One user's update by PyTorch's autograd, for any model."""

import math
import random
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fedpriv.privacy.clipping import Clipping, Update
from fedpriv.training.cloning import Cloner, copy_model
from fedpriv.training.failures import WorkerError
from fedpriv.training.parameters import trainable
from fedpriv.training.recipe import Job, Recipe, one_by_one
from fedpriv.training.user_data import take_batch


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

    def user_batches(
        self, user: int, recipe: Recipe, rng: np.random.Generator, device: str = "cpu"
    ) -> Sequence[Any]:
        """Return the batch of each of the user's steps."""

    def user_size(self, user: int) -> int:
        """Return the amount of data that the user's weight is computed from."""

    def user_key(self, user: int) -> int:
        """Return a number that identifies the user."""


@dataclass(frozen=True)
class Batches(Sequence[Any]):
    """One user's batches, for all of their epochs. Each is loaded when it is asked for."""

    data: Any
    indices: list[NDArray[np.intp]]
    device: str

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[Any]:  # the default would take the data's IndexError for the end
        return (take_batch(self.data, rows, self.device) for rows in self.indices)

    def __getitem__(self, step: int | slice) -> Any:
        if isinstance(step, slice):
            return Batches(self.data, self.indices[step], self.device)
        return take_batch(self.data, self.indices[step], self.device)


class LocalCopy:
    """One user's own model and loss, with the weights that the round began with."""

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[[Any, Any], torch.Tensor],
        parameters: list[nn.Parameter],
        origins: list[torch.Tensor],
    ) -> None:
        self.model, self.loss, self.parameters, self.origins = model, loss, parameters, origins
        # Small steps vanish in 16-bit weights, so those get float32 master weights.
        self.masters = {
            position: nn.Parameter(origin.clone())
            for position, origin in enumerate(origins)
            if origin.dtype != parameters[position].dtype
        }

    def stepped_parameters(self) -> list[nn.Parameter]:
        """Return what an optimiser steps: each parameter, or its master weights."""
        if not self.masters:
            return self.parameters
        return [self.masters.get(i, parameter) for i, parameter in enumerate(self.parameters)]

    def weights(self) -> list[torch.Tensor]:
        """Return their tensors. A forward pass may move those, as flatten_parameters() does."""
        return [parameter.data for parameter in self.stepped_parameters()]

    def round_masters(self) -> None:
        """Bring the model's 16-bit parameters up to date."""
        for position, master in self.masters.items():
            self.parameters[position].data.copy_(master.data)

    def loss_and_gradients(self, batch: Any) -> tuple[torch.Tensor, Sequence[torch.Tensor | None]]:
        """Return the loss, and its gradient for each parameter that it depends on."""
        loss = self.loss(self.model, batch)
        unfrozen = [parameter for parameter in self.parameters if parameter.requires_grad]
        found = iter(gradients_of(loss, unfrozen))
        gradients = [next(found) if p.requires_grad else None for p in self.parameters]
        if all(gradient is None for gradient in gradients):
            raise ValueError("the loss ignores the model, or the model is TorchScript")
        return loss, gradients

    def descend(self, batch: Any, learning_rate: float) -> list[torch.Tensor]:
        """Take a step against the gradient, and return the weights."""
        _, gradients = self.loss_and_gradients(batch)
        weights = self.weights()
        for weight, gradient in zip(weights, gradients, strict=True):
            if gradient is not None:
                weight.add_(gradient, alpha=-learning_rate)
        return weights


# Trains a user's copy on their batches, and returns the trained weights.
Method = Callable[[LocalCopy, Sequence[Any], Recipe], list[torch.Tensor]]


def gradients_of(
    loss: torch.Tensor, inputs: Sequence[torch.Tensor]
) -> Sequence[torch.Tensor | None]:
    """Do what `torch.autograd.grad` does. Its Python takes a tenth of a small model's step."""
    if type(loss) is not torch.Tensor or loss.ndim or not loss.is_floating_point() or not inputs:
        return torch.autograd.grad(loss, inputs, allow_unused=True)
    return torch.autograd.Variable._execution_engine.run_backward(
        (loss,),
        (torch.ones_like(loss),),
        keep_graph=False,
        create_graph=False,
        inputs=tuple(inputs),
        allow_unreachable=True,
        accumulate_grad=False,
    )


class TorchTrainer:
    """Trains a new copy of the model for every user."""

    def __init__(self, task: LocalTask, model: nn.Module, device: str = "cpu") -> None:
        self._task, self._device = task, device
        self.backend = "pytorch" if device == "cpu" else f"pytorch-{device}"
        model, loss = copy_model((model, task.loss))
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
            return self._update(start, user, recipe, rng).cpu().numpy()

    def updates(
        self, start: NDArray[np.float32], jobs: list[Job], recipe: Recipe
    ) -> Iterator[tuple[int, Update]]:
        """Yield (user, update) for every job that does not fail."""
        for users, stack in self.stacked_updates(start, jobs, recipe):
            yield from zip(users, stack.cpu().numpy(), strict=True)

    def stacked_updates(
        self, start: NDArray[np.float32], jobs: list[Job], recipe: Recipe
    ) -> Iterator[tuple[list[int], torch.Tensor]]:
        """Like `updates`, but leave them on the device, as (users, [users, parameters])."""
        on_device: Any = torch.as_tensor(start, device=self._device)
        with preserved_generators():
            for user, update in one_by_one(self._update, on_device, jobs, recipe):
                yield [user], update[None]

    def first_step(self, user: int, recipe: Recipe) -> tuple[Cloner[Any], Any]:
        """Return a Cloner of (model, loss), and the user's first batch."""
        rng = np.random.default_rng(0)
        with preserved_generators():
            seed_generators(rng)
            return self._clone, self._task.user_batches(user, recipe, rng, self._device)[0]

    def _update(
        self, start: NDArray[np.float32], user: int, recipe: Recipe, rng: np.random.Generator
    ) -> torch.Tensor:
        try:
            return self._compute_update(start, user, recipe, rng)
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

    def _compute_update(
        self, start: NDArray[np.float32], user: int, recipe: Recipe, rng: np.random.Generator
    ) -> torch.Tensor:
        return self._train_user(start, user, recipe, rng, run_sgd)

    def _train_user(
        self,
        start: NDArray[np.float32],
        user: int,
        recipe: Recipe,
        rng: np.random.Generator,
        method: Method,
    ) -> torch.Tensor:
        batches = self._task.user_batches(user, recipe, rng, self._device)
        seed_generators(rng)
        return self._train_copy(start, batches, recipe, method)

    def _train_copy(
        self, start: NDArray[np.float32], batches: Sequence[Any], recipe: Recipe, method: Method
    ) -> torch.Tensor:
        origins = self._split_start(start)
        # A forward pass can leave data in buffers, frozen weights or plain attributes, of the model
        # or of the loss. If the next user saw it, one user could affect many updates.
        pairs = zip(origins, self._trainable, strict=True)
        parameters = [nn.Parameter(origin.to(like.dtype, copy=True)) for origin, like in pairs]
        model, loss = self._clone(zip(self._trainable, parameters, strict=True))
        with torch.enable_grad():
            weights = method(LocalCopy(model, loss, parameters, origins), batches, recipe)
        update = torch.empty(len(start), dtype=torch.float32, device=self._device)
        for weight, origin, change in zip(weights, origins, self._split(update), strict=True):
            # A weight of another shape would resize `change`, and leave old memory in the update.
            torch.sub(weight.view_as(origin), origin, out=change)
        return update

    def _split(self, flat: torch.Tensor) -> list[torch.Tensor]:
        """Return views of a flat tensor, with the shapes of the trainable parameters."""
        parts = flat.split_with_sizes([like.numel() for like in self._trainable])
        return [part.view_as(like) for part, like in zip(parts, self._trainable, strict=True)]

    def _split_start(self, start: NDArray[np.float32]) -> list[torch.Tensor]:
        """Return the round's model as tensors like the trainable parameters, in 32 bits or more."""
        parts = self._split(torch.as_tensor(start, device=self._device))
        return [
            part.double() if like.dtype == torch.float64 else part
            for part, like in zip(parts, self._trainable, strict=True)
        ]


def run_sgd(own: LocalCopy, batches: Sequence[Any], recipe: Recipe) -> list[torch.Tensor]:
    """Train by plain SGD, and return the trained weights."""
    for step, batch in enumerate(batches, start=1):
        weights = own.descend(batch, recipe.client_lr)
        finish_step(weights, own.origins, recipe, is_last=step == len(batches))
        own.round_masters()
    return own.weights()


def finish_step(
    weights: list[torch.Tensor], origins: list[torch.Tensor], recipe: Recipe, *, is_last: bool
) -> None:
    """Pull the weights back towards their origins, by the recipe's L2 penalty and its clip."""
    if recipe.l2_penalty:
        torch._foreach_lerp_(weights, origins, 1 - recipe.shrinkage)
    # The last clip is the one that the guarantee rests on; ClippedSum makes it.
    if recipe.clip_every_batch and not is_last:
        clip_in_place(weights, origins, recipe.clipping)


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


def clip_in_place(
    parameters: list[torch.Tensor], origins: list[torch.Tensor], clipping: Clipping
) -> None:
    """Set the parameters to origin + Clip(parameters - origin)."""
    if not parameters[0].is_cpu:
        _clip_without_waiting(parameters, origins, clipping)
        return
    changes = (change.reshape(-1).float() for change in torch._foreach_sub(parameters, origins))
    squares = [float(change @ change) for change in changes]
    for tensors, bound in clipping.bounds([1] * len(parameters)):
        norm = math.sqrt(sum(squares[tensors]))
        if norm > bound:
            for parameter, origin in zip(parameters[tensors], origins[tensors], strict=True):
                parameter.lerp_(origin, 1 - bound / norm)


def _clip_without_waiting(
    parameters: list[torch.Tensor], origins: list[torch.Tensor], clipping: Clipping
) -> None:
    """Clip without reading a norm on the host, which would leave a GPU idle after every step."""
    norms = torch.stack(torch._foreach_norm(torch._foreach_sub(parameters, origins)))
    for tensors, bound in clipping.bounds([1] * len(parameters)):
        back = (1 - bound / norms[tensors].norm()).clamp(min=0)
        for parameter, origin in zip(parameters[tensors], origins[tensors], strict=True):
            parameter.lerp_(origin, back.to(parameter.dtype))
