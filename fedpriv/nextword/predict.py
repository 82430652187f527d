"""Suggesting the next word."""

import torch

from fedpriv.data.tokens import FIRST_WORD, Vocabulary
from fedpriv.nextword.model import WordLSTM


def suggest(
    model: WordLSTM, vocabulary: Vocabulary, text: str, count: int
) -> list[tuple[str, float]]:
    """Return the likeliest words to follow `text`, each with its probability."""
    # The model never saw more than `unroll` words of context in training.
    context = vocabulary.context(text)[-model.shape.unroll :]
    with torch.inference_mode():
        chances = model(torch.tensor([context]))[0, -1].softmax(dim=0)[FIRST_WORD:]
    best = chances.topk(min(count, len(chances)))
    pairs = zip(best.indices.tolist(), best.values.tolist(), strict=True)
    return [(vocabulary.words[index], chance) for index, chance in pairs]
