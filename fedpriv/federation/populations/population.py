"""How the server reaches its users."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp import Grid
from numpy.typing import NDArray

from fedpriv.federation.messages import view_record
from fedpriv.privacy.round import Round
from fedpriv.training.layout import Layout


@dataclass(frozen=True, kw_only=True)
class OpenRound:
    """A round that has been charged and sampled, and awaits its replies."""

    round: Round
    cohort: NDArray[np.intp]  # the users' positions in the population
    grid: Grid
    arrays: ArrayRecord
    config: ConfigRecord
    layout: Layout
    weight_cap: float | None

    @cached_property
    def start(self) -> NDArray[Any]:
        """The model as a float64 vector."""
        return self.layout.flatten(view_record(self.arrays), np.float64)


class Population(Protocol):
    """The server chooses one; no reply can change how replies are read."""

    def count(self, grid: Grid) -> int:
        """Return how many users this round samples from."""

    def user_keys(self) -> NDArray[np.uint64]:
        """Return the lasting key of each user whom `count` has just counted."""

    def online(self, grid: Grid, number: int) -> tuple[NDArray[np.intp], NDArray[np.uint64]]:
        """In the place of `count`, return the users who are online, and their lasting keys."""

    def instruct(self, opened: OpenRound) -> list[Message]:
        """Return the messages that ask the cohort to train."""

    def collect(self, opened: OpenRound, replies: Iterable[Message]) -> None:
        """Add each sampled user's update to the round's sum, at most once."""
