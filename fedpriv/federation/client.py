"""The ClientApp that every simulation node and every device runs."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedpriv.federation.devices import write_update
from fedpriv.federation.messages import from_record
from fedpriv.federation.shards import Shard, write_sum
from fedpriv.privacy.clipping import ClippedSum, user_weight
from fedpriv.training.cohort import sum_updates
from fedpriv.training.layout import Layout
from fedpriv.training.recipe import Trainer


class Owner(Protocol):
    """The side of a device that the server never sees."""

    def admit(self, ftrl: dict[str, Any]) -> None:
        """Durably record a step of DP-FTRL, or raise if it would break its limits."""

    def tell(self, text: str) -> None:
        """Write to the device's own log."""


def create_client_app(
    find_trainer: Callable[[str], Trainer], owner: Owner | None = None
) -> ClientApp:
    """Return an app that trains the users of a shard and clips their updates.

    `find_trainer` gets the server's description of the task. A simulation node answers with its
    sum. A device, which has an `owner`, answers with its one update or with nothing.
    """
    app = ClientApp()

    @app.train()
    def train(message: Message, context: Context) -> Message:
        if owner is None:
            shard = Shard.from_record(message.content.config_records["shard"])
            total = _train(find_trainer(shard.task), message, shard, shard.users, shard.weight_cap)
            return Message(write_sum(total), reply_to=message)
        label = f"Round {message.metadata.group_id}"
        try:
            content = _own_update(find_trainer, message, owner)
            owner.tell(f"{label}: sending the clipped update")
        except Exception as error:  # Flower would send its text to the server
            owner.tell(f"{label}: sending nothing. {error or repr(error)}")
            content = RecordDict()
        return Message(content, reply_to=message)

    return app


def _own_update(
    find_trainer: Callable[[str], Trainer], message: Message, owner: Owner
) -> RecordDict:
    records = message.content.config_records
    if "ftrl" in records:
        owner.admit(dict(records["ftrl"]))
    shard = Shard.from_record(records["shard"])
    trainer = find_trainer(shard.task)
    total = _train(trainer, message, shard, [0], None)
    if not total.nonprivate_users:
        raise ValueError("Training gave no finite update; check the data and the server's model.")
    return write_update(total, user_weight(trainer.examples(0), shard.weight_cap))


def _train(
    trainer: Trainer, message: Message, shard: Shard, users: list[int], weight_cap: float | None
) -> ClippedSum:
    arrays = from_record(message.content.array_records["arrays"])
    layout = Layout.of(arrays)
    start = layout.flatten(arrays, np.float32)
    return sum_updates(
        trainer,
        start,
        layout.sizes,
        users,
        shard.recipe,
        weight_cap=weight_cap,
        local_seed=shard.local_seed,
    )
