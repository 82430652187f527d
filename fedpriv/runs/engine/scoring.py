"""Evaluating a released model with the task's own metrics."""

import torch
from torch import nn

from fedpriv.errors import InputError
from fedpriv.runs.store.records import RESERVED
from fedpriv.training.evaluation import evaluate_on
from fedpriv.training.failures import describe_error
from fedpriv.training.task import Task


def score(task: Task, model: nn.Module, device: str) -> dict[str, float]:
    """Return the task's metrics for the model, or none if it has no evaluation.

    A user's own evaluation gets the model on the CPU, where its data are, whatever the `device`.
    """
    if task.evaluate is None:
        return {}
    with torch.no_grad():
        returned = evaluate_on(device if task.is_built_in else "cpu", task.evaluate, model.eval())
    try:
        scores = {str(name): float(value) for name, value in returned.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise InputError(
            f"{_name(task)} must return named numbers, such as {{'accuracy': 0.9}}."
        ) from None
    if taken := sorted(scores.keys() & RESERVED):
        raise InputError(f"{_name(task)} returns {taken[0]!r}, which a run logs; rename it.")
    return scores


def trial_score(task: Task, model: nn.Module, device: str) -> dict[str, float]:
    """Score a model before a round is charged, refusing an evaluation that would lose it."""
    try:
        return score(task, model, device)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{_name(task)} fails with {describe_error(error)}. It gets the model alone, on "
            "the CPU, in eval mode and without gradients."
        ) from error


def _name(task: Task) -> str:
    return "The task's validate" if task.evaluate is task.validate else "The task's evaluate"
