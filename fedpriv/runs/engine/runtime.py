"""Where a run's users train. `simulated` has them on workers, and `deploy` on devices."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from torch import nn

from fedpriv.federation.populations.population import OpenRound, Population
from fedpriv.privacy.clipping import Update
from fedpriv.privacy.mechanism import Secrets
from fedpriv.privacy.round import BeginRound, Round
from fedpriv.runs.config.constants import Constants
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.store.public_ids import Keys
from fedpriv.runs.tasks.family import TaskData
from fedpriv.training.hooks.spec import Hooks
from fedpriv.training.layout import Arrays
from fedpriv.training.task import Task

if TYPE_CHECKING:
    from flwr.serverapp import Grid


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What the users are to train."""

    settings: Settings
    task: Task
    model: nn.Module
    hooks: Hooks
    data: TaskData | None = None  # for nodes and devices that build the task themselves
    has_rounds_left: bool = True  # a finished run is opened only for its summary


class Clients(ABC):
    """A run's users, and the way to reach them."""

    users: int  # how many there are
    population: Population
    backend: str  # the name that the summary gives
    secrets_folder: Path  # for what must outlast a restart but never be shared
    keys: Keys | None = None  # of the users, if they are not those of the run's data
    begin_round: BeginRound = Round
    stops_on_divergence = True
    stops_without_updates = True  # by their noised count, in a run that has one

    @abstractmethod
    def user_sizes(self) -> Iterator[float]:
        """Yield each user's amount of data. It is called only if the total weight is needed."""

    @abstractmethod
    def connect(self) -> "Grid":
        """Return the grid, once it is known that its nodes can train."""

    def require_all_charged(self, steps: Mapping[str, int]) -> None:
        """Refuse a run that is known to have had more than these steps of each mechanism."""

    def can_continue(self, secrets: Secrets) -> bool:
        """Say whether a mechanism's history can go on. If not, the run begins another."""
        return True

    def expect(self, constants: Constants, rounds: int) -> None:
        """Learn a private run's constants and how many rounds it has left, before `connect`."""

    def offer(self, arrays: Arrays) -> None:
        """Make a model available to the users: before each charge, and after the last round."""

    def order_digest(self) -> str:
        """Return what tells whether the users have kept their keys, or "" if they always do."""
        return ""

    def observe(self, opened: OpenRound, average: Update) -> None:
        """Look at a finished round, secrets and all. Only an audit does."""


class Runtime(ABC):
    """A place to train in."""

    @abstractmethod
    def prepare(self, workload: Workload) -> Clients:
        """Return the users, refusing a workload that would fail here. Nothing is charged yet."""
