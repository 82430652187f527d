"""Adding a large linear layer's gradient to its weights by the very product that computes it.

The gradient itself, which is as large as the weights, is then neither written nor read.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_LARGE = 1 << 19  # weights; with fewer, a backward pass in Python costs what it saves


class FusedSteps:
    """Keeps the two factors of such gradients, in the place of autograd, until the step."""

    def __init__(self, parameters: list[torch.nn.Parameter]) -> None:
        self._large = {id(weight) for weight in parameters if weight.numel() >= _LARGE}
        self.factors: list[tuple[Tensor, Tensor, Tensor]] = []  # weight, output gradient, inputs
        # A loss may differentiate the model for itself, and must then get real gradients.
        self.is_collecting = False

    def linear(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Do what `function` does, which is torch's `linear`."""
        apply: Any = _Linear.apply
        match args:  # as nn.Linear passes them
            case (inputs, weight, bias) if (
                id(weight) in self._large
                and inputs.ndim == weight.ndim == 2
                and not torch.is_autocast_enabled("cpu")
            ):
                return apply(inputs, weight, bias, self)
        return function(*args, **kwargs)

    def take(self, learning_rate: float) -> None:
        """Take the steps that the last backward pass has left."""
        for weight, gradient, inputs in self.factors:
            weight.data.addmm_(gradient.t(), inputs, alpha=-learning_rate)
        self.factors, self.is_collecting = [], False


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, steps: FusedSteps
    ) -> Tensor:
        context.save_for_backward(inputs, weight)
        context.steps = steps
        return functional.linear(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        for_inputs, for_weight, for_bias, _ = context.needs_input_grad
        if for_weight and context.steps.is_collecting and not weight._backward_hooks:
            # A copy, since the inputs may be weights that take their step first.
            context.steps.factors.append((weight, gradient, inputs.detach().clone()))
            for_weight = False
        return (
            gradient @ weight if for_inputs else None,
            gradient.t() @ inputs if for_weight else None,
            gradient.sum(0) if for_bias else None,
            None,
        )
