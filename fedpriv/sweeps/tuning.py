"""Giving each variant its own learning rates and clip norm, with the same effort."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from fedpriv.errors import InputError
from fedpriv.federation.optimizers import BUILT_IN
from fedpriv.runs.config.algorithm import unused_constants
from fedpriv.runs.tasks.registry import metric_named
from fedpriv.sweeps.plan import Cell, ComparisonPlan, Values

KNOBS = {"client_lr": 3.0, "server_lr": 2.0, "clip_norm": 3.0}  # each with its first step
TRIALS = 7  # the start, and a step each way for each knob
_VALIDATION = 0.1


def preset_values(plan: ComparisonPlan, cell: Cell) -> Values | None:
    """Return the values that were tuned beforehand for the cell's preset, where they apply."""
    if plan.own_variants:
        return None
    return cell.family.tuned_values(cell.given, private=cell.private)


def trial_count(plan: ComparisonPlan) -> int:
    """Return the trials for each variant: by default none, unless two untuned algorithms meet."""
    cells = list(plan.cells())
    if any("init" in cell.given for cell in cells):
        if plan.trials:
            raise InputError("`trials` need users whom no run has trained on; leave out `init`.")
        return 0
    if plan.trials is not None:
        return plan.trials
    untuned = not plan.own_variants and preset_values(plan, cells[0]) is None
    return TRIALS if untuned and len(plan.variants) > 1 else 0


def tuning_cells(plan: ComparisonPlan) -> list[Cell]:
    """Return each variant at its middle budget and without noise, if anything is left to tune."""
    groups: dict[tuple[str, bool], list[Cell]] = {}
    for cell in plan.cells():
        groups.setdefault((cell.variant, cell.private), []).append(cell)
    middles = (cells[len(cells) // 2] for cells in groups.values())
    return [cell for cell in middles if starting_point(cell)]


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
    value = scores[name] if metric_named(name).higher_is_better else -scores[name]
    return -math.inf if math.isnan(value) else value


def search(start: Values, trials: int, measure: Callable[[Values], float]) -> Values:
    """Return the best of exactly `trials` points, by steps up or down along one knob at a time."""
    best, best_merit, tried = start, measure(start), [start]
    refinement = 1.0
    while len(tried) < trials:
        before = best
        for name in start:
            for point in itertools.islice(
                _steps(best, name, refinement, tried), trials - len(tried)
            ):
                tried.append(point)
                if (found := measure(point)) > best_merit:
                    best, best_merit = point, found
                    break
        if best == before:
            refinement /= 2
        if refinement < 1e-3:  # every point that three digits can tell apart has been tried
            break
    return best


def _steps(centre: Values, name: str, refinement: float, tried: list[Values]) -> Iterator[Values]:
    for sign in (1, -1):
        value = centre[name] * KNOBS[name] ** (sign * refinement)
        if (point := centre | {name: float(f"{value:.3g}")}) not in tried:
            yield point
