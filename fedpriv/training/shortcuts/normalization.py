"""GroupNorm and BatchNorm in the channels-last layout, where torch's kernels for it are sound.

Those kernels lose the variance of values whose mean is far from zero, such as temperatures in
kelvin. Each batch's own statistics therefore decide whether it is normalised again.
"""

from typing import Any

import torch
from torch import Tensor

from fedpriv.training.shortcuts.channels_last import is_channels_last

_LARGEST_MEAN = 8.0  # in standard deviations


def group_norm(
    function: Any,
    maps: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    """Do what `function` does, which is torch's `group_norm`."""
    if _suits_kernel(maps):
        count, channels, height, width = maps.shape
        is_affine = weight is not None or bias is not None
        kernel: Any = _AffineGroupNorm.apply if is_affine else torch.native_group_norm
        sizes = count, channels, height * width, num_groups
        result, mean, inverse_std = kernel(maps, weight, bias, *sizes, eps)
        if _is_near_zero(mean, inverse_std):
            return result
    return with_usual_kernel(function, maps, num_groups, weight, bias, eps)


class _AffineGroupNorm(torch.autograd.Function):
    """Always asks the kernel for the maps' gradient, since it crashes the process otherwise."""

    @staticmethod
    def forward(
        context: Any, maps: Tensor, weight: Tensor | None, bias: Tensor | None, *numbers: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        context.sizes = numbers[:-1]  # the last is eps
        result, mean, inverse_std = torch.native_group_norm(maps, weight, bias, *numbers)
        context.mark_non_differentiable(mean, inverse_std)
        context.save_for_backward(maps, mean, inverse_std, weight)
        return result, mean, inverse_std

    @staticmethod
    def backward(context: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("the loss needs GroupNorm's second derivative")
        gradients = torch.ops.aten.native_group_norm_backward.default(
            gradient.contiguous(memory_format=torch.channels_last),
            *context.saved_tensors,
            *context.sizes,
            [True, *context.needs_input_grad[1:3]],
        )
        return *gradients, *[None] * 5  # for the four sizes and eps


def batch_norm(function: Any, maps: Tensor, *running: Tensor | None, **options: Any) -> Any:
    """Do what `function` does, which is torch's `batch_norm`."""
    if not options["training"]:
        return function(maps, *running, **options)
    if _suits_kernel(maps) and all(statistic is None for statistic in running):
        result, mean, inverse_std = torch.native_batch_norm(
            maps, options["weight"], options["bias"], None, None, True, 0.0, options["eps"]
        )
        if _is_near_zero(mean, inverse_std):
            return result
    return with_usual_kernel(function, maps, *running, **options)


def with_usual_kernel(function: Any, maps: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Call the function with the usual strides, which `contiguous` does not give to 1 × 1 maps."""
    return function(maps.to(memory_format=torch.contiguous_format), *args, **kwargs)


def _suits_kernel(maps: Tensor) -> bool:
    return maps.dtype == torch.float32 and is_channels_last(maps)


def _is_near_zero(mean: Tensor, inverse_std: Tensor) -> bool:
    return float((mean.detach() * inverse_std.detach()).abs_().max()) < _LARGEST_MEAN
