"""Training an `nn.Sequential` of linear layers and activations with an explicit backward pass.

In such a model, modules and autograd cost more than the arithmetic. Here autograd sees only the
loss, no model is copied, and each weight's gradient is added to it by the product that computes it.
"""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from fedpriv.training.cloning import Cloner
from fedpriv.training.local import LocalTask, finish_step, gradients_of
from fedpriv.training.recipe import Recipe
from fedpriv.training.shortcuts.trainer import ShortcutTrainer

_aten = torch.ops.aten
Backward = Callable[[Tensor], Tensor]  # from the gradient of a layer's output to its input's


def _relu(layer: nn.ReLU, inputs: Tensor) -> tuple[Tensor, Backward]:
    return inputs.relu(), lambda gradient: _aten.threshold_backward.default(gradient, inputs, 0)


def _tanh(layer: nn.Tanh, inputs: Tensor) -> tuple[Tensor, Backward]:
    outputs = inputs.tanh()
    return outputs, lambda gradient: _aten.tanh_backward.default(gradient, outputs)


def _sigmoid(layer: nn.Sigmoid, inputs: Tensor) -> tuple[Tensor, Backward]:
    outputs = inputs.sigmoid()
    return outputs, lambda gradient: _aten.sigmoid_backward.default(gradient, outputs)


def _gelu(layer: nn.GELU, inputs: Tensor) -> tuple[Tensor, Backward]:
    def backward(gradient: Tensor) -> Any:
        return _aten.gelu_backward.default(gradient, inputs, approximate=layer.approximate)

    return layer.forward(inputs), backward


def _dropout(layer: nn.Dropout, inputs: Tensor) -> tuple[Tensor, Backward]:
    mask = layer.forward(torch.ones_like(inputs))
    return inputs * mask, mask.mul


def _flatten(layer: nn.Flatten, inputs: Tensor) -> tuple[Tensor, Backward]:
    return layer.forward(inputs), lambda gradient: gradient.reshape_as(inputs)


# Each layer without weights, as a function that returns its output and its backward pass.
_PASSES: dict[type, Callable[[Any, Tensor], tuple[Tensor, Backward]]] = {
    nn.ReLU: _relu,
    nn.Tanh: _tanh,
    nn.Sigmoid: _sigmoid,
    nn.GELU: _gelu,
    nn.Dropout: _dropout,
    nn.Flatten: _flatten,
}


class _Linear(NamedTuple):
    """One user's weights for a linear layer."""

    weight: Tensor
    bias: Tensor | None


class _Network:
    """One user's perceptron, which remembers its forward passes until the next step."""

    def __init__(self, layers: list[nn.Module], weights: list[Tensor]) -> None:
        unplaced = iter(weights)
        self._layers = [
            _Linear(next(unplaced), None if layer.bias is None else next(unplaced))
            if isinstance(layer, nn.Linear)
            else layer
            for layer in layers
        ]
        self._first = [type(layer) for layer in layers].index(nn.Linear)
        self._outputs: list[Tensor] = []
        self._tapes: list[list[Any]] = []  # for each layer, its inputs if linear, or its Backward
        self.was_misused = False

    def refuse(self) -> Exception:
        """Return an error for the loss, and remember it in case the loss catches it."""
        self.was_misused = True
        return NotImplementedError("the loss needs the model itself")

    def forward(self, values: Tensor) -> Tensor:
        """Return the output as a leaf of autograd's graph."""
        if type(values) is not Tensor or values.requires_grad or torch.is_autocast_enabled("cpu"):
            raise self.refuse()
        tape: list[Any] = []
        for layer in self._layers:
            if type(layer) is _Linear:
                tape.append(values)
                values = functional.linear(values, *layer)
            else:
                values, backward = _PASSES[type(layer)](layer, values)
                tape.append(backward)
        if not torch.is_grad_enabled():
            return values
        self._outputs.append(values.detach().requires_grad_())
        self._tapes.append(tape)
        return self._outputs[-1]

    def step(self, loss: Tensor, learning_rate: float) -> None:
        """Take a step of SGD on a loss that was computed from the outputs since the last step."""
        gradients = gradients_of(loss, self._outputs)
        # The loss may have called the model twice, so no weight moves until all are done.
        factors = [
            factor
            for tape, gradient in zip(self._tapes, gradients, strict=True)
            if gradient is not None
            for factor in self._backward(tape, gradient)
        ]
        if self.was_misused or not factors:
            raise self.refuse()
        # Small operations go together, since each large product empties the caches.
        rows = [
            (layer, _as_rows(inputs), _as_rows(gradient)) for layer, inputs, gradient in factors
        ]
        for (_, bias), _, gradient in rows:
            if bias is not None:
                bias.add_(gradient.sum(0), alpha=-learning_rate)
        for (weight, _), inputs, gradient in rows:
            weight.addmm_(gradient.t(), inputs, alpha=-learning_rate)
        self._outputs, self._tapes = [], []

    def _backward(self, tape: list[Any], gradient: Tensor) -> list[tuple[_Linear, Tensor, Tensor]]:
        """Return each linear layer with its inputs and the gradient of its outputs."""
        factors = []
        for position in reversed(range(self._first, len(tape))):
            layer = self._layers[position]
            if type(layer) is not _Linear:
                gradient = tape[position](gradient)
                continue
            factors.append((layer, tape[position], gradient))
            if position > self._first:
                gradient = gradient @ layer.weight
        return factors


