"""One round on plain arrays, for a caller that stores and resumes between rounds."""

from typing import Any

import numpy as np
from flwr.app import ConfigRecord
from flwr.serverapp import Grid

from fedpriv.federation.messages import from_record, to_record
from fedpriv.federation.populations.population import OpenRound, Population
from fedpriv.federation.strategy import DPFedAvg
from fedpriv.privacy.clipping import Update
from fedpriv.privacy.round import Round, RoundParameters
from fedpriv.training.layout import Arrays, Layout


def train_round(
    strategy: DPFedAvg, grid: Grid, number: int, arrays: Arrays
) -> tuple[Arrays, dict[str, Any]]:
    """Return the next model, and the non-private diagnostics if the strategy makes any."""
    messages = strategy.configure_train(number, to_record(arrays), ConfigRecord(), grid)
    replies = grid.send_and_receive(messages)
    strategy.guarantee()  # the result is cached, so the accountant works while the nodes do
    record, metrics = strategy.aggregate_train(number, replies)
    diagnostics = {name: v for name, v in metrics.items() if name.startswith("nonprivate_")}
    return from_record(record), diagnostics


def uncharged_average(
    mechanism: RoundParameters,
    population: Population,
    grid: Grid,
    number: int,
    arrays: Arrays,
    weight_cap: float | None,
) -> Update:
    """Return a cohort's average update, which no ledger hears of: the users must be public."""
    layout = Layout.of(arrays)
    # No charge has a negative position, so a seed gives these rounds streams of their own.
    cohort = Round(mechanism, lambda _: -number, population.count(grid), layout.sizes)
    opened = OpenRound(
        private=cohort,
        grid=grid,
        arrays=to_record(arrays),
        config=ConfigRecord({"server-round": number}),
        layout=layout,
        start=layout.flatten(arrays, np.float32),
        weight_cap=weight_cap,
    )
    population.collect(opened, grid.send_and_receive(population.instruct(opened)))
    return cohort.finish()
