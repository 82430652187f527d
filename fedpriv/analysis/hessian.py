"""The terms of a round's second-order model (Bu et al. 2024), from Hessian-vector products.

G and Σ are the mean and the covariance of the users' gradients, and H is their mean Hessian. The
users are split into blocks. Every product takes its factors from different users, since a user's
own gradient and Hessian are correlated; leaving out one block at a time gives standard errors.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedpriv.errors import InputError
from fedpriv.training.parameters import trainable
from fedpriv.training.recipe import Recipe
from fedpriv.training.task import Task
from fedpriv.training.user_data import count_examples, take_batch

BLOCKS, LEAST_USERS = 10, 8
_PARTNERS = 3  # how many other users' gradients each user's Hessian is multiplied with
_MIN_PROBES = 200  # random vectors for Hutchinson's trace estimate, over all users


@dataclass(frozen=True, kw_only=True)
class Terms:
    """One estimate of each term of the second-order model."""

    gradient_square: float  # ‖G‖²
    gradient_curvature: float  # GᵀHG
    hessian_trace: float  # tr(H)
    variance_curvature: float  # tr(HΣ)
    clipping_factor: float  # c, the mean factor by which clipping shrinks a gradient
    clipped_share: float
    clipping_cosine: float  # between G and the mean clipped gradient


@dataclass(frozen=True, kw_only=True)
class Curvature:
    """The estimates from all users, and jackknife replicates that each leave out one block."""

    terms: Terms
    replicates: list[Terms]
    users: int
    update_scale: float  # an update is about minus this times the gradient

    def error(self, quantity: Callable[[Terms], float]) -> float:
        """Return the jackknife's standard error of a function of the terms."""
        values = np.array([quantity(terms) for terms in self.replicates])
        return math.sqrt((len(values) - 1) * values.var())


