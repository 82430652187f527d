"""Many users' updates at once, each with their own weights, as a GPU needs."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.utils import _pytree as pytree

from fedpriv.errors import InputError
from fedpriv.privacy.clipping import Clipping, Update
from fedpriv.training.local import TorchTrainer, preserved_generators, seed_generators
from fedpriv.training.parameters import trainable
from fedpriv.training.recipe import Job, Recipe
from fedpriv.training.user_data import count_examples, take_batch

if TYPE_CHECKING:
    from fedpriv.training.task import Task

Stacks = dict[str, torch.Tensor]  # by name; each has one row a user

_MOST_USERS = 256  # in a chunk
_CPU_BYTES = 1 << 27  # for a chunk; more would only overflow the caches
_COPIES = 8  # of the weights that a user needs: gradients, temporaries and room for activations


def require_device(device: str) -> None:
    """Refuse a GPU that this machine does not have."""
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError(
            "`device` is cuda, but PyTorch finds no GPU. Install a CUDA build of torch, or set "
            "`device` to cpu."
        )


class _Objective(nn.Module):
    """The loss as one module, so that `functional_call` can swap the model's weights."""

    def __init__(self, model: nn.Module, loss: Callable[[Any, Any], torch.Tensor]) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, batch: Any) -> torch.Tensor:
        return self.loss(self.model, batch).sum()


class BatchedTrainer(TorchTrainer):
    """Steps a chunk of users together under `vmap`, which keeps their computations apart."""

    def __init__(self, task: "Task", model: nn.Module, device: str) -> None:
        super().__init__(task, model)
        self._device = device
        self.backend = f"batched-{device}"
        tensors = [*trainable(model).values(), *model.buffers()]
        self._user_bytes = _COPIES * sum(tensor.nbytes for tensor in tensors)
        self._most_users = _MOST_USERS

    def update(
        self, start: NDArray[np.float32], user: int, recipe: Recipe, rng: np.random.Generator
    ) -> Update:
        """Train a chunk of one user."""
        return np.asarray(self._train(start, [(user, rng)], recipe)[0])

    def updates(
        self, start: NDArray[np.float32], jobs: list[Job], recipe: Recipe
    ) -> Iterator[tuple[int, Update]]:
        """Yield each user's update. A chunk that fails is halved, so a user fails only alone."""
        memory = torch.cuda.mem_get_info()[1] // 2 if self._device == "cuda" else _CPU_BYTES
        size = min(max(memory // self._user_bytes, 1), self._most_users)
        waiting = [jobs[first : first + size] for first in range(0, len(jobs), size)]
        while waiting:
            chunk = waiting.pop()
            try:
                updates = self._train(start, copy.deepcopy(chunk), recipe)
            except Exception as error:
                self._recover(error, len(chunk))
                half = len(chunk) // 2
                waiting += [chunk[:half], chunk[half:]] if half else []
                continue
            yield from zip((user for user, _ in chunk), updates, strict=True)

    def _recover(self, error: Exception, users: int) -> None:
        if isinstance(error, torch.OutOfMemoryError):
            self._most_users = max(users // 2, 1)
        if self._device == "cuda":
            try:
                torch.cuda.synchronize()
            except RuntimeError:
                # After a failed assertion on the device every later user would fail too. Dying
                # makes the server start a new worker and find the user who caused it.
                raise SystemExit("The GPU reported an error that ends this process.") from None

    def _train(self, start: NDArray[np.float32], jobs: list[Job], recipe: Recipe) -> NDArray[Any]:
        """Return the updates [users, parameters]."""
        objective = _Objective(*self._clone()).to(self._device)
        names = (f"model.{name}" for name in trainable(objective.model))
        origins = dict(zip(names, self._origins(start, self._device), strict=True))
        weights, buffers = (
            _stack(origins, len(jobs)),
            _stack(dict(objective.named_buffers()), len(jobs)),
        )
        data = [self._task.user_data(user) for user, _ in jobs]
        plans = [
            recipe.batches(count_examples(d), rng) for d, (_, rng) in zip(data, jobs, strict=True)
        ]

        def loss(weights: Stacks, buffers: Stacks, batch: Any) -> Any:
            return functional_call(objective, (weights, buffers), (batch,))

        gradients_of = vmap(grad(loss), randomness="different")
        with preserved_generators(), torch.no_grad():
            seed_generators(jobs[0][1])
            for step in range(max(map(len, plans))):
                active = [row for row, plan in enumerate(plans) if step < len(plan)]
                batches = {row: take_batch(data[row], plans[row][step]) for row in active}
                for rows, batch in _alike(batches, self._device):
                    everyone = len(rows) == len(jobs)
                    own = (
                        [weights, buffers]
                        if everyone
                        else [_pick(weights, rows), _pick(buffers, rows)]
                    )
                    for name, gradient in gradients_of(*own, batch).items():
                        own[0][name].add_(gradient, alpha=-recipe.client_lr)
                    going_on = [step + 1 < len(plans[row]) for row in rows]
                    if recipe.clip_every_batch and any(going_on):
                        _clip(own[0], origins, recipe.clipping, going_on)
                    if not everyone:
                        for name, part in (own[0] | own[1]).items():
                            (weights | buffers)[name][rows] = part
        changes = [
            (weights[name] - origin).reshape(len(jobs), -1) for name, origin in origins.items()
        ]
        return torch.cat(changes, dim=1).to("cpu", torch.float32).numpy()


def _stack(tensors: Stacks, users: int) -> Stacks:
    return {name: tensor.expand(users, *tensor.shape).clone() for name, tensor in tensors.items()}


def _pick(stacks: Stacks, rows: list[int]) -> Stacks:
    return {name: stack[rows] for name, stack in stacks.items()}


def _alike(batches: dict[int, Any], device: str) -> Iterator[tuple[list[int], Any]]:
    """Group the users whose batches have the same shapes, and stack each group's batches."""
    groups: defaultdict[object, list[int]] = defaultdict(list)
    for row, batch in batches.items():
        groups[tuple((leaf.shape, leaf.dtype) for leaf in pytree.tree_leaves(batch))].append(row)
    for rows in groups.values():
        members = (batches[row] for row in rows)
        yield rows, pytree.tree_map(lambda *leaves: torch.stack(leaves).to(device), *members)


def _clip(weights: Stacks, origins: Stacks, clipping: Clipping, chosen: list[bool]) -> None:
    """Set each chosen user's weights to origin + Clip(weights - origin)."""
    names, users = list(weights), len(chosen)
    norms = torch.stack([(weights[n] - origins[n]).reshape(users, -1).norm(dim=1) for n in names])
    mask = torch.tensor(chosen, device=norms.device)
    for tensors, bound in clipping.bounds([1] * len(names)):
        back = (1 - bound / norms[tensors].norm(dim=0)).clamp(min=0) * mask
        for name in names[tensors]:
            shape = (users, *[1] * origins[name].dim())
            weights[name].lerp_(origins[name], back.view(shape).to(weights[name].dtype))
