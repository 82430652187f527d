"""What a task family must say and do. `own_task` is the smallest, and `text` has two more.

A family is a kind of model with its kind of data. Runs, reports and comparisons ask it, and never
test which one it is. Its module must import quickly, so it loads torch only inside its methods.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from fedpriv.errors import InputError
from fedpriv.labelled_lines import Row
from fedpriv.runs.config.settings import IN_MEMORY, Settings
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.manifest import Manifest
from fedpriv.runs.store.public_ids import NO_KEYS, Keys
from fedpriv.runs.store.run_store import RunStore
from fedpriv.runs.tasks.exporting import Exported
from fedpriv.runs.tasks.public_users import PublicUsers
from fedpriv.runs.tasks.survey import Survey

if TYPE_CHECKING:
    from torch import nn

    from fedpriv.training.task import Task

OnRows = Callable[[int], None]  # is told how many rows have been read so far


@dataclass(frozen=True, kw_only=True)
class Metric:
    """How a score is shown and compared."""

    title: str  # in tables and on axes
    label: str  # within a line
    is_fraction: bool = False  # and so shown as a percentage
    higher_is_better: bool = True
    is_baseline: bool = False  # the score of a trivial guess, not of the model
    in_summary: bool = False  # it is a key of its own in every run's summary
    # Users' own Tasks have scores of this name too, so all this holds only beside that other score.
    beside: str | None = None


@dataclass(frozen=True)
class Inputs:
    """What a Python caller gave that no setting can hold."""

    task: "Task | None" = None
    dataset: Any = None  # a datasets.Dataset, in the place of the `data` setting
    test_dataset: Any = None  # and one in the place of `test_data`

    @property
    def has_task_object(self) -> bool:
        """Whether the caller gave a Task itself, rather than its name."""
        return self.task is not None


class TaskData(ABC):
    """The users of one run."""

    # The keys of everyone who is not public, whether they train or are scored on.
    private_keys: Keys = NO_KEYS
    has_public_users: bool = False

    @abstractmethod
    def private_task(self) -> "Task":
        """Return the task on the users whom the run protects."""

    def public_users(self) -> PublicUsers:
        """Return the users who need no protection, or say how to give some."""
        raise InputError("This kind of task has no public users; leave out the public settings.")

    def protected_by(self, earlier: Manifest) -> Keys | None:
        """Return the keys of an earlier run's private users, or None if they cannot be found."""
        return None

    def check_devices(self, enrolled: Keys) -> None:
        """Refuse, or disclose, enrolled users whom the server also scores on."""

    def model_files(self) -> dict[str, bytes]:
        """Return the run folder's files that `load_model` reads, but for run.json and the weights.

        With them a run that has no folder can still predict and export.
        """
        return {}

    def describe_for_nodes(self) -> Any:
        """Return the JSON from which the family's `task_on_node` finds these users again."""
        return None

    def describe_for_devices(self) -> str:
        """Return what a device needs to know of the model, or "" if it brings its own Task."""
        return ""


class StoredModel(Protocol):
    """A run's last saved model, which needs no training data."""

    @property
    def network(self) -> "nn.Module":
        """The model itself, in eval mode."""

    def suggest(self, text: str, count: int) -> list[tuple[str, float]]:
        """Return the likeliest answers to `text`, or to the image there, with probabilities."""

    def export(self, out: Path) -> Exported:
        """Create the folder, and write the model into it."""


@dataclass(frozen=True)
class AnalysisUsers:
    """The users that `fedpriv analyze` measures on, and how they relate to the run's own."""

    users: PublicUsers
    private_users: int | None  # how many a private run on the run's data would have
    overlaps: bool = False  # with the users whom the run protects
    checked: bool = True  # whether that could be found out


