"""The trainers that run hooks. Every user gets a fresh copy of each hook."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fedpriv.errors import InputError
from fedpriv.privacy.clipping import Update
from fedpriv.training.cloning import Cloner, FunctionCloner
from fedpriv.training.failures import describe_error, leaving_out_failed_user
from fedpriv.training.hooks import HookError, Hooks
from fedpriv.training.local import (
    Batches,
    LocalCopy,
    LocalTask,
    TorchTrainer,
    clip_in_place,
    preserved_generators,
    seed_generators,
)
from fedpriv.training.parameters import trainable
from fedpriv.training.recipe import ChunkTrainer, Job, Recipe, Trainer, one_by_one

_BUILT_IN: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "momentum": partial(torch.optim.SGD, momentum=0.9),
    "adam": torch.optim.Adam,
}


def trainer_without_sgd(task: LocalTask, model: nn.Module, device: str, hooks: Hooks) -> Trainer:
    """Return the trainer for a `local_update`, or for another `client_optimizer` than SGD."""
    if "local_update" in hooks.names:
        return _LocalUpdateTrainer(task, model, device, hooks)
    return _OptimizerTrainer(task, model, device, hooks)


def transformed(trainer: Trainer, hooks: Hooks) -> Trainer:
    """Return the trainer, followed by any `update_transform`. Every backend can run that."""
    if "update_transform" not in hooks.names:
        return trainer
    return TransformedTrainer(trainer, _copier(hooks, "update_transform"))


def build_optimizer(
    setting: str, function: Callable[..., Any], parameters: list[nn.Parameter]
) -> torch.optim.Optimizer:
    """Return the optimiser that a user's function builds, unless it is for other parameters."""
    optimizer = function(list(parameters))
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"it returned a {type(optimizer).__name__}, not a torch.optim.Optimizer")
    stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    if not stepped & set(map(id, parameters)):
        raise ValueError(f"the optimiser has none of the parameters that {setting} was given")
    return optimizer


class _OptimizerTrainer(TorchTrainer):
    """Trains with a torch optimiser, which is new for every user and every round."""

    def __init__(self, task: LocalTask, model: nn.Module, device: str, hooks: Hooks) -> None:
        super().__init__(task, model, device)
        self._name = hooks.names["client_optimizer"]
        is_own = "client_optimizer" in hooks.functions
        self._fresh_function = _copier(hooks, "client_optimizer") if is_own else None

    def _train_copy(self, own: LocalCopy, batches: Batches, recipe: Recipe) -> list[torch.Tensor]:
        with _blaming("client_optimizer"):
            optimizer = self._optimizer(own.stepped_parameters(), recipe)
        for step, batch in enumerate(batches, start=1):
            optimizer.step(partial(_set_gradients, own, batch, recipe.l2_penalty))
            if recipe.clip_every_batch and step < len(batches):
                clip_in_place(own.weights(), own.origins, recipe.clipping)
        return own.weights()

    def _optimizer(self, parameters: list[nn.Parameter], recipe: Recipe) -> Any:
        if self._fresh_function is None:
            return _BUILT_IN[self._name](parameters, lr=recipe.client_lr)
        return build_optimizer("client_optimizer", self._fresh_function(), parameters)


@torch.enable_grad()
def _set_gradients(own: LocalCopy, batch: Any, l2_penalty: float) -> torch.Tensor:
    """Compute the loss, with FedProx's term. Optimisers such as L-BFGS ask several times a step."""
    own.round_masters()
    loss, gradients = own.loss_and_gradients(batch)
    loss = loss.detach()
    for parameter, origin, gradient in zip(
        own.stepped_parameters(), own.origins, gradients, strict=True
    ):
        parameter.grad = None if gradient is None else gradient.to_dense().to(origin.dtype).clone()
        if l2_penalty and parameter.grad is not None:
            change = parameter.detach() - origin
            parameter.grad.add_(change, alpha=l2_penalty)
            loss = loss + l2_penalty / 2 * change.square().sum()
    return loss


