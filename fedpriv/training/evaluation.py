"""Where a built-in task's model is evaluated."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import nn

from fedpriv.training.cloning import copy_model
from fedpriv.training.failures import is_worker_failure

Scores = TypeVar("Scores")


def device_of(model: object) -> torch.device:
    """Return where a model's inputs have to be."""
    weight = next(model.parameters(), None) if isinstance(model, nn.Module) else None
    return torch.device("cpu") if weight is None else weight.device


def usable_device(device: str) -> str:
    """Return the device if this process has it. A cluster's driver may have only a CPU."""
    return "cpu" if device == "cuda" and not torch.cuda.is_available() else device


def evaluate_on(device: str, evaluate: Callable[[nn.Module], Scores], model: nn.Module) -> Scores:
    """Evaluate a copy of the model on the device, or the model itself if that has no room."""
    if usable_device(device) != "cpu":
        try:
            return evaluate(copy_model(model).to(device))
        except RuntimeError as error:
            if not is_worker_failure(error):
                raise
        finally:
            torch.cuda.empty_cache()  # a worker shares this GPU
    return evaluate(model)
