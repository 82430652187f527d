"""Reconciling a command with the plan of the comparison that its folder already holds.

What the command names is added. What it leaves to the defaults stays as the comparison has it, and
nothing is ever dropped.
"""

from dataclasses import replace
from pathlib import Path

from fedpriv.errors import InputError
from fedpriv.reports.results import format_value
from fedpriv.runs.store.moves import moved_paths
from fedpriv.sweeps.default_variants import default_name
from fedpriv.sweeps.plan import NO_NOISE, ComparisonPlan, Request, Values, title_of
from fedpriv.sweeps.tuning import trial_count


def extended(stored: ComparisonPlan, asked: Request, path: Path, *, resume: bool) -> ComparisonPlan:
    """Return the stored plan with what was asked for besides, refusing any other change.

    With `resume` the shared settings need not be given again.
    """
    if stored.has_task_object and not asked.has_task_object:
        raise InputError(
            f"{path} compares runs of a Task from Python; continue it with "
            "fedpriv.compare and that Task, or choose another `out`."
        )
    stored = _relocated(stored, asked)
    if changed := _changed_setting(stored, asked, resume=resume):
        raise InputError(
            f"{path} holds a comparison with other settings: `{changed}` differs. Only seeds, "
            "budgets and variants can be added. Give the settings that it began with, or `resume` "
            "in their place, or choose another `out`."
        )
    variants = stored.variants | _new_variants(stored, asked, path)
    title = stored.title
    if "title" in asked.stated:
        title = asked.title
    elif title == title_of(stored.variants):
        title = title_of(variants)
    plan = replace(
        stored,
        title=title,
        variants=variants,
        levels=_levels(stored, asked),
        seeds=max(stored.seeds, asked.seeds) if "seeds" in asked.stated else stored.seeds,
        word_pairs=stored.word_pairs or bool(asked.word_pairs),
    )
    if plan.extent == stored.extent:
        return plan
    return replace(plan, earlier=[*stored.earlier, stored.extent])


def _relocated(stored: ComparisonPlan, given: ComparisonPlan) -> ComparisonPlan:
    """Return the stored plan, with the paths of whatever has moved since."""
    variants = {
        name: changes | moved_paths(changes, given.variants.get(name, {}))
        for name, changes in stored.variants.items()
    }
    shared = stored.shared | moved_paths(stored.shared, given.shared)
    return replace(stored, shared=shared, variants=variants)


def _changed_setting(stored: ComparisonPlan, asked: Request, *, resume: bool) -> str | None:
    """Return the name of something that all runs share, and that the command would change."""
    before = stored.defaults | stored.shared
    now = (before if resume else stored.defaults) | asked.shared
    if differing := _differing(before, now):
        return differing
    if asked.has_task_object != stored.has_task_object:
        return "task"
    if stored.own_variants and not (asked.own_variants or resume):
        return "variants"
    if asked.trials not in (None, trial_count(stored)):
        return "trials"
    if asked.declines_baseline and NO_NOISE in stored.levels[1:]:
        return "baseline"
    return "word_pairs" if stored.word_pairs and asked.word_pairs is False else None


def _differing(one: Values, other: Values) -> str | None:
    names = sorted(one.keys() | other.keys())
    return next((name for name in names if one.get(name) != other.get(name)), None)


def _new_variants(stored: ComparisonPlan, asked: Request, path: Path) -> dict[str, Values]:
    if "variants" not in asked.stated:
        return {}
    held = set(stored.variants)
    if not asked.own_variants:  # an earlier release had one FedSGD, which it called just that
        held |= {default_name(c.given, c.family) for c in stored.cells() if c.variant == "FedSGD"}
    for name in sorted(asked.variants.keys() & stored.variants.keys()):
        before = stored.variants[name]
        is_default = not (asked.own_variants or stored.own_variants)
        if not is_default and (setting := _differing(before, asked.variants[name])):
            raise InputError(
                f"{path} already has a variant {name!r} with other settings: its `{setting}` is "
                f"{format_value(before.get(setting)) or 'not set'}. Give the new one another name."
            )
    return {name: changes for name, changes in asked.variants.items() if name not in held}


def _levels(stored: ComparisonPlan, asked: Request) -> list[Values]:
    """Return the stored levels and the new ones, in order, with the one without noise last."""
    named = asked.named_levels
    if any(not any(level.values()) for level in stored.levels):  # however that was said
        named = [level for level in named if any(level.values())]
    levels = stored.levels + [level for level in named if level not in stored.levels]
    return sorted(levels, key=lambda level: (level == NO_NOISE, *level.items()))
