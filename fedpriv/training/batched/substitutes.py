"""Stand-ins for the operations that `vmap` lacks, runs slowly, or would let users mix in."""

import math
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedpriv.training.batched import recurrent
from fedpriv.training.batched.derivatives import UnitLength
from fedpriv.training.batched.dropout import SeededDropout

_FAR_OUT_OF_RANGE = -(2**62) + 2**31  # also in the GPU's kernels that keep only 32 bits of it


class Substitutes(TorchFunctionMode):
    """Swaps the operations for one forward pass, however the model's code reaches them."""

    def __init__(self, seed: Tensor) -> None:
        super().__init__()
        self.dropout = SeededDropout(seed)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        substitute = _SUBSTITUTES.get(func)
        if substitute is None:
            return func(*args, **(kwargs or {}))
        return substitute(self, *args, **(kwargs or {}))


# The stand-ins name their arguments as torch does, since callers may give keywords.


def _embedding(mode: Substitutes, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
    return functional.embedding(_confined(input, len(weight)), weight, *args, **kwargs)


def _torch_embedding(
    mode: Substitutes, weight: Tensor, indices: Tensor, *args: Any, **kwargs: Any
) -> Any:
    return torch.embedding(weight, _confined(indices, len(weight)), *args, **kwargs)


def _index_fill(
    fill: Any, mode: Substitutes, input: Tensor, dim: int, index: Tensor, value: Any
) -> Any:
    rows = input.size(dim) if input.dim() else 1
    return fill(input, dim, _confined(index + rows * (index < 0), rows), value)


def _confined(ids: Tensor, rows: int) -> Tensor:
    """Make a lookup fail on an id that is out of range, as it does outside `vmap`.

    Under `vmap` all users' tables are joined, so such an id would read and train another user's.
    """
    wide = ids.to(torch.promote_types(ids.dtype, torch.int64))
    return wide.masked_fill((ids < 0) | (ids >= rows), _FAR_OUT_OF_RANGE)


def _normalize(
    mode: Substitutes,
    input: Tensor,
    p: float = 2.0,
    dim: int = 1,
    eps: float = 1e-12,
    out: Tensor | None = None,
) -> Any:
    if p != 2 or out is not None:
        return functional.normalize(input, p, dim, eps, out)
    return UnitLength.apply(input, dim, eps)[0]  # type: ignore[no-untyped-call]


def _dropout(
    dimensions: int | None,
    mode: Substitutes,
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
) -> Tensor:
    """Drop single values, or whole channels that have so many `dimensions`."""
    if not training:
        return input
    shape = list(input.shape)
    if dimensions is not None:
        has_batch = dimensions == 2 or input.dim() == dimensions + 2
        shared = input.dim() - (2 if has_batch else 1)
        shape = shape[: input.dim() - shared] + [1] * shared
    dropped = mode.dropout(input, p, shape)
    return input.copy_(dropped) if inplace else dropped


def _torch_dropout(mode: Substitutes, input: Tensor, p: float, train: bool) -> Tensor:
    return _dropout(None, mode, input, p, train)


def _attention(
    mode: Substitutes,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    # torch's CausalBias only names a mask, and holds arbitrary numbers. It is slow to import.
    if materialize := getattr(attn_mask, "_materialize", None):
        attn_mask = materialize(query.device)
    if enable_gqa:
        key, value = (t.repeat_interleave(query.size(-3) // t.size(-3), -3) for t in (key, value))
    scores = (query * (query.size(-1) ** -0.5 if scale is None else scale)) @ key.mT
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is None:
        return mode.dropout(scores.softmax(-1), dropout_p) @ value
    is_boolean = attn_mask.dtype == torch.bool
    scores = scores.where(attn_mask, -math.inf) if is_boolean else scores + attn_mask
    sees_nothing = scores.isneginf().all(-1, keepdim=True)  # torch gives such a query zeros
    weights = scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)
    return mode.dropout(weights, dropout_p).to(value.dtype) @ value


# A mode that has caught a function does not see the calls inside it. This is torch's own code for
# nn.MultiheadAttention, without the check that would hand it to the mode again.
_uncaught_multi_head_attention = types.FunctionType(
    functional.multi_head_attention_forward.__code__,
    vars(functional) | {"has_torch_function": lambda tensors: False},
    argdefs=functional.multi_head_attention_forward.__defaults__,
)


def _multi_head_attention(mode: Substitutes, *args: Any, **kwargs: Any) -> Any:
    with mode:
        return _uncaught_multi_head_attention(*args, **kwargs)


def _layers(name: str, mode: Substitutes, *args: Any) -> Any:
    if not isinstance(args[3], bool):  # a packed sequence, whose shapes depend on its values
        return getattr(torch, name)(*args)
    return recurrent.run_layers(getattr(recurrent, name), mode.dropout, *args)


def _cell(name: str, mode: Substitutes, *args: Any) -> Any:
    return recurrent.run_cell(getattr(recurrent, name), *args)


def _overloads(name: str, *kinds: str) -> list[Any]:
    """Return the operator in the forms that an exported model calls."""
    operator = getattr(torch.ops.aten, name)
    return [operator, *(getattr(operator, kind) for kind in kinds)]


_FILLS = [
    torch.index_fill,
    Tensor.index_fill,
    Tensor.index_fill_,
    *_overloads("index_fill", "int_Scalar", "int_Tensor"),
    *_overloads("index_fill_", "int_Scalar", "int_Tensor"),
]
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    functional.embedding: _embedding,
    torch.embedding: _torch_embedding,
    **dict.fromkeys(_overloads("embedding", "default"), _torch_embedding),
    **{fill: partial(_index_fill, fill) for fill in _FILLS},
    functional.normalize: _normalize,
    functional.dropout: partial(_dropout, None),
    functional.dropout1d: partial(_dropout, 1),
    functional.dropout2d: partial(_dropout, 2),
    functional.dropout3d: partial(_dropout, 3),
    torch.dropout: _torch_dropout,
    functional.scaled_dot_product_attention: _attention,
    functional.multi_head_attention_forward: _multi_head_attention,
    **{getattr(torch, name): partial(_layers, name) for name in _RECURRENT},
    **{getattr(torch, f"{name}_cell"): partial(_cell, name) for name in _RECURRENT},
}
