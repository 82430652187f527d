"""The workload as a plain PyTorch loop, in one single-threaded process a core."""

import multiprocessing
from functools import cache

import torch
from torch import nn

from experiments import workload

local_model = cache(workload.new_model)


def clipped_sum(start: list[torch.Tensor], users: range, algorithm: str) -> list[torch.Tensor]:
    model = local_model()
    weights = [weight.data for weight in model.parameters()]
    total = [torch.zeros_like(weight) for weight in weights]
    for user in users:
        torch._foreach_copy_(weights, start)
        workload.train_user(model, user, algorithm)
        torch._foreach_sub_(weights, start)
        norm = float(nn.utils.get_total_norm(weights))
        torch._foreach_add_(
            total, weights, alpha=workload.CLIP_NORM / max(norm, workload.CLIP_NORM)
        )
    return total


def main() -> None:
    arguments, stopwatch = workload.peer_arguments(), workload.Stopwatch()
    weights = [weight.data for weight in workload.new_model().parameters()]
    with multiprocessing.get_context("spawn").Pool(arguments.workers) as pool:
        for users in [max(workload.WARM_UP_USERS, arguments.workers)] + [
            arguments.users
        ] * arguments.rounds:
            shares = [range(first, users, arguments.workers) for first in range(arguments.workers)]
            sums = pool.starmap(clipped_sum, [(weights, s, arguments.algorithm) for s in shares])
            for weight, *parts in zip(weights, *sums, strict=True):
                weight += sum(parts) / users + workload.NOISE_STD * torch.randn_like(weight)
            stopwatch.round_ended()
    stopwatch.report(arguments.users)


if __name__ == "__main__":
    main()
