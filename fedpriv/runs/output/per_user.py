"""How a finished model's accuracy spreads over the held-out users."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from fedpriv.labelled_lines import Row
from fedpriv.runs.config.algorithm import hooks_of, recipe_of
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.output.held_out_counts import HeldOutCounts
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.tasks.registry import PERSONALIZATION
from fedpriv.training.evaluation import evaluate_on
from fedpriv.training.per_user import Count, HeldOutUsers
from fedpriv.training.personalization import personalized_counts
from fedpriv.training.task import Task

_RATE_SHARE = 0.3  # no clip reins these steps in, so the rounds' own rate overshoots


def measure_users(
    task: Task, model: nn.Module, settings: Settings, folder: RunFolder | None = None
) -> dict[str, Any] | None:
    """Return the summary's `per_user`, or None if the task has no held-out users.

    Each user's counts are stored in the `folder`.
    """
    if (held_out := task.held_out) is None:
        return None
    counts = evaluate_on(settings.running.device, partial(_counts_of, held_out), model)
    if folder is not None and (scored := HeldOutCounts.of(counts, held_out.keys)):
        scored.write(folder.path)
    per_user = _spread(counts)
    epochs, training = settings.holdout.personalize_epochs, settings.training
    if per_user is None or not epochs:
        return per_user
    recipe = replace(
        recipe_of(training, settings.privacy),
        client_lr=settings.holdout.personalize_lr or _RATE_SHARE * training.client_lr,
        batch_size=training.batch_size,
        local_epochs=epochs,
    )
    pairs = list(personalized_counts(task, held_out, model, recipe, hooks_of(training)))
    return per_user | {
        "before_personalizing": _spread(before for before, _ in pairs),
        "after_personalizing": _spread(after for _, after in pairs),
    }


def personalized_scores(per_user: Mapping[str, Any] | None) -> dict[str, float]:
    """Return the accuracies before and after personalising, if they were measured."""
    spreads = {name: (per_user or {}).get(name) for name in PERSONALIZATION}
    return {name: spread["accuracy"] for name, spread in spreads.items() if spread}


def per_user_rows(per_user: Mapping[str, Any] | None) -> list[Row]:
    """Return the lines about it in the text that ends a run."""
    if per_user is None:
        return []
    rows = [("Per user", f"{_describe(per_user)}, of {per_user['users']:,} scored users")]
    for name in personalized_scores(per_user):
        rows.append(("", f"{PERSONALIZATION[name].label}: {_describe(per_user[name])}"))
    return rows


def _describe(spread: Mapping[str, Any]) -> str:
    return "median {median:.1%}, 10th to 90th percentile {p10:.1%} to {p90:.1%}".format(**spread)


def _counts_of(held_out: HeldOutUsers, model: nn.Module) -> list[Count]:
    return [held_out.count(model, data) for data in held_out.users]


def _spread(counts: Iterable[Count]) -> dict[str, Any] | None:
    """Return the percentiles of the users' accuracies. `accuracy` pools all of their examples."""
    scored = [(right, total) for right, total in counts if total]
    if not scored:
        return None
    right, total = np.array(scored).T
    percentiles = np.percentile(right / total, range(101)).round(6).tolist()
    return {
        "users": len(scored),
        "accuracy": float(right.sum() / total.sum()),
        "p10": percentiles[10],
        "median": percentiles[50],
        "p90": percentiles[90],
        "percentiles": percentiles,
    }
