"""Top-k sparsification: a user sends only the largest coordinates of their update."""

import math

import torch

SHARE = 0.1


def keep_largest(update: torch.Tensor) -> torch.Tensor:
    """Keep the SHARE of the coordinates that are largest in size, and zero the others."""
    kept = update.abs().topk(math.ceil(SHARE * len(update))).indices
    return torch.zeros_like(update).index_copy(0, kept, update[kept])
