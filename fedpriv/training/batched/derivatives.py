"""Backward passes derived by hand, for the two places where autograd's waste most of a GPU.

With a copy of the weights for each user, a step's time goes into passes over those copies, and
into launching kernels.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear


class UnitLength(torch.autograd.Function):
    """`functional.normalize` for the L2 norm, in about half as many passes. It also gives norms."""

    generate_vmap_rule = True

    @staticmethod
    def forward(values: Tensor, dim: int, eps: float) -> tuple[Tensor, Tensor]:
        norms = values.norm(dim=dim, keepdim=True).clamp(min=eps)
        return values / norms, norms

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
        _, ctx.dim, ctx.eps = inputs
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(*output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
        """Remove the gradient's share along the unit vector, and divide by the norm."""
        _refuse_second_derivative()
        units, norms = ctx.saved_tensors
        along = (gradient * units).sum(ctx.dim, keepdim=True) * (norms > ctx.eps)
        return torch.addcmul(gradient, units, along, value=-1).div_(norms), None, None


class LstmScan(torch.autograd.Function):
    """An LSTM's recurrence, with one product for the weight's gradient rather than one a step.

    It takes the inputs' share of the gates [time, batch, 4 * state], the recurrent weight and the
    first states. It returns all hidden states and the last cell, and then what `backward` needs.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(inputs: Tensor, weight: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, ...]:
        hiddens, cells, all_gates = [], [cell], []
        for from_input in inputs.unbind():
            gates = from_input + linear(hidden, weight)
            write, keep, _, show = gates.sigmoid().chunk(4, dim=-1)
            cell = keep * cell + write * gates.chunk(4, dim=-1)[2].tanh()
            hidden = show * cell.tanh()
            hiddens.append(hidden)
            cells.append(cell)
            all_gates.append(gates)
        return torch.stack(hiddens), cell, torch.stack(cells), torch.stack(all_gates)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, ...]) -> None:
        (_, weight, first_hidden, _), (hiddens, _, cells, gates) = inputs, output
        ctx.mark_non_differentiable(cells, gates)
        ctx.save_for_backward(weight, first_hidden, hiddens, cells, gates)

    @staticmethod
    def backward(ctx: Any, of_hiddens: Tensor, of_cell: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
        """Backpropagate through time. `of_x` is the gradient of the loss with respect to x."""
        _refuse_second_derivative()
        weight, first_hidden, hiddens, cells, gates = ctx.saved_tensors
        write, keep, _, show = gates.sigmoid().chunk(4, dim=-1)
        candidate, shown = gates.chunk(4, dim=-1)[2].tanh(), cells[1:].tanh()
        # For all steps at once: d hidden / d cell, and d cell / d gate or d hidden / d gate.
        cell_slopes = show * (1 - shown * shown)
        gate_slopes = torch.cat(
            [
                candidate * write * (1 - write),
                cells[:-1] * keep * (1 - keep),
                write * (1 - candidate * candidate),
                shown * show * (1 - show),
            ],
            dim=-1,
        )
        of_hidden, by_step = torch.zeros_like(of_cell), []
        for step in reversed(range(len(gates))):
            of_hidden = of_hidden + of_hiddens[step]
            of_cell = of_cell + of_hidden * cell_slopes[step]
            by_step.append(torch.cat([of_cell] * 3 + [of_hidden], dim=-1) * gate_slopes[step])
            of_hidden, of_cell = by_step[-1] @ weight, of_cell * keep[step]
        of_gates, before = torch.stack(by_step[::-1]), torch.cat([first_hidden[None], hiddens[:-1]])
        return of_gates, of_gates.flatten(0, 1).T @ before.flatten(0, 1), of_hidden, of_cell


def _refuse_second_derivative() -> None:
    """Fail the trial of a loss that needs one, which then trains with torch's own operations."""
    if torch.is_grad_enabled():
        raise NotImplementedError("this backward pass cannot be differentiated again")
