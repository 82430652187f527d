"""`audit`, for callers in Python."""

import os
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, Unpack

from fedpriv.api.keywords import SettingKeywords
from fedpriv.api.signatures import listing_settings
from fedpriv.errors import InputError
from fedpriv.runs.config.layers import gather
from fedpriv.runs.simulation import split_inputs, with_inputs
from fedpriv.runs.store.folder import RunFolder

if TYPE_CHECKING:
    from fedpriv.training.task import Task

NEED_A_RUN_FOLDER = {"resume", "snapshot_every", "tensorboard", "diagnostics"}


@listing_settings
def audit(
    task: "Task | str | None" = None,
    *,
    config: str | os.PathLike[str] | None = None,
    **settings: Unpack[SettingKeywords],
) -> dict[str, Any]:
    """Test the ε of a run with these settings, and return what `fedpriv audit --json` prints.

    Its "verdict" is "consistent", "refuted" or "not private". An audit is itself not private, so
    give it data that need no protection. Files are written only if `out` is given.
    """
    inputs, keywords = split_inputs(task, settings)
    given = with_inputs(gather(config, keywords), inputs)
    given = {name: value for name, value in given.items() if name not in NEED_A_RUN_FOLDER}
    if "ledger" in given:
        raise InputError("An audit is not private, so no `ledger` can pay for it; leave that out.")
    with RunFolder(given["out"]).all_or_nothing() if "out" in given else nullcontext():
        from fedpriv.analysis.audit import audit as attack  # which loads torch

        return attack(given, inputs)
