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
        logits = model(torch.tensor([context]))[0, -1]
        probabilities, ids = logits.softmax(dim=0).sort(descending=True)
    ranked = zip(map(encoder.spell, ids.tolist()), probabilities.tolist(), strict=True)
    words = ((word, probability) for word, probability in ranked if word is not None)
    return list(islice(words, count))
