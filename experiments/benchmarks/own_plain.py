"""DP-FedAvg as an ordinary PyTorch loop, with a share of the users for each process."""

import multiprocessing

import torch
from torch import nn

from experiments.benchmarks import own_workloads as shared


def clipped_sum(model: str, start: dict[str, torch.Tensor], users: range) -> torch.Tensor:
    workload = shared.WORKLOADS[model]
    net = workload.build()
    origin = nn.utils.parameters_to_vector(start.values())
    total = torch.zeros_like(origin)
    for user in users:
        net.load_state_dict(start)
        optimizer = torch.optim.SGD(net.parameters(), lr=shared.CLIENT_LR)
        inputs, targets = workload.data[user]
        for rows in torch.randperm(len(inputs)).split(workload.batch_size):
            optimizer.zero_grad()
            shared.loss(net, (inputs[rows], targets[rows])).backward()
            optimizer.step()
        update = nn.utils.parameters_to_vector(net.parameters()).detach() - origin
        total += update / max(float(update.norm()) / shared.CLIP_NORM, 1.0)
    return total


def main(model: str, workers: int) -> None:
    workload = shared.WORKLOADS[model]
    net, users = workload.build(), workload.users
    with multiprocessing.get_context("spawn").Pool(workers) as pool:
        for _ in range(1 + workload.rounds):
            shares = [(model, net.state_dict(), range(i, users, workers)) for i in range(workers)]
            total = torch.stack(pool.starmap(clipped_sum, shares)).sum(dim=0)
            total += torch.randn_like(total) * (shared.NOISE_MULTIPLIER * shared.CLIP_NORM)
            weights = nn.utils.parameters_to_vector(net.parameters()).detach()
            nn.utils.vector_to_parameters(weights + total / users, net.parameters())
            shared.end_round()


if __name__ == "__main__":
    given = shared.contender_arguments()
    main(given.model, given.workers)
