"""Opening a comparison: checking its plan and claiming its folder, before anything trains."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from fedpriv.errors import InputError
from fedpriv.runs.store.folder import RunFolder
from fedpriv.sweeps.extension import extended
from fedpriv.sweeps.folder import SweepFolder
from fedpriv.sweeps.plan import ComparisonPlan, Request
from fedpriv.sweeps.tuning import trial_count
from fedpriv.sweeps.word_pair_plan import has_word_pairs


@contextmanager
def open_sweep(asked: Request, folder: SweepFolder, *, resume: bool) -> Iterator[ComparisonPlan]:
    """Hold the folder for the block, and yield the plan to follow."""
    plan, existed = plan_for(asked, folder, resume=resume), folder.path.exists()
    with RunFolder(folder.path).claimed():
        if is_new := not folder.index.exists():
            folder.write_plan(plan)
        else:  # another command may have added to it just now
            plan = plan_for(asked, folder, resume=resume)
        try:
            yield plan
        except Exception:
            if is_new and not folder.has_begun():
                folder.discard(keep_folder=existed)
            raise


def plan_for(asked: Request, folder: SweepFolder, *, resume: bool) -> ComparisonPlan:
    """Return the plan that a command would follow in a folder. It writes nothing.

    A comparison in the folder is continued, with any further seeds, budgets and variants. With
    `resume` its settings need not be given again.
    """
    is_new = not folder.index.exists()
    if resume and is_new:
        raise InputError(f"`resume` needs a comparison's folder as `out`; {folder.path} is none.")
    if folder.path.is_dir() and is_new and not RunFolder(folder.path).is_empty():
        raise InputError(f"{folder.path} already holds files. Choose another `out`.")
    if is_new:
        plan = asked.begun()
    else:
        plan = extended(folder.read_plan(), asked, folder.path, resume=resume)
    for cell in plan.cells():
        if "ledger_cap" in cell.given and not cell.private:
            raise InputError(
                "No `ledger_cap` admits a run without noise; add --no-baseline, or in Python "
                "baseline=False."
            )
        if "init" not in cell.given:  # which settles some settings only when it is read
            cell.settings()
    trials = trial_count(plan)
    if is_new:
        return replace(plan, word_pairs=has_word_pairs(plan), default_trials=trials)
    if folder.lacks_part_of(plan):
        has_word_pairs(plan)  # refuses a variant that the table would not fit
    return plan
