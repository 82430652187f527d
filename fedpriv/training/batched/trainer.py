"""Local SGD for a chunk of users at once, under `vmap`, which keeps their computations apart."""

import math
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedpriv.privacy.clipping import Clipping
from fedpriv.training.batched.gradients import UserGradients
from fedpriv.training.batched.schedule import Plan, shared_steps
from fedpriv.training.batched.seeded_task import SeededTask
from fedpriv.training.local import LocalTask, TorchTrainer, preserved_generators
from fedpriv.training.parameters import trainable
from fedpriv.training.recipe import Job, Recipe
from fedpriv.training.user_data import count_examples

_MAX_USERS = 1024  # in a chunk
_CPU_BYTES = 1 << 27  # memory for a chunk; more would only overflow the caches
_COPIES = 8  # a user's memory in copies of the weights: gradients, temporaries and activations
_TRIAL_USERS = 8
# At any one of them, rounding may flip a ReLU or swallow the steps, and so fake a difference.
_TRIAL_RATES = (0.01, 0.1, 0.003)

_Chunk = list[tuple[Job, Plan]]


class BatchedTrainer(TorchTrainer):
    """Trains users in chunks. `update` trains one alone, with the same masks for dropout."""

    def __init__(self, task: LocalTask, model: nn.Module, device: str = "cpu") -> None:
        self._seeded = SeededTask(task)
        super().__init__(self._seeded, model, device)
        self.backend = f"batched-{device}"
        tensors = trainable(model).values()
        self._user_bytes = _COPIES * sum(t.numel() * max(t.itemsize, 4) for t in tensors)
        self._max_users = _MAX_USERS
        self.users_trained_alone = 0  # exact, and so for checks on generated data only

    def suits_model(self) -> bool:
        """Say whether a trial user gets the same update beside a neighbour as when trained alone.

        They do not if the model draws random numbers other than dropout's, keeps state in
        attributes or buffers, or uses an operation that `vmap` lacks. Their update could then
        depend on who shares their chunk.
        """
        for user in range(min(len(self._task.data), _TRIAL_USERS)):
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                if self.examples(user) > 0:
                    return any(self._agrees(user, rate) for rate in _TRIAL_RATES)
        return False

    def _agrees(self, user: int, client_lr: float) -> bool:
        start = torch.cat([p.detach().reshape(-1) for p in self._trainable]).float().cpu().numpy()
        recipe = Recipe(
            client_lr=client_lr,
            batch_size=math.ceil(count_examples(self._task.user_data(user)) / 2),
            local_epochs=2,
            single_step=False,
            clipping=Clipping(1.0),
            clip_every_batch=True,
        )
        with preserved_generators():  # their neighbour has the same data in another order
            plans = [self._seeded.plan(user, recipe, np.random.default_rng(s)) for s in (1, 0)]
            together = self._train(start, plans, recipe)[1].cpu().numpy()
        alone = self.update(start, user, recipe, np.random.default_rng(0))
        if not 0 < np.linalg.norm(alone) < math.inf:
            raise ValueError("this user's update can show no difference")
        return bool(np.linalg.norm(together - alone) <= 1e-3 * np.linalg.norm(alone))

    def stacked_updates(
        self, start: NDArray[np.float32], jobs: list[Job], recipe: Recipe
    ) -> Iterator[tuple[list[int], Tensor]]:
        """Yield each chunk's users and updates. Nothing of a chunk that fails is yielded."""
        on_device: Any = torch.as_tensor(start, device=self._device)
        waiting, alone = deque(jobs), list[Job]()
        # Slowly up again, since a single large user may have brought it down.
        self._max_users = min(self._max_users + self._max_users // 8 + 1, _MAX_USERS)
        with preserved_generators():
            while waiting:
                chunk = self._load_chunk(waiting, alone, recipe)
                yield from self._train_or_halve(on_device, chunk, alone, recipe)
        self.users_trained_alone += len(alone)
        # Without vmap, as in the trial. This also tells a user's failure from the worker's.
        yield from super().stacked_updates(on_device, alone, recipe)

    @cached_property
    def _memory(self) -> int:
        """The bytes that a chunk may take. Other workers and the evaluation may share the GPU."""
        return torch.cuda.mem_get_info()[0] // 2 if self._device == "cuda" else _CPU_BYTES

    def _load_chunk(self, waiting: deque[Job], alone: list[Job], recipe: Recipe) -> _Chunk:
        """Take as many users as fit. Those whose batches cannot be stacked go to `alone`."""
        chunk: _Chunk = []
        room = self._memory
        while waiting and len(chunk) < self._max_users and (room > self._user_bytes or not chunk):
            user, rng = job = waiting.popleft()
            unused = rng.bit_generator.state
            try:
                plan = self._seeded.plan(user, recipe, rng)
                room -= self._user_bytes + plan.nbytes
            except Exception:
                alone.append(job)
            else:
                chunk.append((job, plan))
            rng.bit_generator.state = unused  # in case the user is trained alone after all
        return chunk

    def _train_or_halve(
        self, start: NDArray[np.float32], chunk: _Chunk, alone: list[Job], recipe: Recipe
    ) -> Iterator[tuple[list[int], Tensor]]:
        """Retry a failed chunk in halves, until the user who causes the failure is isolated."""
        parts = [chunk] if chunk else []
        while parts:
            part = parts.pop()
            try:
                updates = self._train(start, [plan for _, plan in part], recipe)
                is_finite, updates = _finite_rows(updates)
            except Exception as error:
                self._check_device()
                if half := len(part) // 2:
                    parts += [part[:half], part[half:]]
                    if isinstance(error, torch.OutOfMemoryError):
                        self._max_users = min(self._max_users, half)
                else:
                    alone.append(part[0][0])
            else:
                # A kernel may add zero times a neighbour's value, and so spread one user's NaN.
                jobs = [job for job, _ in part]
                alone += compress(jobs, ~is_finite)
                if is_finite.any():
                    yield [user for user, _ in compress(jobs, is_finite)], updates
                del updates

    @torch.no_grad()
    def _train(self, start: NDArray[np.float32], plans: list[Plan], recipe: Recipe) -> Tensor:
        """Return the updates [users, parameters], without ever waiting for the device."""
        origins = self._split_start(start)
        sizes = [origin.numel() for origin in origins]
        gradients = UserGradients(*self._clone())
        dtype = torch.float64 if any(o.dtype == torch.float64 for o in origins) else torch.float32
        updates = torch.zeros(len(plans), sum(sizes), dtype=dtype, device=self._device)
        for step in shared_steps(plans, self._device):
            rows = updates[step.users]
            parts = zip(rows.split(sizes, dim=1), origins, strict=True)
            changes = [part.view(len(rows), *origin.shape) for part, origin in parts]
            if step.is_first:  # everyone has the same weights, so they need no copy each
                found = gradients(step, [origin.clone() for origin in origins])
            else:
                # That is after the step before. The clip after the last step is the sum's.
                if recipe.clip_every_batch:
                    _clip(rows, sizes, recipe.clipping)
                found = gradients(step, [c + o for c, o in zip(changes, origins, strict=True)])
            for change in changes:
                change.add_(found.pop(0), alpha=-recipe.client_lr)
            if recipe.l2_penalty:
                rows *= recipe.shrinkage
            if not isinstance(step.users, slice):  # then `rows` is a copy
                updates.index_copy_(0, step.users, rows)
        return updates.float()


def _finite_rows(updates: Tensor) -> tuple[NDArray[np.bool_], Tensor]:
    """Return which rows are finite, and those rows."""
    on_device = updates.sum(dim=1).isfinite()
    is_finite = on_device.cpu().numpy()
    return is_finite, updates if is_finite.all() else updates[on_device]


def _clip(updates: Tensor, sizes: list[int], clipping: Clipping) -> None:
    """Clip each row in place."""
    for part, bound in clipping.bounds(sizes):
        if math.isfinite(bound):
            block = updates[:, part]
            block *= (bound / block.norm(dim=1, keepdim=True)).clamp_(max=1)
