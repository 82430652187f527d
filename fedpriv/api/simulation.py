"""`simulate`."""

import os
from typing import TYPE_CHECKING, Unpack

from fedpriv.api.keywords import SettingKeywords
from fedpriv.api.run import Run, finished_run
from fedpriv.api.signatures import listing_settings
from fedpriv.runs import simulation

if TYPE_CHECKING:
    from fedpriv.training.task import Task


@listing_settings
def simulate(
    task: "Task | str | None" = None,
    *,
    config: str | os.PathLike[str] | None = None,
    **settings: Unpack[SettingKeywords],
) -> Run:
    """Train `task`, or a built-in model, in a simulated federation with user-level privacy.

    The keywords are the flags of `fedpriv simulate`, with underscores, and override the TOML file
    `config`. `data` and `test_data` may also be a `datasets.Dataset`. Files are kept only if `out`
    is given.
    """
    return finished_run(simulation.simulate(task, config=config, **settings))