def measure(
    task: Task,
    model: nn.Module,
    recipe: Recipe,
    most_users: int,
    rng: np.random.Generator,
    on_user: Callable[[int, int], None] = lambda done, total: None,
) -> Curvature:
    """Estimate the terms on a sample of the task's users, with dropout off."""
    batches, steps = _sample(task, recipe, most_users, rng)
    count = min(BLOCKS, len(batches) // 2)
    blocks = [batches[first::count] for first in range(count)]
    scale = recipe.client_lr * steps
    bound = math.inf if recipe.clipping.mode == "none" else recipe.clipping.clip_norm / scale
    sums, done = _Sums(task, model.eval(), blocks, bound), 0
    probes = math.ceil(_MIN_PROBES / len(batches))
    with _twice_differentiable():
        sums.add_gradients()
        for index in range(count):
            for _ in sums.add_hessians(index, probes, rng):
                done += 1
                on_user(done, len(batches))
    everyone = np.arange(count)
    return Curvature(
        terms=sums.terms(everyone),
        replicates=[sums.terms(np.delete(everyone, index)) for index in everyone],
        users=len(batches),
        update_scale=scale,
    )


def _sample(
    task: Task, recipe: Recipe, most: int, rng: np.random.Generator
) -> tuple[list[Any], float]:
    """Return the data of each sampled user's gradient, and their mean number of local steps."""
    batches, steps = [], []
    for user in rng.permutation(len(task.data)):
        data = task.user_data(int(user))
        if examples := count_examples(data):
            plan = recipe.batches(examples, rng)
            batches.append(take_batch(data, plan[0] if recipe.single_step else np.arange(examples)))
            steps.append(len(plan))
        if len(batches) == most:
            break
    if len(batches) < LEAST_USERS:
        raise InputError(
            f"Standard errors need {LEAST_USERS} users or passages, and there are {len(batches)}; "
            "give more public data."
        )
    return batches, float(np.mean(steps))


class _Sums:
    """Accumulates each block's mean gradient, and its products with gradients and Hessians."""

    def __init__(
        self, task: Task, model: nn.Module, blocks: Sequence[Sequence[Any]], bound: float
    ) -> None:
        self._task, self._model, self._blocks, self._bound = task, model, blocks, bound
        self._parameters, count = list(trainable(model).values()), len(blocks)
        self._means = torch.zeros(count, sum(p.numel() for p in self._parameters))
        self._triples = np.zeros((count, count, count))  # [c, b, a]: G_a · H_c G_b
        self._traces, self._squares = np.zeros(count), np.zeros(count)
        self._factors, self._shares = np.zeros(count), np.zeros(count)

    def add_gradients(self) -> None:
        clipped = torch.zeros_like(self._means)
        for index, block in enumerate(self._blocks):
            for batch in block:
                gradient = self._gradient(batch, graph=False)
                if not math.isfinite(norm := float(gradient.norm())):
                    raise InputError("A user's gradient is not finite; check the run and the data.")
                factor = self._bound / norm if norm > self._bound else 1.0
                self._means[index] += gradient / len(block)
                clipped[index] += factor * gradient / len(block)
                self._factors[index] += factor / len(block)
                if factor < 1:
                    self._shares[index] += 1 / len(block)
        pairs = ((self._means, self._means), (self._means, clipped), (clipped, clipped))
        self._dots = [(left @ right.T).double().numpy() for left, right in pairs]

    def add_hessians(self, index: int, probes: int, rng: np.random.Generator) -> Iterator[None]:
        """Apply the Hessian of each user in a block, yielding after each."""
        block, squares = self._blocks[index], []
        earlier: deque[torch.Tensor] = deque(maxlen=_PARTNERS)
        for batch in block:
            gradient = self._gradient(batch, graph=True)
            for other in np.delete(np.arange(len(self._blocks)), index):
                products = self._means @ self._hvp(gradient, self._means[other])
                self._triples[index, other] += products.numpy() / len(block)
            squares += [float(other @ self._hvp(gradient, other)) for other in earlier]
            for _ in range(probes):
                signs = torch.from_numpy(rng.integers(2, size=len(gradient)) * 2 - 1).float()
                trace = float(signs @ self._hvp(gradient, signs))
                self._traces[index] += trace / probes / len(block)
            earlier.append(gradient.detach())
            yield
        self._squares[index] = np.mean(squares)

    def terms(self, kept: NDArray[np.intp]) -> Terms:
        """Return the estimates from these blocks."""
        differ = ~np.eye(len(kept), dtype=bool)
        plain, mixed, clipped = (dots[np.ix_(kept, kept)][differ].mean() for dots in self._dots)
        all_differ = differ[:, :, None] & differ[:, None, :] & differ[None, :, :]
        curvature = float(self._triples[np.ix_(kept, kept, kept)][all_differ].mean())
        cosine = math.nan
        if plain > 0 and clipped > 0:
            cosine = float(mixed / math.sqrt(plain * clipped))
        return Terms(
            gradient_square=float(plain),
            gradient_curvature=curvature,
            hessian_trace=float(self._traces[kept].mean()),
            variance_curvature=float(self._squares[kept].mean()) - curvature,
            clipping_factor=float(self._factors[kept].mean()),
            clipped_share=float(self._shares[kept].mean()),
            clipping_cosine=cosine,
        )

    def _gradient(self, batch: Any, *, graph: bool) -> torch.Tensor:
        loss = self._task.loss(self._model, batch).sum()
        return self._derivative(loss, create_graph=graph)

    def _hvp(self, gradient: torch.Tensor, vector: torch.Tensor) -> torch.Tensor:
        """Return the Hessian-vector product, by differentiating the gradient again."""
        if not gradient.requires_grad:  # the loss is linear
            return torch.zeros_like(vector)
        try:
            return self._derivative(gradient @ vector, retain_graph=True)
        except RuntimeError as error:
            raise InputError(
                f"The task's loss cannot be differentiated twice ({error}). Replace that operation."
            ) from error

    def _derivative(self, value: torch.Tensor, **options: Any) -> torch.Tensor:
        parts = torch.autograd.grad(value, self._parameters, materialize_grads=True, **options)
        return torch.cat([part.reshape(-1).float() for part in parts])


@contextmanager
def _twice_differentiable() -> Iterator[None]:
    """Turn off the fused LSTM and attention, which have no second derivative."""
    before, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False  # type: ignore[assignment]
    try:
        with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mkldnn.enabled = before
