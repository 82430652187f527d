"""The workload as a plain PyTorch loop, in one single-threaded process a core."""

import multiprocessing
from functools import cache, partial

import numpy as np
import torch
from torch import nn

from experiments import workload
from fedpriv.nextword.sampled_softmax import WordSampler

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


def sampled_clipped_sum(
    start: list[torch.Tensor], users: range, algorithm: str, sample: int
) -> list[torch.Tensor]:
    """Do the same with fedpriv's sample of words, and touch only the sampled embeddings."""
    model, sampler = local_model(), WordSampler(workload.SHAPE.vocabulary, sample)
    table = start[0].clone()
    others = [weight.data for weight in model.parameters()][1:]
    total = [torch.zeros_like(weight) for weight in start]
    for user in users:
        torch._foreach_copy_(others, start[1:])
        pairs = [(x.numpy(), y.numpy()) for x, y in workload.batches(user, algorithm)]
        touched = torch.zeros(len(table), dtype=torch.bool)
        for batch in sampler.sample_each(pairs, np.random.default_rng(user)):
            inputs, targets, words, offsets = map(torch.from_numpy, batch)
            model.embedding = nn.Parameter(table[words])
            logits = (model(inputs) + offsets).flatten(0, 1)
            loss = nn.functional.cross_entropy(logits, targets.long().flatten())
            gradients = torch.autograd.grad(loss, list(model.parameters()))
            table.index_add_(0, words, gradients[0], alpha=-workload.CLIENT_LR)
            torch._foreach_add_(others, gradients[1:], alpha=-workload.CLIENT_LR)
            touched[words] = True
        rows = touched.nonzero()[:, 0]
        origin = start[0][rows]
        change, table[rows] = table[rows] - origin, origin
        torch._foreach_sub_(others, start[1:])
        norm = float(nn.utils.get_total_norm([change, *others]))
        scale = workload.CLIP_NORM / max(norm, workload.CLIP_NORM)
        total[0].index_add_(0, rows, change, alpha=scale)
        torch._foreach_add_(total[1:], others, alpha=scale)
    return total


def main() -> None:
    arguments, stopwatch = workload.peer_arguments(), workload.Stopwatch()
    weights = [weight.data for weight in workload.new_model().parameters()]
    work = clipped_sum
    if arguments.sampled_softmax:
        work = partial(sampled_clipped_sum, sample=arguments.sampled_softmax)
    with multiprocessing.get_context("spawn").Pool(arguments.workers) as pool:
        for users in [max(workload.WARM_UP_USERS, arguments.workers)] + [
            arguments.users
        ] * arguments.rounds:
            shares = [range(first, users, arguments.workers) for first in range(arguments.workers)]
            sums = pool.starmap(work, [(weights, s, arguments.algorithm) for s in shares])
            for weight, *parts in zip(weights, *sums, strict=True):
                weight += sum(parts) / users + workload.NOISE_STD * torch.randn_like(weight)
            stopwatch.round_ended()
    stopwatch.report(arguments.users)


if __name__ == "__main__":
    main()
