"""A simulated run, from settings and from the objects that a Python caller gives."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fedpriv.errors import InputError
from fedpriv.runs.config.layers import gather
from fedpriv.runs.config.settings import IN_MEMORY, Settings
from fedpriv.runs.opening import open_run
from fedpriv.runs.tasks.family import Inputs

if TYPE_CHECKING:
    from fedpriv.runs.output.summary import Run
    from fedpriv.training.task import Task

DATASET_SETTINGS = {"data": "dataset", "test_data": "test_dataset"}  # with their field of Inputs


def simulate(
    task: "Task | str | None" = None,
    *,
    config: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> "Run":
    """Open a run and simulate it to its end, for the command line and `fedpriv.simulate`."""
    inputs, settings = split_inputs(task, settings)
    given = with_inputs(gather(config, settings), inputs)
    with open_run(given, own_task=inputs.has_task_object) as run:
        inputs = inputs_for(run.settings, inputs)
        # Torch and Flower take seconds to load, so bad settings are refused before they do.
        from fedpriv.runs.train import train

        return train(run, inputs)


def split_inputs(
    task: "Task | str | None", keywords: Mapping[str, Any]
) -> tuple[Inputs, dict[str, Any]]:
    """Return a caller's Task and Datasets, and the keywords that are settings."""
    settings, datasets = dict(keywords), {}
    if isinstance(task, str):
        task, settings["task"] = None, task
    for setting, field in DATASET_SETTINGS.items():
        if hasattr(settings.get(setting), "column_names"):
            datasets[field] = settings.pop(setting)
    return Inputs(task, **datasets), settings


def with_inputs(given: Mapping[str, Any], inputs: Inputs) -> dict[str, Any]:
    """Return validated settings in which Datasets have taken the place of any files."""
    if inputs.has_task_object and "task" in given:
        raise InputError("The configuration names a `task` too; give one or the other.")
    in_memory = (s for s, field in DATASET_SETTINGS.items() if getattr(inputs, field) is not None)
    return dict(given) | {setting: [IN_MEMORY] for setting in in_memory}


def inputs_for(settings: Settings, inputs: Inputs) -> Inputs:
    """Return the inputs of one run, whose settings may name files in the place of a Dataset."""
    for setting, sources in settings.flat(DATASET_SETTINGS).items():
        if IN_MEMORY not in sources:
            inputs = replace(inputs, **{DATASET_SETTINGS[setting]: None})
        elif getattr(inputs, DATASET_SETTINGS[setting]) is None:
            raise InputError(f"This run read a datasets.Dataset; pass it again as `{setting}`.")
    return inputs
