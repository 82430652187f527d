"""Many users' gradients in one pass, each on their own batch and with their own weights."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, vjp, vmap
from torch.utils._pytree import tree_map

from fedpriv.training.batched.schedule import Step
from fedpriv.training.cloning import Cloner
from fedpriv.training.parameters import trainable


class _Objective(nn.Module):
    """The loss as one module, so that `functional_call` can swap the model's weights."""

    def __init__(self, model: nn.Module, loss: Any) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, seeded_batch: Any) -> Tensor:
        loss: Tensor = self.loss(self.model, seeded_batch)
        return loss.sum()


class UserGradients:
    """Differentiates a `SeededTask`'s loss. All users read the same frozen weights and buffers."""

    def __init__(self, model: nn.Module, loss: Any) -> None:
        template = _Objective(model, loss)
        for layer in template.modules():
            if isinstance(layer, nn.RNNBase):
                # On a GPU it reads the weights' addresses for cuDNN, and under vmap they have none.
                vars(layer)["flatten_parameters"] = _do_nothing
        self._clone = Cloner(template)
        self._shared = [*template.parameters(), *template.buffers()]
        self._dtypes = {f"model.{name}": p.dtype for name, p in trainable(model).items()}

    def __call__(self, step: Step, weights: list[Tensor]) -> list[Tensor]:
        """Return the gradients, with users as their first dimension.

        So have the weights, except in everyone's first step.
        """
        for_all = vmap(self._for_one_user, in_dims=(None if step.is_first else 0, 0))
        with _refusing_side_effects([*weights, *self._shared]):
            gradients: list[Tensor] = for_all(weights, (step.seeds, step.batch))
        return gradients

    def _for_one_user(self, weights: list[Tensor], seeded_batch: Any) -> list[Tensor]:
        def loss(weights: list[Tensor]) -> Any:
            pairs = zip(self._dtypes.items(), weights, strict=True)
            named = {name: weight.to(dtype) for (name, dtype), weight in pairs}
            # A new copy every time, so that no attribute carries one user's data to another.
            objective = self._clone((tensor, tensor) for tensor in self._shared)
            own_batch = tree_map(Tensor.clone, seeded_batch)  # which the loss may change in place
            before = _attributes(objective)
            value = functional_call(objective, named, (own_batch,))
            if any(before.get(key) is not now for key, now in _attributes(objective).items()):
                raise ValueError("the loss sets an attribute, which the next step would not see")
            return value

        # Unlike torch.func.grad, this frees the activations as it goes and builds no second graph.
        value, backward = vjp(loss, weights)[:2]
        return list(backward(torch.ones_like(value), retain_graph=False, create_graph=False)[0])


def _attributes(module: nn.Module) -> dict[tuple[int, str], Any]:
    """Return every layer's attributes and buffers, but not an RNN's own list of its weights."""
    return {
        (id(layer), name): value
        for layer in module.modules()
        for name, value in (vars(layer) | layer._buffers).items()
        if not name.startswith("_flat_weight")
    }


@contextmanager
def _refusing_side_effects(tensors: list[Tensor]) -> Iterator[None]:
    """Fail a pass that does, once for all users, what each of them should do by themselves."""

    def state() -> object:
        numpy: Any = np.random.get_state()  # noqa: NPY002
        return [t._version for t in tensors], random.getstate(), numpy[1].tobytes(), numpy[2:]

    before = state()
    yield
    if state() != before:
        raise ValueError("the loss draws random numbers, or changes weights or buffers in place")


def _do_nothing() -> None:
    pass
