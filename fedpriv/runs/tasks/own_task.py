"""The family of users' own Tasks, given as an object or named by `--task module:name`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedpriv.durable import replace_file
from fedpriv.errors import InputError
from fedpriv.runs.config.functions import import_named
from fedpriv.runs.config.groups import ReadingSettings
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.public_ids import id_keys
from fedpriv.runs.store.run_store import RunStore
from fedpriv.runs.tasks.exporting import Exported, create_folder
from fedpriv.runs.tasks.family import (
    AnalysisUsers,
    Inputs,
    OnRows,
    StoredModel,
    TaskData,
    TaskFamily,
)
from fedpriv.runs.tasks.public_users import PublicUsers, TaskUsers

if TYPE_CHECKING:
    from torch import nn

    from fedpriv.training.task import Task


class OwnTaskFamily(TaskFamily):
    """The Task brings its model, its data and its evaluation, so there is little to set."""

    title = "your own Task"
    settings = frozenset({"task", "score_on"})

    def open_data(self, run: RunStore, inputs: Inputs, on_rows: OnRows) -> TaskData:
        task = _task_of(run.settings, inputs)
        if run.settings.holdout.score_on == "validation":
            task = task.scored_on_validation()
        if task.has_made_up_users:
            run.add_caveat("partition")
        return OwnTaskData(task)

    def can_validate(self, settings: Settings, inputs: Inputs) -> bool:
        return _task_of(settings, inputs).validate is not None

    def scoring_notes(self, settings: Settings) -> list[str]:
        if settings.holdout.score_on != "validation":
            return []
        return ["The scores are the task's `validate`; whoever it scores on is not protected."]

    def defaults(self, given: Mapping[str, Any], *, after_public: bool) -> dict[str, Any]:
        return {}

    def check_deployable(self, settings: Settings) -> None:
        """Accept any, since each device is given its own Task."""

    def describe_evaluation(self, settings: Settings) -> str:
        return f"what the server's task {settings.architecture.task} evaluates on"

    def load_model(self, folder: RunFolder) -> StoredModel:
        return _StoredWeights(folder)

    def analysis_users(
        self,
        folder: RunFolder,
        settings: Settings,
        given: Mapping[str, Any],
        on_rows: OnRows,
        *,
        nonprivate: bool,
    ) -> AnalysisUsers:
        if given.keys() & ReadingSettings.names():
            raise InputError(
                "This run trained your own Task; give it Task(public=...), not `data`."
            )
        stored = settings.architecture.task
        if (reference := given.get("task", stored)) is None:
            raise InputError(f"{folder.path} trained a Task from Python; name it with `task`.")
        task = load_task(reference)
        users = TaskUsers.of(task, task.data) if nonprivate else OwnTaskData(task).public_users()
        return AnalysisUsers(users, len(task.data), checked=reference == stored)


class OwnTaskData(TaskData):
    """The private and public users of a Task."""

    def __init__(self, task: "Task") -> None:
        self._task = task
        self.private_keys, self.has_public_users = id_keys(task.data), task.public is not None

    def private_task(self) -> "Task":
        return self._task

    def public_users(self) -> PublicUsers:
        if self._task.public is None:
            raise InputError("The task has no public users; give it some with Task(public=...).")
        return TaskUsers.of(self._task, self._task.public)


@dataclass(frozen=True)
class _StoredWeights:
    """The weights of a Task's run. The code that builds their model is never taken from a run."""

    folder: RunFolder

    @property
    def network(self) -> "nn.Module":
        raise InputError(
            f"{self.folder.path} trained your own Task, and holds its weights but no code. Give "
            "the task too, as in fedpriv.load(path, task=task)."
        )

    def suggest(self, text: str, count: int) -> list[tuple[str, float]]:
        raise InputError(
            "This run trained your own Task, so fedpriv does not know what its model takes. Call "
            "the model itself in Python, as in run.model(inputs)."
        )

    def export(self, out: Path) -> Exported:
        """Write the state dictionary."""
        weights = self.folder.model
        if not weights.is_file():
            raise InputError(f"{weights} is missing; `resume` the run, or restore it from a copy.")
        create_folder(out)
        replace_file(out / weights.name, weights.read_bytes())
        return Exported({"weights": weights.name})


def trained_model(task: "Task | str", folder: RunFolder) -> "nn.Module":
    """Return a new model of the task, with the weights that a run last saved."""
    from fedpriv.runs.store.first_state import new_model
    from fedpriv.runs.store.model_file import load_model

    model = new_model(_as_task(task), seed=0)  # which leaves the caller's generator as it was
    load_model(folder.model, model)
    return model.eval()


def _task_of(settings: Settings, inputs: Inputs) -> "Task":
    return _as_task(str(settings.architecture.task) if inputs.task is None else inputs.task)


def _as_task(task: "Task | str") -> "Task":
    from fedpriv.training.task import Task

    if isinstance(task, str):
        return load_task(task)
    if not isinstance(task, Task):
        raise InputError(f"The task is a {type(task).__name__}; build a fedpriv.Task.")
    return task


def load_task(reference: str) -> "Task":
    """Return the named Task, or what the named function returns. The module may be a .py file."""
    from fedpriv.training.task import Task

    try:
        found = import_named("task", reference)
        task = found() if callable(found) else found
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"`task` {reference} cannot be loaded: {error!r}. It must name a fedpriv.Task, or a "
            "function without arguments that returns one, in a module that imports from here."
        ) from error
    if not isinstance(task, Task):
        raise InputError(f"`task` {reference} gave a {type(task).__name__}, not a fedpriv.Task.")
    return task
