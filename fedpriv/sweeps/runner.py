"""Making or continuing one run of a comparison, on the workers that all of them share."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import numpy as np

from fedpriv.federation.workers.launch import Workers
from fedpriv.reports.runs import StoredRun
from fedpriv.runs.config.settings import PATH_SETTINGS, Settings
from fedpriv.runs.engine.private_rounds import DivergenceError
from fedpriv.runs.engine.runtime import Runtime
from fedpriv.runs.engine.simulated import workers_for
from fedpriv.runs.opening import open_run
from fedpriv.runs.output.progress import Display, format_scores
from fedpriv.runs.simulation import inputs_for
from fedpriv.runs.store.checkpoint import Checkpoint
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.run_store import RunStore
from fedpriv.runs.tasks.family import Inputs
from fedpriv.runs.train import train
from fedpriv.sweeps.plan import ComparisonPlan, Values

_NEED_FILES = ("ledger", "ledger_cap", "snapshot_every")


@dataclass(frozen=True, kw_only=True)
class Runner:
    """What the runs and the tuning trials of a comparison have in common."""

    transient: Values  # the settings that are not stored, such as the number of workers
    inputs: Inputs
    has_task_object: bool
    workers: Workers
    display: Display

    def open(self, given: Values) -> AbstractContextManager[RunStore]:
        """Open the run that these settings describe."""
        return open_run(given, own_task=self.has_task_object)

    def open_unrecorded(self, given: Values) -> AbstractContextManager[RunStore]:
        """Open a run that must release nothing: it has no folder, ledger or private vocabulary."""
        kept = {name: value for name, value in given.items() if name not in _NEED_FILES}
        if kept.get("vocabulary") == "private":
            kept.pop("vocabulary_epsilon", None)
            kept["vocabulary"] = "public"
        where = self.transient.keys() & {"device", "backend"}
        return self.open(kept | {name: self.transient[name] for name in where})

    def inputs_of(self, run: RunStore) -> Inputs:
        """Return the objects that a run trains with."""
        return inputs_for(run.settings, self.inputs)

    def run(
        self,
        folder: RunFolder,
        given: Values,
        heading: str,
        label: str,
        runtime: Runtime | None = None,
    ) -> StoredRun:
        """Return a finished run, making or continuing it if need be."""
        earlier = folder.summary.exists()
        if not earlier and _has_diverged(folder):
            raise DivergenceError(f"{folder.path} has diverged.")
        if not earlier:
            self.display.heading = heading
            where = {"out": str(folder.path), "resume": folder.path.exists()}
            with self.open(given | self.transient | where) as run:
                train(run, self.inputs_of(run), runtime, self.display, self.workers)
        else:
            self._reopen(folder, given)
        stored = StoredRun.read(folder)
        outcome = "finished earlier" if earlier else format_scores(stored.scores, most=1)
        self.display.announce(f"{heading}  {label}: {stored.guarantee}  {outcome}".rstrip())
        return stored

    def _reopen(self, folder: RunFolder, given: Values) -> None:
        """Check that a finished run's shared ledger still has it, and note any new paths."""
        paths = {name: given[name] for name in PATH_SETTINGS if name in given}
        with self.open(paths | {"out": str(folder.path), "resume": True}) as run:
            len(run.ledger)  # opening it makes the check
            run.keep_new_paths()


def _has_diverged(folder: RunFolder) -> bool:
    """Say whether an unfinished run's model is not finite, so that no user could train it."""
    if not folder.checkpoint.exists():
        return False
    arrays = Checkpoint.load(folder.checkpoint).arrays.values()
    return not all(np.isfinite(array).all() for array in arrays)


@contextmanager
def open_runner(plan: ComparisonPlan, transient: Values, inputs: Inputs) -> Iterator[Runner]:
    """Hold the workers and the display for the block."""
    running = Settings.from_flat(transient).running
    with Display(running.quiet) as display, workers_for(running) as workers:
        yield Runner(
            transient=transient,
            inputs=inputs,
            has_task_object=plan.has_task_object,
            workers=workers,
            display=display,
        )
