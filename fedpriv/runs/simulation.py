"""`simulate`, the Python entry point."""

import os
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
    if isinstance(task, str):
        task, settings["task"] = None, task
    dataset = None
    if hasattr(settings.get("data"), "column_names"):
        dataset = settings.pop("data")
    given = gather(config, settings)
    if task is not None and "task" in given:
        raise InputError("The configuration names a `task` too; give one or the other.")
    if dataset is not None:
        given["data"] = [IN_MEMORY]
    with open_run(given, own_task=task is not None) as run:
        if dataset is None and IN_MEMORY in run.settings.reading.data:
            raise InputError("This run read a datasets.Dataset; pass it again as `data`.")
        # Torch and Flower take seconds to load, so bad settings are refused before they do.
        from fedpriv.runs.train import train

        return train(run, Inputs(task, dataset))
