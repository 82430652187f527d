"""Opening a comparison: checking its plan and claiming its folder, before anything trains."""

from collections.abc import Iterator
from contextlib import contextmanager

from fedpriv.errors import InputError
from fedpriv.runs.config import complete
from fedpriv.runs.folder import RunFolder
from fedpriv.sweeps.folder import SweepFolder
from fedpriv.sweeps.plan import Plan, read_plan
from fedpriv.sweeps.tuning import trial_count


@contextmanager
def open_sweep(plan: Plan, folder: SweepFolder, *, resume: bool) -> Iterator[Plan]:
    """Hold the folder for the block, and yield the plan to follow.

    A folder with the same plan is continued. With `resume` the plan need not be given again.
    """
    if resume and not folder.index.is_file():
        raise InputError(f"`resume` needs a comparison's folder as `out`; {folder.path} is none.")
    place, existed = RunFolder(folder.path), folder.path.exists()
    if folder.path.is_dir() and not folder.index.exists() and not place.is_empty():
        raise InputError(f"{folder.path} already holds files. Choose another `out`.")
    if folder.index.exists():
        stored = folder.read_plan()
        if plan != stored and not (resume and plan == read_plan(None, {})[0]):
            raise InputError(
                f"{folder.path} holds a comparison with other settings. Continue that with "
                "`resume` and no other setting, or choose another `out`."
            )
        plan = stored
    for cell in plan.cells():
        if "ledger_cap" in cell.given and not cell.private:
            raise InputError("No `ledger_cap` admits a run without noise; add --no-baseline.")
        if "init" not in cell.given:  # which settles some settings only when it is read
            complete(cell.given, own_task="task" in cell.given)
    trial_count(plan)
    with place.claimed():
        if is_new := not folder.index.exists():
            folder.write_plan(plan)
        try:
            yield plan
        except Exception:
            if is_new and not folder.has_begun():
                folder.discard(keep_folder=existed)
            raise
