"""Time your own Task beside a plain loop on as many processes: python -m experiments.own_task"""

import multiprocessing
import time
from functools import cache
from typing import Any

import torch
from torch import nn

import fedpriv
from fedpriv.federation.workers.launch import usable_cores
from fedpriv.federation.workers.offline import WORKER_TUNING, environment

USERS, EXAMPLES, BATCH_SIZE, ROUNDS, CLIENT_LR = 200, 64, 16, 12, 0.1
WIDTHS = {"small": (20, 32, 10), "medium": (784, 256, 10)}


def build(size: str) -> nn.Module:
    inputs, hidden, classes = WIDTHS[size]
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, classes))


@cache
def generated(size: str) -> list[tuple[torch.Tensor, torch.Tensor]]:
    shape = (EXAMPLES, WIDTHS[size][0])
    return [(torch.randn(shape), torch.randint(10, (EXAMPLES,))) for _ in range(USERS)]


def loss(net: nn.Module, batch: Any) -> torch.Tensor:
    return nn.functional.cross_entropy(net(batch[0]), batch[1])


def clipped_sum(size: str, start: dict[str, torch.Tensor], users: range) -> torch.Tensor:
    net = build(size)
    origin = nn.utils.parameters_to_vector(start.values())
    total = torch.zeros_like(origin)
    for user in users:
        net.load_state_dict(start)
        optimizer = torch.optim.SGD(net.parameters(), lr=CLIENT_LR)
        inputs, targets = generated(size)[user]
        for rows in torch.randperm(EXAMPLES).split(BATCH_SIZE):
            optimizer.zero_grad()
            loss(net, (inputs[rows], targets[rows])).backward()
            optimizer.step()
        update = nn.utils.parameters_to_vector(net.parameters()).detach() - origin
        total += update / max(float(update.norm()), 1.0)
    return total


def plain_seconds(size: str) -> float:
    net, workers, ends = build(size), usable_cores(), []
    with environment(WORKER_TUNING), multiprocessing.get_context("spawn").Pool(workers) as pool:
        for _ in range(ROUNDS):
            shares = [(size, net.state_dict(), range(i, USERS, workers)) for i in range(workers)]
            total = torch.stack(pool.starmap(clipped_sum, shares)).sum(dim=0)
            weights = nn.utils.parameters_to_vector(net.parameters()).detach()
            weights += (total + torch.randn_like(total)) / USERS
            nn.utils.vector_to_parameters(weights, net.parameters())
            ends.append(time.perf_counter())
    return (ends[-1] - ends[1]) / (ROUNDS - 2)


def fedpriv_seconds(size: str, backend: str) -> float:
    ends: list[float] = []

    def note_time(net: nn.Module) -> dict[str, float]:
        ends.append(time.perf_counter())
        return {}

    # Everyone takes part, and as in the loop, an update is clipped only at the end.
    fedpriv.simulate(
        fedpriv.Task(lambda: build(size), generated(size), loss, note_time),
        rounds=ROUNDS,
        users_per_round=USERS,
        client_lr=CLIENT_LR,
        batch_size=BATCH_SIZE,
        noise_multiplier=1,
        clip_every_batch=False,
        eval_every=1,
        backend=backend,
        quiet=True,
    )
    return (ends[-1] - ends[1 - ROUNDS]) / (ROUNDS - 2)


def main() -> None:
    for size in WIDTHS:
        plain = plain_seconds(size)
        parameters = sum(weight.numel() for weight in build(size).parameters())
        print(
            f"{parameters:,} parameters: the plain loop trains {USERS / plain:.0f} users a second"
        )
        for backend in ("pytorch", "batched"):
            print(f"  {backend} backend: {plain / fedpriv_seconds(size, backend):.2f} times that")


if __name__ == "__main__":
    main()