class _StandIn:
    """What the loss gets for the model. It can only be called, so no other use can go wrong."""

    def __init__(self, network: _Network) -> None:
        object.__setattr__(self, "network", network)

    def __call__(self, inputs: Tensor) -> Tensor:
        network: _Network = object.__getattribute__(self, "network")
        return network.forward(inputs)

    def __getattribute__(self, *_: Any) -> Any:
        raise object.__getattribute__(self, "network").refuse()

    __setattr__ = __getitem__ = __iter__ = __len__ = __getattribute__


class PerceptronTrainer(ShortcutTrainer):
    """Trains a perceptron whose loss does nothing with the model but call it."""

    def __init__(self, task: LocalTask, model: nn.Module) -> None:
        super().__init__(task, model)
        layers: Any
        layers, loss = self._clone()
        self._layers, self._fresh_loss = list(layers.to("meta")), Cloner(loss)  # without weights

    @staticmethod
    def suits(model: nn.Module) -> bool:
        """Say whether it is a sequence of stock layers without hooks, with all weights trained."""
        if not isinstance(model, nn.Sequential) or any(
            getattr(type(model), method) is not getattr(nn.Sequential, method)
            for method in ("forward", "__call__", "__iter__")
        ):
            return False
        on_the_batch = takewhile(lambda layer: type(layer) is not nn.Linear, model)
        linears = [layer for layer in model if type(layer) is nn.Linear]
        weights = [w for layer in linears for w in (layer.weight, layer.bias) if w is not None]
        return (
            all(type(layer) is nn.Linear or type(layer) in _PASSES for layer in model)
            and not any(map(_is_customized, model.modules()))
            and not any(getattr(layer, "inplace", False) for layer in on_the_batch)
            and list(map(id, weights)) == list(map(id, model.parameters()))  # so none is tied
            and all(type(w) is nn.Parameter and w.dtype == torch.float32 for w in weights)
            and all(w.requires_grad for w in weights)
            and bool(weights)
        )

    def _shortcut(
        self, start: NDArray[np.float32], batches: Sequence[Any], recipe: Recipe
    ) -> Tensor:
        origin = torch.as_tensor(start)
        trained = origin.clone()
        weights, origins = [trained], [origin]
        if recipe.clipping.mode == "per-layer":
            weights, origins = self._split(trained), self._split(origin)
        network, loss = _Network(self._layers, self._split(trained)), self._fresh_loss()
        model = _StandIn(network)
        with torch.enable_grad():
            for step, batch in enumerate(batches, start=1):
                network.step(loss(model, batch), recipe.client_lr)
                finish_step(weights, origins, recipe, is_last=step == len(batches))
        return trained.sub_(origin)


def _as_rows(values: Tensor) -> Tensor:
    return values if values.ndim == 2 else values.reshape(-1, values.shape[-1])


def _is_customized(layer: nn.Module) -> bool:
    has_hooks = any(value for name, value in vars(layer).items() if name.endswith("_hooks"))
    return has_hooks or "forward" in vars(layer)
