"""One round of a strategy on plain arrays, for a caller that stores and resumes between rounds."""

from typing import Any

from flwr.app import ConfigRecord
from flwr.serverapp import Grid

from fedpriv.federation.messages import from_record, to_record
from fedpriv.federation.strategy import DPFedAvg
from fedpriv.training.layout import Arrays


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
