"""Suggesting the next word."""

from itertools import islice

import torch
from torch import nn

from fedpriv.data.vocabulary import Encoder


def suggest(
    model: nn.Module, encoder: Encoder, unroll: int, text: str, count: int
) -> list[tuple[str, float]]:
    """Return the likeliest words to follow `text`, each with its probability."""
    # The model never saw more than `unroll` words of context in training.
    context = encoder.context(text)[-unroll:]
    with torch.inference_mode():
        chances, ids = model(torch.tensor([context]))[0, -1].softmax(dim=0).sort(descending=True)
    spelt = zip(map(encoder.spell, ids.tolist()), chances.tolist(), strict=True)
    return list(islice(((word, chance) for word, chance in spelt if word is not None), count))
