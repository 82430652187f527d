"""A simulated run, from settings and from the objects that a Python caller gives."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fedpriv.errors import InputError
from fedpriv.runs.config.layers import gather
from fedpriv.runs.opening import open_run
from fedpriv.runs.tasks.family import Inputs

if TYPE_CHECKING:
    from fedpriv.runs.output.summary import Run
    from fedpriv.training.task import Task

IN_MEMORY = "<datasets.Dataset>"  # stands in the settings for data that have no path


def simulate(
    task: "Task | str | None" = None,
    *,
    config: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> "Run":
    """Train `task`, or the next-word model, in a simulated federation with user-level privacy.

    The keywords are the flags of `fedpriv simulate`, with underscores, and override the TOML file
    `config`. `data` may also be a `datasets.Dataset`. Files are written only if `out` is given.
    """
    inputs, settings = split_inputs(task, settings)
    given = with_inputs(gather(config, settings), inputs)
    with open_run(given, own_task=inputs.task is not None) as run:
        inputs = inputs_for(run.settings.reading.data, inputs)
        # Torch and Flower take seconds to load, so bad settings are refused before they do.
        from fedpriv.runs.train import train

        return train(run, inputs)


def split_inputs(
    task: "Task | str | None", keywords: Mapping[str, Any]
) -> tuple[Inputs, dict[str, Any]]:
    """Return a caller's Task and Dataset, and the keywords that are settings."""
    settings, dataset = dict(keywords), None
    if isinstance(task, str):
        task, settings["task"] = None, task
    if hasattr(settings.get("data"), "column_names"):
        dataset = settings.pop("data")
    return Inputs(task, dataset), settings


def with_inputs(given: Mapping[str, Any], inputs: Inputs) -> dict[str, Any]:
    """Return validated settings in which a Dataset has taken the place of any files."""
    if inputs.task is not None and "task" in given:
        raise InputError("The configuration names a `task` too; give one or the other.")
    return dict(given) if inputs.dataset is None else {**given, "data": [IN_MEMORY]}


def inputs_for(data: list[str], inputs: Inputs) -> Inputs:
    """Return the inputs of a run with this `data` setting, which may name files instead."""
    if IN_MEMORY not in data:
        return Inputs(inputs.task)
    if inputs.dataset is None:
        raise InputError("This run read a datasets.Dataset; pass it again as `data`.")
    return inputs
