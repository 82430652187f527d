"""Training any model with 2-D convolutions, with a few of torch's functions replaced.

A convolution returns its result in the channels-last layout, in which pooling and normalising are
several times faster on a CPU. The other replacements hide that layout where it would show.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedpriv.training.cloning import copy_model
from fedpriv.training.local import LocalCopy, LocalTask, run_sgd
from fedpriv.training.recipe import Recipe
from fedpriv.training.shortcuts import normalization, winograd
from fedpriv.training.shortcuts.channels_last import (
    RESHAPES,
    ReshapedTensors,
    in_usual_layout,
    is_channels_last,
)
from fedpriv.training.shortcuts.fused_steps import FusedSteps
from fedpriv.training.shortcuts.trainer import ShortcutTrainer


def _convolve(function: Any, images: Tensor, filters: Tensor, *args: Any, **kwargs: Any) -> Any:
    if images.ndim != 4:
        return function(images, filters, *args, **kwargs)
    match args:  # as nn.Conv2d passes them: bias, stride, padding, dilation and groups
        case (bias, (1, 1), (int(), int()) as padding, (1, 1), 1) if (
            filters.shape[1:] == (images.shape[1], 3, 3)
            # A fixed filter may count a mask's pixels, and Winograd's zeros are not exact.
            and filters.requires_grad
            and not torch.is_autocast_enabled("cpu")
            and winograd.pays(images, filters, padding)
        ):
            return winograd.convolve(images, filters, bias, padding)
    return function(images.to(memory_format=torch.channels_last), filters, *args, **kwargs)


def _pool(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Pool, and see that the gradient comes back in the same layout, or it is six times slower."""
    pooled = function(*args, **kwargs)
    if pooled.requires_grad and is_channels_last(pooled):
        pooled.register_hook(_to_channels_last)
    return pooled


def _to_channels_last(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.contiguous(memory_format=torch.channels_last)


def _average(function: Any, maps: Tensor, size: Any) -> Any:
    """Average over whole maps with the channels last, so that the gradient has that layout too."""
    if size not in (1, (1, 1), [1, 1]) or not is_channels_last(maps):
        return function(maps, size)
    return maps.permute(0, 2, 3, 1).mean((1, 2))[:, :, None, None]


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    functional.conv2d: _convolve,
    functional.max_pool2d: _pool,
    functional.adaptive_avg_pool2d: _average,
    functional.dropout: in_usual_layout,  # which draws its mask in the order of memory
    functional.group_norm: normalization.group_norm,
    functional.batch_norm: normalization.batch_norm,
    torch.group_norm: normalization.with_usual_kernel,
    torch.batch_norm: normalization.with_usual_kernel,
}


class _Replacing(TorchFunctionMode):
    def __init__(self, replacements: dict[Any, Callable[..., Any]]) -> None:
        super().__init__()
        self._replacements = replacements

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in self._replacements:
            return self._replacements[function](function, *args, **(kwargs or {}))
        return function(*args, **(kwargs or {}))


class _QuickCopy(LocalCopy):
    """A user's copy whose loss runs with the replacements."""

    def __init__(self, own: LocalCopy) -> None:
        self._fused = FusedSteps(own.parameters)
        loss = partial(_loss_with_replacements, own.loss, self._fused)
        super().__init__(own.model, loss, own.parameters, own.origins)

    def descend(self, batch: Any, learning_rate: float) -> list[Tensor]:
        weights = super().descend(batch, learning_rate)
        self._fused.take(learning_rate)
        return weights


def _loss_with_replacements(loss: Any, fused: FusedSteps, model: nn.Module, batch: Any) -> Any:
    reshaped = ReshapedTensors()
    for_this_step = dict.fromkeys(RESHAPES, reshaped.reshape)
    for_this_step |= {Tensor.view: reshaped.view, functional.linear: fused.linear}
    with _Replacing(_REPLACEMENTS | for_this_step):
        value = loss(model, batch)
    reshaped.require_unwritten()
    fused.is_collecting = True
    return value


def _run_quickly(own: LocalCopy, batches: Sequence[Any], recipe: Recipe) -> list[Tensor]:
    # Checkpointing repeats a forward pass without the replacements, which saves other tensors.
    with torch.autograd.graph.disable_saved_tensors_hooks("the model uses checkpointing"):
        return run_sgd(_QuickCopy(own), batches, recipe)


def _quick_dropout(layer: nn.Dropout, input: Tensor) -> Tensor:
    """Draw the mask from uniform numbers, which is three times as fast on AMD's processors."""
    if not (layer.training and 0 < layer.p < 1) or layer.inplace or input.is_nested:
        return nn.Dropout.forward(layer, input)
    kept = torch.rand(input.shape, dtype=torch.float32).ge_(layer.p)
    return input * kept.div_(1 - layer.p).to(input.dtype)


class ConvolutionTrainer(ShortcutTrainer):
    """Trains a new copy of a convolutional network for every user, in the channels-last layout."""

    def __init__(self, task: LocalTask, model: nn.Module) -> None:
        # With the shortcut or without, so that a user's masks do not depend on the trial.
        model = copy_model(model)
        for layer in model.modules():
            if type(layer) is nn.Dropout:  # it keeps its class, by which a loss may look for it
                vars(layer).setdefault("forward", partial(_quick_dropout, layer))
        super().__init__(task, model)

    @staticmethod
    def suits(model: nn.Module) -> bool:
        """Say whether it has a 2-D convolution, no InstanceNorm, and only 32-bit weights."""
        layers = list(model.modules())
        return (
            any(isinstance(layer, nn.Conv2d) for layer in layers)
            # It changes the layout back, and the copies cost more than the rest saves.
            and not any(isinstance(layer, nn.InstanceNorm2d) for layer in layers)
            and all(weight.dtype == torch.float32 for weight in model.parameters())
        )

    def _shortcut(
        self, start: NDArray[np.float32], batches: Sequence[Any], recipe: Recipe
    ) -> Tensor:
        return self._train_copy(start, batches, recipe, _run_quickly)
