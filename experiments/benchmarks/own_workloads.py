"""The models and generated users that `experiments.own_task` gives to every contender."""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from fedpriv.classification.networks import cnn

CLASSES, CLIENT_LR, CLIP_NORM, NOISE_MULTIPLIER = 10, 0.1, 1.0, 0.1


@dataclass(frozen=True)
class Workload:
    """Every user takes part in every round, for one epoch, and is clipped once, at the end."""

    build: Callable[[], nn.Module]
    example_shape: tuple[int, ...]
    users: int
    examples: int  # of each user
    batch_size: int
    rounds: int  # that are timed, after one that is not

    @cached_property
    def data(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        torch.manual_seed(0)
        shape = (self.examples, *self.example_shape)
        return [(torch.randn(shape), torch.randint(CLASSES, shape[:1])) for _ in range(self.users)]


def perceptron(inputs: int, hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, CLASSES))


WORKLOADS = {
    "tiny": Workload(partial(perceptron, 20, 32), (20,), 200, 64, 16, rounds=20),
    "perceptron": Workload(partial(perceptron, 784, 256), (784,), 200, 64, 16, rounds=15),
    # The model, cohort, users and batches of pfl's CIFAR-10 benchmark.
    "cnn": Workload(partial(cnn, (3, 32, 32), CLASSES), (3, 32, 32), 50, 50, 10, rounds=3),
}


def loss(net: nn.Module, batch: Any) -> torch.Tensor:
    return nn.functional.cross_entropy(net(batch[0]), batch[1])


def contender_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("model", choices=WORKLOADS)
    parser.add_argument("workers", type=int)
    parser.add_argument("way", nargs="?", default="auto", help="fedpriv's backend, or images")
    return parser.parse_args()


def end_round() -> None:
    """Tell the benchmark the time."""
    print(f"round_ended={time.perf_counter()}", flush=True)
