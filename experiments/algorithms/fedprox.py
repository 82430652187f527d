"""FedProx (Li et al. 2020) as a local update. `l2_penalty` is the built-in, faster form."""

from typing import Any

import torch

LEARNING_RATE, MU = 0.3, 1.0


def fedprox(model: torch.nn.Module, batches: Any, loss: Any) -> None:
    """Run SGD on the loss plus MU / 2 times the squared distance from the round's model."""
    anchors = [(weights, weights.detach().clone()) for weights in model.parameters()]
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)
    for batch in batches:
        distance = sum((weights - start).square().sum() for weights, start in anchors)
        optimizer.zero_grad()
        (loss(model, batch) + MU / 2 * distance).backward()
        optimizer.step()
