"""The sampled softmax in PyTorch."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.func import functional_call
from torch.nn import functional

from fedpriv.data.vocabulary import PADDING
from fedpriv.nextword.model import WordLSTM, next_word_loss
from fedpriv.nextword.sampled_softmax import SampledBatch, TouchedRows
from fedpriv.nextword.shape import ModelShape
from fedpriv.privacy.updates import SparseUpdate
from fedpriv.training.local import clip_in_place
from fedpriv.training.recipe import Recipe


def sampled_loss(model: WordLSTM, batch: tuple[Tensor, ...]) -> Tensor:
    """Return the loss on a `SampledBatch` of tensors. A plain pair gets the full softmax."""
    inputs, targets, *sample = batch
    if not sample:
        return next_word_loss(model, (inputs, targets))
    words, offsets = sample
    rows = functional.embedding(words, model.embedding)
    return _loss_on_rows(model, {"embedding": rows}, inputs, targets, offsets)


def padded_tensors(batch: SampledBatch, ranges: int, device: str) -> tuple[Tensor, ...]:
    """Return a batch whose shapes do not depend on its words, so that users can be stacked."""
    # Each input is a special token or the target before it, except a sequence's first.
    most = ranges + batch.targets.size + len(batch.inputs)
    missing = (0, max(most - len(batch.words), 0))
    words = np.pad(batch.words, missing, constant_values=PADDING)
    offsets = np.pad(batch.offsets, missing, constant_values=-np.inf)
    arrays = (batch.inputs, batch.targets, words, offsets)
    return tuple(torch.from_numpy(array).to(device) for array in arrays)


class TorchSparseSgd:
    """Takes the steps of a `SampledTrainer` by autograd, on a CPU."""

    backend = "pytorch"

    def __init__(self, shape: ModelShape) -> None:
        with torch.device("meta"):  # every step brings its own weights
            self._model = WordLSTM(shape)

    def train_sampled(
        self, start: NDArray[np.float32], batches: list[SampledBatch], recipe: Recipe
    ) -> SparseUpdate:
        """Take a step on each batch, and return the weights minus `start`."""
        touched, shape = TouchedRows.of(batches), self._model.shape
        arrays = shape.layout.split(start)
        arrays["embedding"] = arrays["embedding"][touched.rows]
        origins = [torch.from_numpy(array) for array in arrays.values()]
        weights = {name: origin.clone() for name, origin in zip(arrays, origins, strict=True)}
        tensors = list(weights.values())
        positions = torch.from_numpy(touched.positions).split([len(b.words) for b in batches])
        for step, (batch, rows) in enumerate(zip(batches, positions, strict=True), start=1):
            self._step(weights, batch, rows, recipe.client_lr)
            if recipe.l2_penalty:
                torch._foreach_lerp_(tensors, origins, 1 - recipe.shrinkage)
            if recipe.clip_every_batch and step < len(batches):
                clip_in_place(tensors, origins, recipe.clipping)
        torch._foreach_sub_(tensors, origins)
        return SparseUpdate(
            table_shape=(shape.vocabulary, shape.embedding),
            rows=touched.rows,
            values=torch.cat([change.reshape(-1) for change in tensors]).numpy(),
        )

    @torch.enable_grad()
    def _step(
        self, weights: Mapping[str, Tensor], batch: SampledBatch, rows: Tensor, client_lr: float
    ) -> None:
        """Step the weights in place; `rows` are where the batch's words are in their embedding."""
        table, *others = weights.values()
        used = [tensor.detach().requires_grad_() for tensor in (table[rows], *others)]
        inputs, targets, _, offsets = map(torch.from_numpy, batch)
        loss = _loss_on_rows(
            self._model, dict(zip(weights, used, strict=True)), inputs, targets, offsets
        )
        of_rows, *of_others = torch.autograd.grad(loss, used)
        table.index_add_(0, rows.long(), of_rows, alpha=-client_lr)
        torch._foreach_add_(others, of_others, alpha=-client_lr)


def _loss_on_rows(
    model: WordLSTM, weights: dict[str, Tensor], inputs: Tensor, targets: Tensor, offsets: Tensor
) -> Tensor:
    """Return the cross-entropy of the model with these weights, whose embedding is a sample."""
    logits = functional_call(model, weights, (inputs,)).flatten(0, 1) + offsets
    return functional.cross_entropy(logits, targets.long().flatten(), ignore_index=PADDING)
