"""The paper's workload, for the peers in the benchmark. Its text is generated, not real."""

import argparse
import time
from collections.abc import Iterator
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fedpriv.data.vocabulary import FIRST_WORD
from fedpriv.nextword.model import WordLSTM, next_word_loss
from fedpriv.nextword.shape import ModelShape

WORDS, TOKENS_PER_USER, BATCH_SIZE = 10_000, 1600, 8
SHAPE = ModelShape(vocabulary=FIRST_WORD + WORDS, embedding=96, state=256, unroll=10, input_scale=1)
CLIENT_LR, CLIP_NORM = 6.0, 15.0
WARM_UP_USERS = 4  # who train in a peer's first round, which is not timed
NOISE_STD = 0.003  # on the average update, as in the paper's headline run


def new_model() -> WordLSTM:
    torch.manual_seed(0)
    return WordLSTM(SHAPE)


@cache
def _zipf_table(words: int) -> NDArray[np.float64]:
    weights = np.cumsum(1 / np.arange(1, words + 1))
    return np.asarray(weights / weights[-1])


def generated_words(user: int, count: int, words: int = WORDS) -> NDArray[np.intp]:
    """Return ranks of words, drawn by Zipf's law."""
    return np.searchsorted(_zipf_table(words), np.random.default_rng(user).random(count))


def batches(user: int, algorithm: str) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield a user's batches: twenty for FedAvg and one for FedSGD."""
    tokens = TOKENS_PER_USER if algorithm == "fedavg" else BATCH_SIZE * SHAPE.unroll
    words = torch.from_numpy(FIRST_WORD + generated_words(user, tokens + 1))
    inputs, targets = (side.view(-1, BATCH_SIZE, SHAPE.unroll) for side in (words[:-1], words[1:]))
    return zip(inputs, targets, strict=True)


def train_user(model: nn.Module, user: int, algorithm: str) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=CLIENT_LR)
    for batch in batches(user, algorithm):
        optimizer.zero_grad()
        next_word_loss(model, batch).backward()
        optimizer.step()


def peer_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--algorithm", choices=["fedavg", "fedsgd"], required=True)
    parser.add_argument("--users", type=int, required=True, help="users a round")
    parser.add_argument("--rounds", type=int, required=True, help="timed rounds, after a warm-up")
    parser.add_argument("--workers", type=int, required=True)
    parser.add_argument("--backend", default="auto", help="for fedpriv alone")
    parser.add_argument("--words", type=int, default=WORDS, help="for fedpriv alone")
    parser.add_argument("--sampled-softmax", type=int, help="for fedpriv and plain PyTorch")
    return parser.parse_args()


class Stopwatch:
    """Times the rounds after the first, and prints the rate for the benchmark to read."""

    def __init__(self) -> None:
        self._ends: list[float] = []

    def round_ended(self) -> None:
        self._ends.append(time.perf_counter())

    def report(self, users_per_round: int) -> None:
        seconds = (self._ends[-1] - self._ends[0]) / (len(self._ends) - 1)
        print(f"users_per_second={users_per_round / seconds:.3f}")
