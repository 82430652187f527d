"""The task families. A new one needs its file and its entry here."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from fedpriv.errors import InputError, require_choice
from fedpriv.runs.config.fields import Trait
from fedpriv.runs.config.settings import names_with
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.manifest import Manifest
from fedpriv.runs.tasks.classification.families import CharacterFamily, ImageFamily
from fedpriv.runs.tasks.family import Metric, TaskFamily
from fedpriv.runs.tasks.own_task import OwnTaskFamily
from fedpriv.runs.tasks.text.families import LstmFamily, PretrainedFamily

OWN_TASK, _LSTM, _PRETRAINED = OwnTaskFamily(), LstmFamily(), PretrainedFamily()
FAMILIES: list[TaskFamily] = [_LSTM, _PRETRAINED, ImageFamily(), CharacterFamily(), OWN_TASK]

# Any built-in family has these with `personalize_epochs`. Both are on half of each user's data.
PERSONALIZATION = {
    "before_personalizing": Metric(
        title="Before personalising", label="before personalising", is_fraction=True
    ),
    "after_personalizing": Metric(title="Personalised", label="personalised", is_fraction=True),
}

_ERROR_NAME = re.compile("loss|perplexity|error|(?<![a-z])(r?mse|mae|nll)(?![a-z])", re.IGNORECASE)


def presets() -> dict[str, TaskFamily]:
    """Return each preset's name with the family that it selects."""
    return {preset: family for family in FAMILIES for preset in family.presets}


def family_for(values: Mapping[str, Any], *, own_task: bool = False) -> TaskFamily:
    """Return the family of some flat settings. `own_task` says that a Task object was given."""
    if own_task or values.get("task") is not None:
        return OWN_TASK
    has_model = values.get("model") is not None
    if values.get("preset") is None:
        return _PRETRAINED if has_model else _LSTM
    require_choice("preset", values["preset"], presets())
    family = presets()[values["preset"]]
    if has_model != (family is _PRETRAINED):
        raise InputError("`model` and the fine-tune `preset` go together; give `model` alone.")
    return family


def family_of(manifest: Manifest) -> TaskFamily:
    """Return the family that a run trains."""
    return family_for(manifest.settings, own_task=manifest.own_task)


def manifest_fields(family: TaskFamily) -> dict[str, Any]:
    """Return what run.json says of a run's family, beside its settings."""
    unused = names_with(Trait.OF_TASK) - family.settings
    return {"own_task": family is OWN_TASK, "unused_settings": sorted(unused)}


def require_family(folder: RunFolder, trained: TaskFamily, wanted: TaskFamily) -> None:
    """Refuse to go on from a run of another family."""
    if trained is wanted:
        return
    if trained is OWN_TASK:
        remedy = "pass it again"
    elif wanted is OWN_TASK:
        remedy = "pass no Task"
    else:
        remedy = f"set `preset` to {' or '.join(trained.presets)}"
    raise InputError(f"{folder.path} trained {trained.title}; {remedy}.")


def known_metrics(among: Collection[str] = ()) -> dict[str, Metric]:
    """Return the metrics of all families that apply where the scores `among` were logged."""
    metrics = {name: found for family in FAMILIES for name, found in family.metrics.items()}
    return {name: m for name, m in metrics.items() if m.beside is None or m.beside in among}


def metric_named(name: str, among: Collection[str] = ()) -> Metric:
    """Return how a score is shown, given all that were logged with it.

    Of a user's own score, the name says which way it improves.
    """
    guess = Metric(title=name, label=name, higher_is_better=_ERROR_NAME.search(name) is None)
    return (known_metrics([name, *among]) | PERSONALIZATION).get(name, guess)


def summary_scores(scores: Mapping[str, float]) -> dict[str, float | None]:
    """Return the scores that a summary has keys for. Those of text are in every summary."""
    metrics = known_metrics(scores)
    return {name: scores.get(name) for name, found in metrics.items() if found.in_summary}
