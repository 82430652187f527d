"""DP-FTRL as the same strategy, with cohorts drawn from whoever is available."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from flwr.serverapp import Grid

from fedpriv.federation.populations.population import Roster
from fedpriv.federation.strategy import DPFedAvg
from fedpriv.privacy.blt import BltRound, History, Limits
from fedpriv.privacy.round import Charger, Round


class DPFTRL(DPFedAvg):
    """Takes DPFedAvg's arguments too. `store` must put the history on disk, if it is to last."""

    def __init__(
        self,
        *,
        limits: Limits,
        history: History,
        store: Callable[[History], None],
        _population: Roster,
        **arguments: Any,
    ) -> None:
        super().__init__(_population=_population, **arguments)
        self._roster, self._limits, self._history, self._store = _population, limits, history, store
        self._size = math.ceil(arguments["users_per_round"])

    def costs(self, rounds: int) -> Counter[tuple[float, ...]]:
        """Return what the next rounds will be charged."""
        influence = self._limits.influence(self._history.step, rounds).tolist()
        return Counter((1.0, self.mechanism.noise_multiplier / one) for one in influence)

    def _open_round(self, number: int, grid: Grid, charge: Charger, sizes: Sequence[int]) -> Round:
        users, keys = self._roster.available(grid, number)
        opened = BltRound(
            self.mechanism,
            charge,
            sizes,
            limits=self._limits,
            history=self._history,
            candidates=keys,
            size=self._size,
            store=self._store,
        )
        opened.cohort = users[opened.cohort]
        return opened
