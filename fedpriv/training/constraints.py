"""Restoring embeddings' `max_norm` and `padding_idx` after noise, which costs no privacy."""

from collections import Counter
from collections.abc import Callable, Iterator

import torch
from torch import nn

from fedpriv.errors import warn
from fedpriv.training.layout import Arrays

Table = nn.Embedding | nn.EmbeddingBag


def bound_embeddings(model: nn.Module) -> None:
    """Bring all rows within their `max_norm`.

    A lookup does so for its own rows. That change would count as the user's update, and leave
    little of the clip norm for what they have learnt.
    """
    for _, table in _tables(model):
        _apply_max_norm(table, table.weight.data)


def keep_constraints(model: nn.Module, arrays: Arrays) -> None:
    """Adjust noised arrays in place, to the `max_norm` and `padding_idx` of the model's layers."""
    for name, table in _padded_tables(model):
        torch.from_numpy(arrays[name])[table.padding_idx] = table.weight.data[table.padding_idx]
    for name, table in _tables(model):
        _apply_max_norm(table, torch.from_numpy(arrays[name]))


def check_padding(model: nn.Module, update: Callable[[], Arrays]) -> None:
    """Warn if a trial user's update moves a row that `keep_constraints` would put back."""
    tables = _padded_tables(model)
    changes = update() if tables else {}
    for name, table in tables:
        if changes[name][table.padding_idx].any():
            warn(
                f"The loss trains the padding_idx row of '{name}', but that row is kept fixed. To "
                "train it, tie the table to a layer, as in head.weight = embedding.weight."
            )


def _padded_tables(model: nn.Module) -> list[tuple[str, Table]]:
    """Return the tables with a padding row, unless another layer, such as a head, trains it."""
    tables = [(name, table) for name, table in _tables(model) if table.padding_idx is not None]
    other_uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    other_uses.subtract(id(table.weight) for _, table in tables)
    return [(name, table) for name, table in tables if other_uses[id(table.weight)] == 0]


def _tables(model: nn.Module) -> Iterator[tuple[str, Table]]:
    """Yield each trainable embedding, with the name of its weight."""
    names = {id(p): name for name, p in model.named_parameters() if p.requires_grad}
    for _, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, Table):
            weight = dict(layer.named_parameters(recurse=False)).get("weight")
            if id(weight) in names:
                yield names[id(weight)], layer


def _apply_max_norm(table: Table, rows: torch.Tensor) -> None:
    if table.max_norm is not None:
        rows.renorm_(table.norm_type, 0, table.max_norm)
