"""Opening a comparison: checking its plan and claiming its folder, before anything trains."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from fedpriv.errors import InputError
from fedpriv.runs.config.settings import PATH_SETTINGS
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.moves import moved_paths
from fedpriv.sweeps.folder import SweepFolder
from fedpriv.sweeps.plan import ComparisonPlan, read_plan
from fedpriv.sweeps.tuning import trial_count
from fedpriv.sweeps.word_pair_plan import has_word_pairs


@contextmanager
def open_sweep(
    plan: ComparisonPlan, folder: SweepFolder, *, resume: bool
) -> Iterator[ComparisonPlan]:
    """Hold the folder for the block, and yield the plan to follow.

    A folder with the same plan is continued. With `resume` the plan need not be given again.
    """
    if resume and not folder.index.is_file():
        raise InputError(f"`resume` needs a comparison's folder as `out`; {folder.path} is none.")
    place, existed = RunFolder(folder.path), folder.path.exists()
    if folder.path.is_dir() and not folder.index.exists() and not place.is_empty():
        raise InputError(f"{folder.path} already holds files. Choose another `out`.")
    if folder.index.exists():
        stored = _relocated(folder.read_plan(), plan)
        if stored.has_task_object and not plan.has_task_object:
            raise InputError(
                f"{folder.path} compares runs of a Task from Python; continue it with "
                "fedpriv.compare and that Task, or choose another `out`."
            )
        if plan.word_pairs is None:  # so a comparison that began without the table stays without
            plan = replace(plan, word_pairs=stored.word_pairs)
        if plan != stored and not (resume and _adds_nothing(plan, stored)):
            raise InputError(
                f"{folder.path} holds a comparison with other settings. Continue that with "
                "`resume` and no other setting but new paths, or choose another `out`."
            )
        plan = stored
    for cell in plan.cells():
        if "ledger_cap" in cell.given and not cell.private:
            raise InputError(
                "No `ledger_cap` admits a run without noise; add --no-baseline, or in Python "
                "baseline=False."
            )
        if "init" not in cell.given:  # which settles some settings only when it is read
            cell.settings()
    trial_count(plan)
    if not folder.index.exists():
        plan = replace(plan, word_pairs=has_word_pairs(plan))
    with place.claimed():
        if is_new := not folder.index.exists():
            folder.write_plan(plan)
        try:
            yield plan
        except Exception:
            if is_new and not folder.has_begun():
                folder.discard(keep_folder=existed)
            raise


def _relocated(stored: ComparisonPlan, given: ComparisonPlan) -> ComparisonPlan:
    """Return the stored plan, with the paths of whatever has moved since."""
    variants = {
        name: changes | moved_paths(changes, given.variants.get(name, {}))
        for name, changes in stored.variants.items()
    }
    shared = stored.shared | moved_paths(stored.shared, given.shared)
    return replace(stored, shared=shared, variants=variants)


def _adds_nothing(given: ComparisonPlan, stored: ComparisonPlan) -> bool:
    """Say whether a plan is the default one, but for paths that the stored plan has too."""
    rest = {
        name: value
        for name, value in given.shared.items()
        if name not in PATH_SETTINGS or stored.shared.get(name) != value
    }
    default = replace(
        read_plan(None, {})[0], has_task_object=stored.has_task_object, word_pairs=stored.word_pairs
    )
    return replace(given, shared=rest) == default
