"""The trainers that run hooks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fedpriv.privacy.updates import Update, dense
from fedpriv.training.failures import leaving_out_failed_user
from fedpriv.training.hooks.copies import Functions, HookCopies, apply_transform, blaming
from fedpriv.training.hooks.spec import Hooks
from fedpriv.training.local import LocalCopy, LocalTask, TorchTrainer, clip_in_place
from fedpriv.training.parameters import trainable
from fedpriv.training.recipe import ChunkTrainer, Job, Recipe, Trainer, one_by_one

_BUILT_IN: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "momentum": partial(torch.optim.SGD, momentum=0.9),
    "adam": torch.optim.Adam,
}


class HookedTrainer(TorchTrainer):
    """Trains with a `local_update` or a `client_optimizer`, and then applies any transform."""

    def __init__(self, task: LocalTask, model: nn.Module, device: str, hooks: Hooks) -> None:
        super().__init__(task, model, device)
        self._copies, self._optimizer = HookCopies(hooks), hooks.names.get("client_optimizer")

    def _compute_update(
        self, start: NDArray[np.float32], user: int, recipe: Recipe, rng: np.random.Generator
    ) -> torch.Tensor:
        with self._copies.for_user(rng.spawn(1)[0]) as functions:
            update = self._train_user(start, user, recipe, rng, self._method(functions, recipe))
            if "update_transform" not in functions:
                return update
            transformed = apply_transform(functions, update.cpu().numpy())
            return torch.from_numpy(transformed).to(update.device)

    def _method(self, functions: Functions, recipe: Recipe) -> Callable[..., list[torch.Tensor]]:
        if "local_update" in functions:
            return partial(_run_local_update, functions["local_update"])
        if "client_optimizer" in functions:
            return partial(_run_optimizer, functions["client_optimizer"])
        return partial(
            _run_optimizer, partial(_BUILT_IN[str(self._optimizer)], lr=recipe.client_lr)
        )


def build_optimizer(
    function: Callable[..., Any], parameters: list[nn.Parameter]
) -> torch.optim.Optimizer:
    """Return the optimiser that a user's function builds, unless it is for other parameters."""
    optimizer = function(list(parameters))
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"it returned a {type(optimizer).__name__}, not a torch.optim.Optimizer")
    stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    if not stepped & set(map(id, parameters)):
        raise ValueError("the optimiser has none of the parameters that the function was given")
    return optimizer


def _run_optimizer(
    function: Callable[..., Any], own: LocalCopy, batches: Sequence[Any], recipe: Recipe
) -> list[torch.Tensor]:
    with blaming("client_optimizer"):
        optimizer: Any = build_optimizer(function, own.stepped_parameters())
    for step, batch in enumerate(batches, start=1):
        optimizer.step(partial(_set_gradients, own, batch, recipe.l2_penalty))
        if recipe.clip_every_batch and step < len(batches):
            clip_in_place(own.weights(), own.origins, recipe.clipping)
    return own.weights()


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


def _run_local_update(
    function: Callable[..., Any], own: LocalCopy, batches: Sequence[Any], recipe: Recipe
) -> list[torch.Tensor]:
    names = list(trainable(own.model))
    # Rounding the start to 16 bits is no part of the user's update.
    rounding = {i: own.origins[i] - own.parameters[i].detach() for i in own.masters}
    with blaming("local_update"):
        returned = function(own.model, batches, own.loss)
        trained, weights = dict(own.model.named_parameters(remove_duplicate=False)), []
        for name, origin in zip(names, own.origins, strict=True):
            if name not in trained or trained[name].shape != origin.shape:
                raise ValueError(f"it removed or reshaped the parameter '{name}'")
            weights.append(trained[name].detach().to(origin, copy=True))
        for position, difference in rounding.items():
            weights[position] += difference
        may_be_weights = isinstance(returned, nn.Module | Mapping | list | tuple)
        is_unchanged = may_be_weights and all(map(torch.equal, weights, own.origins))
        if is_unchanged and returned is not own.model:
            raise TypeError("it returned another model or its weights, and left its own unchanged")
    return weights


@dataclass(frozen=True)
class TransformedTrainer:
    """Passes the updates of any backend's plain SGD through an `update_transform`."""

    inner: Trainer
    copies: HookCopies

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
                result = self._transform(dense(update), streams[user])
            if result is not None:
                yield user, result

    def _transform(self, update: Update, rng: np.random.Generator) -> Update:
        with self.copies.for_user(rng) as functions:
            return apply_transform(functions, update)