class TaskFamily(ABC):
    """A kind of task. A subclass needs a title, a preset that selects it, and `open_data`."""

    title: ClassVar[str]  # within a sentence, such as "the LSTM"
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}  # flat settings, by the preset's name
    # The settings with Trait.OF_TASK that it reads. Any other is refused, and so never ignored.
    settings: ClassVar[frozenset[str]] = frozenset({"preset"})
    metrics: ClassVar[Mapping[str, Metric]] = {}  # by the score's name, the main one first
    work_unit: ClassVar[str] = "Passes over a user's data, at most"  # as `work_per_user` counts
    has_secret_phrases: ClassVar[bool] = False  # whether an audit can plant phrases in its data
    predicts_words: ClassVar[bool] = False  # whole ones, so that a word-pair table is a baseline

    @abstractmethod
    def open_data(self, run: RunStore, inputs: Inputs, on_rows: OnRows) -> TaskData:
        """Return the run's users. Whatever is learnt from them must be charged to its ledger."""

    def survey(self, settings: Settings, on_rows: OnRows) -> Survey:
        """Return exact facts about the data, and about what a run would use of them."""
        raise InputError(f"'fedpriv data' cannot show the data of {self.title}.")

    # Settings

    def defaults(self, given: Mapping[str, Any], *, after_public: bool) -> dict[str, Any]:
        """Return the settings that lie under the user's own.

        `after_public` says that `init` names a model that has learnt from public data.
        """
        preset = given.get("preset", self.default_preset(given))
        return {"preset": preset, **self.presets[preset]}

    def default_preset(self, given: Mapping[str, Any]) -> str:
        """Return the preset of a run that names none."""
        return next(iter(self.presets))

    def check(self, settings: Settings) -> None:
        """Refuse settings that this family cannot train with, before any data are read."""

    def comparison_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings that lie under the user's own where FedAvg and FedSGD are compared.

        A comparison stores them when it begins, as it does the `tuned_values`.
        """
        return {}

    def tuned_values(self, given: Mapping[str, Any], *, private: bool) -> dict[str, Any] | None:
        """Return learning rates and a clip norm that were tuned beforehand for that comparison."""
        return None

    def fits_one_batch(self, settings: Settings) -> bool:
        """Say whether all that any user trains on is known to fit in one batch."""
        return False

    def can_validate(self, settings: Settings, inputs: Inputs) -> bool:
        """Say whether tuning can be scored on other data than the results, with `score_on`."""
        return "score_on" in self.settings

    # Nodes and devices

    def task_on_node(self, description: Any, settings: Settings) -> "Task":
        """Return the private task again, in a node that Flower's engine has started."""
        raise InputError(f"'flwr run' cannot train {self.title}; use 'fedpriv simulate'.")

    def check_deployable(self, settings: Settings) -> None:
        """Refuse a run that devices could not train."""
        raise InputError(f"Devices cannot train {self.title}; give both sides a `task`.")

    def describe_evaluation(self, settings: Settings) -> str:
        """Name the data that the server scores the model on."""
        return "the server's own data"

    # Results

    def load_model(self, folder: RunFolder) -> StoredModel:
        """Return the model that a run last saved."""
        raise InputError(f"{folder.path} trained {self.title}; give a built-in model's run.")

    def licence_notices(self, folder: RunFolder) -> list[str]:
        """Return the notices that must go with a run's exported model."""
        return []

    def describe_training_data(self, settings: Settings) -> str:
        """Return what each user contributed, as in "trained on ... of 100 users"."""
        return "the data"

    def describe_source(self, settings: Settings) -> str:
        """Return where a simulation read its users, without the folders of any files."""
        if "data" not in self.settings:
            return "a Task of the researcher's own"
        if not settings.reading.data:
            return "the Chit-Chat corpus"
        first, *others = settings.reading.data
        if others:  # whose names may be users' ids
            return f"{len(others) + 1:,} files"
        return "a data set in memory" if first == IN_MEMORY else Path(first).name

    def work_per_user(self, settings: Settings) -> int:
        """Return the most that one user computes in a round, in `work_unit`."""
        training = settings.training
        return training.local_epochs if training.algorithm == "fedavg" else 1

    def remarks(self, settings: Settings, summary: Mapping[str, Any]) -> list[str]:
        """Return advice for the end of a run."""
        return []

    def scoring_notes(self, settings: Settings) -> list[str]:
        """Return what a reader must know of the data that a run was scored on."""
        return []

    def closing_rows(self, summary: Mapping[str, Any], folder: RunFolder) -> list[Row]:
        """Return further labelled lines for the text that ends a run."""
        return []

    def analysis_users(
        self,
        folder: RunFolder,
        settings: Settings,
        given: Mapping[str, Any],
        on_rows: OnRows,
        *,
        nonprivate: bool,
    ) -> AnalysisUsers:
        """Return the users of the `given` data, or else the run's public or private ones."""
        raise InputError(f"'fedpriv analyze' cannot measure {self.title}.")