class _LocalUpdateTrainer(TorchTrainer):
    """Leaves all of a user's training to a function."""

    def __init__(self, task: LocalTask, model: nn.Module, device: str, hooks: Hooks) -> None:
        super().__init__(task, model, device)
        self._fresh_function = _copier(hooks, "local_update")
        self._names = list(trainable(model))

    def _train_copy(self, own: LocalCopy, batches: Batches, recipe: Recipe) -> list[torch.Tensor]:
        # Rounding the start to 16 bits is no part of the user's update.
        rounding = {i: own.origins[i] - own.parameters[i].detach() for i in own.masters}
        with _blaming("local_update"):
            returned = self._fresh_function()(own.model, batches, own.loss)
            if isinstance(returned, nn.Module) and returned is not own.model:
                raise TypeError("it returned another model than the one that it was given")
            trained, weights = dict(own.model.named_parameters(remove_duplicate=False)), []
            for name, origin in zip(self._names, own.origins, strict=True):
                if name not in trained or trained[name].shape != origin.shape:
                    raise ValueError(f"it removed or reshaped the parameter '{name}'")
                weights.append(trained[name].detach().to(origin, copy=True))
        for position, difference in rounding.items():
            weights[position] += difference
        return weights


@dataclass(frozen=True)
class TransformedTrainer:
    """Passes each of another trainer's updates through a function."""

    inner: Trainer
    fresh_transform: Cloner[Callable[..., Any]]

    @property
    def backend(self) -> str:
        """The inner trainer's."""
        return self.inner.backend

    def key(self, user: int) -> int:
        """Return the number that identifies the user."""
        return self.inner.key(user)

    def examples(self, user: int) -> int:
        """Return the amount of data that the user's weight is computed from."""
        return self.inner.examples(user)

    def update(
        self, start: NDArray[np.float32], user: int, recipe: Recipe, rng: np.random.Generator
    ) -> Update:
        """Return the transformed update, not yet clipped."""
        own_stream = rng.spawn(1)[0]
        return self._transform(self.inner.update(start, user, recipe, rng), own_stream)

    def updates(
        self, start: NDArray[np.float32], jobs: list[Job], recipe: Recipe
    ) -> Iterator[tuple[int, Update]]:
        """Yield (user, update) for every job that does not fail."""
        if not isinstance(self.inner, ChunkTrainer):
            yield from one_by_one(self.update, start, jobs, recipe)
            return
        streams = {user: rng.spawn(1)[0] for user, rng in jobs}
        for user, update in self.inner.updates(start, jobs, recipe):
            result = None
            with leaving_out_failed_user():
                result = self._transform(update, streams[user])
            if result is not None:
                yield user, result

    def _transform(self, update: Update, rng: np.random.Generator) -> Update:
        with preserved_generators(), _blaming("update_transform"):
            seed_generators(rng)
            # A copy, since a trainer may hold other users' updates in the same memory.
            result = self.fresh_transform()(torch.tensor(update, dtype=torch.float32))
            if not isinstance(result, torch.Tensor | np.ndarray):
                raise TypeError(f"it returned a {type(result).__name__}")
            if result.shape != update.shape:
                raise ValueError(
                    f"it returned the shape {tuple(result.shape)} for the shape {update.shape}"
                )
            return torch.as_tensor(result).detach().to_dense().to("cpu", torch.float32).numpy()


def _copier(hooks: Hooks, setting: str) -> Cloner[Callable[..., Any]]:
    """Return what makes each user's copy of a hook. The hook itself is never called."""
    try:
        fresh = FunctionCloner(hooks.functions[setting])
        one_copy = fresh()
    except Exception as error:
        raise InputError(
            f"`{setting}` cannot be copied ({describe_error(error)}), and every user needs their "
            "own. Keep open files, locks and progress bars out of the variables that it uses."
        ) from error
    return Cloner(one_copy) if hooks.on_trial else fresh


@contextmanager
def _blaming(setting: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise HookError(setting, describe_error(error)) from error
