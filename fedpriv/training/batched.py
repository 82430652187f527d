"""Training many users at once, each with their own copy of the weights, to keep a GPU busy."""

import copy
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.utils import _pytree as pytree

from fedpriv.privacy.clipping import Clipping, Update
from fedpriv.training.cloning import Cloner
from fedpriv.training.local import LocalTask, TorchTrainer, preserved_generators, seed_generators
from fedpriv.training.parameters import trainable
from fedpriv.training.recipe import Job, Recipe
from fedpriv.training.user_data import count_examples

Stacks = dict[str, torch.Tensor]  # tensors by name, with users as the first dimension

_MAX_USERS = 256  # in a chunk
_TRIAL_USERS = 8
_TRIAL = Recipe(
    client_lr=0.1,
    batch_size=None,
    local_epochs=2,
    single_step=False,
    clipping=Clipping(1.0),
    clip_every_batch=True,
)
_CPU_BYTES = 1 << 27  # memory for a chunk; more would only overflow the caches
_COPIES = 8  # a user's memory in copies of the weights: gradients, temporaries and activations


class _Objective(nn.Module):
    """The loss as one module, so that `functional_call` can swap the model's weights."""

    def __init__(self, model: nn.Module, loss: Callable[[Any, Any], torch.Tensor]) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, batch: Any) -> torch.Tensor:
        return self.loss(self.model, batch).sum()


class BatchedTrainer(TorchTrainer):
    """Steps a chunk of users together under `vmap`, which keeps their computations apart."""

    def __init__(self, task: LocalTask, model: nn.Module, device: str) -> None:
        super().__init__(task, model, device)
        self.backend = f"batched-{device}"
        tensors = [*trainable(model).values(), *model.buffers()]
        self._user_bytes = _COPIES * sum(t.numel() * max(t.itemsize, 4) for t in tensors)
        self._max_users = _MAX_USERS

    def suits_model(self) -> bool:
        """Say whether a trial user gets the same update here as when trained alone.

        They do not if the model draws random numbers, keeps state in attributes, or uses an
        operation that `vmap` lacks. Their update could then depend on who shares their chunk.
        """
        start = torch.cat([p.detach().reshape(-1) for p in self._trainable]).float().cpu().numpy()
        for user in range(min(len(self._task.data), _TRIAL_USERS)):
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                if self.examples(user) == 0:
                    continue
                half = math.ceil(count_examples(self._task.user_data(user)) / 2)
                recipe = replace(_TRIAL, batch_size=half)
                alone = self.update(start, user, recipe, np.random.default_rng(0))
                together = self._train(start, [(user, np.random.default_rng(0))], recipe)[0]
                return bool(np.linalg.norm(together - alone) <= 1e-3 * np.linalg.norm(alone))
        return False

    def updates(
        self, start: NDArray[np.float32], jobs: list[Job], recipe: Recipe
    ) -> Iterator[tuple[int, Update]]:
        """Yield each user's update. A failed chunk is retried in halves, to isolate the user."""
        memory = torch.cuda.mem_get_info()[1] // 2 if self._device == "cuda" else _CPU_BYTES
        size = min(max(memory // self._user_bytes, 1), self._max_users)
        waiting = [jobs[first : first + size] for first in range(0, len(jobs), size)]
        while waiting:
            chunk = waiting.pop()
            try:
                updates = self._train(start, copy.deepcopy(chunk), recipe)
            except Exception as error:
                self._check_device()
                if isinstance(error, torch.OutOfMemoryError):
                    self._max_users = max(len(chunk) // 2, 1)
            else:
                yield from zip((user for user, _ in chunk), updates, strict=True)
                continue
            if half := len(chunk) // 2:
                waiting += [chunk[:half], chunk[half:]]
            else:  # without vmap, as in the trial; this also tells whose failure it is
                yield from super().updates(start, chunk, recipe)

    def _train(self, start: NDArray[np.float32], jobs: list[Job], recipe: Recipe) -> NDArray[Any]:
        """Return the updates [users, parameters]."""
        template = _Objective(*self._clone())
        shared = [(tensor, tensor) for tensor in (*template.parameters(), *template.buffers())]
        clone = Cloner(template)
        dtypes = {f"model.{name}": p.dtype for name, p in trainable(template.model).items()}
        origins = dict(zip(dtypes, self._split_start(start), strict=True))
        stacks = [
            _stack(tensors, len(jobs)) for tensors in (origins, dict(template.named_buffers()))
        ]

        def loss(weights: Stacks, buffers: Stacks, batch: Any) -> Any:
            weights = {name: w.to(dtypes[name]) for name, w in weights.items()}
            # A new copy every time, so that no attribute carries one user's data to another.
            return functional_call(clone(shared), (weights, buffers), (batch,))

        with preserved_generators(), torch.no_grad():
            plans = [self._batches(job, recipe) for job in jobs]
            for step in range(max(map(len, plans))):
                batches = {row: plan[step] for row, plan in enumerate(plans) if step < len(plan)}
                for rows, batch in _group_by_shape(batches, self._device):
                    everyone = len(rows) == len(jobs)
                    weights, buffers = (
                        stacks if everyone else (_select_rows(s, rows) for s in stacks)
                    )
                    seed_generators(np.random.default_rng(step))  # not the last user's stream
                    for name, gradient in vmap(grad(loss))(weights, buffers, batch).items():
                        weights[name].add_(gradient, alpha=-recipe.client_lr)
                        if recipe.l2_penalty:
                            weights[name].lerp_(origins[name], 1 - recipe.shrinkage)
                    has_more_steps = [step + 1 < len(plans[row]) for row in rows]
                    if recipe.clip_every_batch and any(has_more_steps):
                        _clip(weights, origins, recipe.clipping, has_more_steps)
                    if not everyone:
                        for name, part in (weights | buffers).items():
                            (stacks[0] | stacks[1])[name][rows] = part
        changes = [(stacks[0][n] - origin).reshape(len(jobs), -1) for n, origin in origins.items()]
        return torch.cat(changes, dim=1).to("cpu", torch.float32).numpy()

    def _batches(self, job: Job, recipe: Recipe) -> list[Any]:
        user, rng = job
        batches = self._task.user_batches(user, recipe, rng)
        seed_generators(rng)  # for a Dataset's own augmentation
        return list(batches)


def _stack(tensors: Stacks, users: int) -> Stacks:
    return {name: tensor.expand(users, *tensor.shape).clone() for name, tensor in tensors.items()}


def _select_rows(stacks: Stacks, rows: list[int]) -> Stacks:
    return {name: stack[rows] for name, stack in stacks.items()}


def _group_by_shape(batches: dict[int, Any], device: str) -> Iterator[tuple[list[int], Any]]:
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
