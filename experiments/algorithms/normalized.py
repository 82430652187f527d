"""Normalised updates (Das et al. 2022): every user sends a vector of the same length."""

import torch

LENGTH = 0.25  # the clip norm in compare.toml, so that no update leaves any of it unused


def normalize(update: torch.Tensor) -> torch.Tensor:
    """Scale the update to LENGTH. An update of zero stays zero."""
    return LENGTH * torch.nn.functional.normalize(update, dim=0)
