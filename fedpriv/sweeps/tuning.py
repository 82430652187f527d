"""Giving each variant its own learning rates and clip norm, with the same effort."""

import math
from collections.abc import Sequence

from fedpriv.errors import InputError
from fedpriv.federation.optimizers import BUILT_IN
from fedpriv.runs.config.algorithm import unused_constants
from fedpriv.runs.tasks.registry import metric_named
from fedpriv.sweeps.plan import Cell, ComparisonPlan, Values

KNOBS = ("client_lr", "server_lr", "clip_norm")
TRIALS = 7  # enough for two of the search's axes
_VALIDATION = 0.1


def trial_count(plan: ComparisonPlan) -> int:
    """Return the trials for each variant: by default none, unless two untuned algorithms meet."""
    cells = list(plan.cells())
    if any("init" in cell.given for cell in cells):
        if plan.trials or plan.default_trials:
            raise InputError("`trials` need users whom no run has trained on; leave out `init`.")
        return 0
    if plan.trials is not None:
        return plan.trials
    if plan.default_trials is not None:
        return plan.default_trials
    untuned = not plan.own_variants and plan.preset_values(cells[0]) is None
    return TRIALS if untuned and len(plan.variants) > 1 else 0


def tuning_cells(plan: ComparisonPlan) -> list[Cell]:
    """Return each variant at its middle budget and without noise, if anything is left to tune."""
    cells = [cell for cell in plan.tuning_cells() if starting_point(cell)]
    if plan.earlier and not any(map(plan.earlier[0].includes, cells)):
        return []  # its first runs have trained on the users who would score the trials
    return cells


def reserve(cell: Cell) -> Values:
    """Return the setting that keeps the users who score the trials out of every run's training."""
    if "validation" not in cell.family.settings:
        return {}
    return {"validation": cell.given.get("validation", _VALIDATION)}


def starting_point(cell: Cell) -> Values:
    """Return the knobs that the user left open, at the preset's values."""
    settings = cell.settings()
    training, privacy, start = settings.training, settings.privacy, settings.flat(KNOBS)
    for name in start.keys() & unused_constants(training).keys():
        del start[name]
    if "server_lr" in start:
        start["server_lr"] = training.server_lr or BUILT_IN[training.server_optimizer].default_lr
    if privacy.clipping == "none" or privacy.noise_std:  # then it would change ε, or nothing
        del start["clip_norm"]
    return {name: start[name] for name in KNOBS if name in start and name not in cell.given}


def criterion(scores: Sequence[str]) -> str:
    """Return the score to tune by. Perplexity wobbles less than accuracy."""
    return "perplexity" if "perplexity" in scores else scores[0]


def merit(scores: dict[str, float]) -> float:
    """Return a trial's score, with higher better and a diverged run the worst."""
    name = criterion(list(scores))
    metric = metric_named(name, scores)
    value = scores[name] if metric.higher_is_better else -scores[name]
    if metric.is_fraction:  # runs vary in proportion to their errors, not to their accuracy
        value -= 1
    return -math.inf if math.isnan(value) else value
