"""One user's update by PyTorch's autograd, for any model."""

import copy
import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fedpriv.privacy.clipping import Clipping, Update
from fedpriv.training.cloning import Cloner
from fedpriv.training.parameters import trainable
from fedpriv.training.recipe import Recipe
from fedpriv.training.user_data import count_examples, take_batch

if TYPE_CHECKING:
    from fedpriv.training.task import Task


class TorchTrainer:
    """Trains a new copy of the model for every user."""

    def __init__(self, task: "Task", model: nn.Module) -> None:
        self._task, self.backend = task, "pytorch"
        model, loss = copy.deepcopy((model, task.loss))
        self._clone = Cloner((model.train(), loss))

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
        data = self._task.user_data(user)
        batches = recipe.batches(count_examples(data), rng)
        # A forward pass can leave data in buffers, frozen weights or plain attributes, of the model
        # or of the loss. If the next user met those, one user could sway many updates.
        model, loss_of = self._clone()
        parameters = list(trainable(model).values())
        sizes = [parameter.numel() for parameter in parameters]
        origins = torch.from_numpy(start).split(sizes)
        origins = [o.view_as(p).to(p) for o, p in zip(origins, parameters, strict=True)]
        with torch.no_grad():
            torch._foreach_copy_(list(parameters), origins)

        with seeded_globals(int(rng.integers(2**63))), torch.enable_grad():
            for step, indices in enumerate(batches, start=1):
                loss = loss_of(model, take_batch(data, indices))
                gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
                with torch.no_grad():
                    for parameter, gradient in zip(parameters, gradients, strict=True):
                        if gradient is not None:
                            parameter.add_(gradient, alpha=-recipe.client_lr)
                    # The last clip is the one that the guarantee rests on; ClippedSum makes it.
                    if recipe.clip_every_batch and step < len(batches):
                        _clip_in_place(parameters, origins, recipe.clipping)

        with torch.no_grad():
            changes = torch._foreach_sub(list(parameters), origins)
            return torch.cat([change.reshape(-1) for change in changes]).float().numpy()


@contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Give dropout and augmentation a stream of this user's own, whoever was trained before."""
    python, numpy, pytorch = random.getstate(), np.random.get_state(), torch.get_rng_state()  # noqa: NPY002
    random.seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002
        torch.set_rng_state(pytorch)


def _clip_in_place(
    parameters: list[nn.Parameter], origins: list[torch.Tensor], clipping: Clipping
) -> None:
    """Set the parameters to origin + Clip(parameters - origin)."""
    squares = [float(torch.dist(p, o)) ** 2 for p, o in zip(parameters, origins, strict=True)]
    for tensors, bound in clipping.bounds([1] * len(parameters)):
        norm = math.sqrt(sum(squares[tensors]))
        if norm > bound:
            for parameter, origin in zip(parameters[tensors], origins[tensors], strict=True):
                parameter.lerp_(origin, 1 - bound / norm)
