"""The server's side of one round: from the charge to the noised average.

Simulations, deployments and the Flower strategies all go through it.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp import Grid
from numpy.typing import NDArray

from fedpriv.errors import InputError
from fedpriv.federation.messages import to_record, view_record
from fedpriv.federation.populations.population import OpenRound, Population
from fedpriv.federation.secret_store import SecretStore
from fedpriv.privacy.clipping import Update
from fedpriv.privacy.mechanism import Candidates, Mechanism
from fedpriv.privacy.parameters import RoundParameters
from fedpriv.privacy.release import Charger
from fedpriv.privacy.round import BeginRound, Round
from fedpriv.training.layout import Arrays, Layout


@dataclass(frozen=True, kw_only=True)
class Server:
    """Joins a mechanism to a population of users."""

    mechanism: Mechanism
    population: Population
    users_per_round: float
    weight_cap: float | None
    charge: Charger
    secrets: SecretStore = field(default_factory=SecretStore)
    begin_round: BeginRound = Round

    def open_round(
        self, parameters: RoundParameters, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> OpenRound:
        """Wait for a node, charge the round, and choose its cohort. Nothing is sent yet."""
        values = view_record(arrays)
        layout = Layout.of(values)
        if not layout.shapes:
            raise InputError("The model has no floating-point array, so nothing can be trained.")
        users, candidates = self._candidates(grid, int(str(config["server-round"])))
        secrets = self.secrets.current
        charged = self.begin_round(
            self.mechanism, parameters, self.charge, candidates, layout.sizes, secrets
        )
        self.secrets.save()
        return OpenRound(
            round=charged,
            cohort=users[charged.cohort],
            grid=grid,
            arrays=arrays,
            config=config,
            layout=layout,
            weight_cap=self.weight_cap,
        )

    def start_round(
        self, parameters: RoundParameters, number: int, arrays: Arrays, grid: Grid
    ) -> tuple[OpenRound, Iterable[Message]]:
        """Open a round on plain arrays and send its messages. The replies arrive as they come."""
        config = ConfigRecord({"server-round": number})
        opened = self.open_round(parameters, to_record(arrays), config, grid)
        return opened, grid.send_and_receive(self.population.instruct(opened))

    def close_round(self, opened: OpenRound, replies: Iterable[Message]) -> Update:
        """Return the noised average, whatever the replies are."""
        self.population.collect(opened, replies)
        return opened.round.finish()

    def _candidates(self, grid: Grid, number: int) -> tuple[NDArray[np.intp], Candidates]:
        """Return the users that the cohort may be chosen from, and what the mechanism sees."""
        keys: NDArray[np.uint64] | None
        if self.mechanism.takes_whoever_is_online:
            users, keys = self.population.online(grid, number)
        else:
            users = np.arange(self.population.count(grid))
            keys = self.population.user_keys() if self.mechanism.samples_by_key else None
        return users, Candidates(count=len(users), users_per_round=self.users_per_round, keys=keys)
