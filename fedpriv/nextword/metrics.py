"""Accuracy and perplexity on held-out users."""

import math

import numpy as np
import torch
from torch import nn

from fedpriv.data.vocabulary import FIRST_WORD, PADDING
from fedpriv.nextword.sequences import Pair, UserSequences
from fedpriv.training.evaluation import device_of

_CPU_LOGITS, _GPU_LOGITS = 1 << 20, 1 << 26  # in a batch
_HEADS, _SUGGESTIONS = (10, 50, 100), 10


def first_users(users: UserSequences, tokens: int) -> list[Pair]:
    """Return the sequences of the first users, until they hold at least `tokens` targets."""
    return users[: int(np.searchsorted(np.cumsum(users.all_tokens()), tokens)) + 1]


def gather_test_set(users: UserSequences, tokens: int) -> Pair | None:
    """Join the sequences of those first users."""
    if len(users) == 0:
        return None
    inputs, targets = zip(*first_users(users, tokens), strict=True)
    return np.concatenate(inputs), np.concatenate(targets)


def count_top1(model: nn.Module, batch: tuple[torch.Tensor, torch.Tensor]) -> tuple[int, int]:
    """Return how many targets are the model's first suggestion, and how many there are."""
    inputs, targets = batch
    rows, right = _batch_size(model, inputs), []
    for words, following in zip(inputs.split(rows), targets.split(rows), strict=True):
        highest, best = model(words)[..., FIRST_WORD:].max(dim=2)
        right.append((best + FIRST_WORD == following) & highest.isfinite())
    return int(torch.cat(right).sum()), int((targets != PADDING).sum())


def evaluate(model: nn.Module, test_set: Pair, head_words: bool = False) -> dict[str, float]:
    """Score every target but padding.

    Suggestions are words only, so an out-of-vocabulary target is always wrong. In the perplexity
    it is a token like any other. `baseline_top1` always guesses the targets' most frequent word.
    `head50` is the mean number of the top 10 suggestions that are among the targets' 50 most
    frequent words.
    """
    inputs, targets = (torch.from_numpy(side).to(device_of(model)).long() for side in test_set)
    ranks, losses, suggested = [], [], []
    with torch.no_grad():
        batch_size = _batch_size(model, inputs)
        for first in range(0, len(inputs), batch_size):
            rows = slice(first, first + batch_size)
            logits = model(inputs[rows]).flatten(0, 1)
            target_logits = logits.gather(1, targets[rows].reshape(-1, 1))
            losses.append(logits.logsumexp(dim=1) - target_logits[:, 0])
            word_logits = logits[:, FIRST_WORD:]
            # Counting the words that the target beats makes ties and NaN count against it.
            beaten = _count_below(word_logits, target_logits)
            ranks.append(logits.shape[1] - FIRST_WORD - beaten)
            if head_words:
                suggested.append(word_logits.topk(min(_SUGGESTIONS, word_logits.shape[1])).indices)
    words = test_set[1].ravel()
    counted, known = words != PADDING, words >= FIRST_WORD
    rank = torch.cat(ranks).cpu().numpy()[known]
    total = int(counted.sum())
    loss = float(torch.cat(losses).cpu().numpy()[counted].mean(dtype=np.float64))
    counts = np.bincount(words[known] - FIRST_WORD, minlength=1)
    scores = {
        **{f"top{k}": int((rank <= k).sum()) / total for k in (1, 3, 5)},
        "perplexity": math.exp(loss) if loss < 700 else math.inf,
        "baseline_top1": int(counts.max()) / total,
    }
    if head_words:
        by_frequency = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        best = torch.cat(suggested).cpu().numpy()[counted]
        scores |= {f"head{k}": int(np.isin(best, by_frequency[:k]).sum()) / total for k in _HEADS}
    return scores


def _batch_size(model: nn.Module, inputs: torch.Tensor) -> int:
    """Return how many sequences to score at a time: what fits a CPU's cache, or fills a GPU."""
    logits = _CPU_LOGITS if inputs.is_cpu else _GPU_LOGITS
    return max(logits // int(model(inputs[:1]).numel()), 1)


def _count_below(rows: torch.Tensor, limits: torch.Tensor) -> torch.Tensor:
    if rows.is_cpu:  # where numpy takes half as long
        return torch.from_numpy(np.count_nonzero(rows.numpy() < limits.numpy(), axis=1))
    return (rows < limits).sum(dim=1)
