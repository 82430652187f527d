"""The ClientApp that every simulation node runs."""

from collections.abc import Callable

import numpy as np
from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedpriv.federation.messages import from_record
from fedpriv.federation.shards import Shard, write_sum
from fedpriv.training.cohort import sum_updates
from fedpriv.training.layout import Layout
from fedpriv.training.recipe import Trainer


def create_client_app(find_trainer: Callable[[str], Trainer]) -> ClientApp:
    """Return an app that answers a shard of users with the sum of their clipped updates.

    `find_trainer` gets the server's description of the task.
    """
    app = ClientApp()

    @app.train()
    def train(message: Message, context: Context) -> Message:
        shard = Shard.from_record(message.content.config_records["shard"])
        arrays = from_record(message.content.array_records["arrays"])
        layout = Layout.of(arrays)
        total = sum_updates(
            find_trainer(shard.task),
            layout.flatten(arrays, np.float32),
            layout.sizes,
            shard.users,
            shard.recipe,
            weight_cap=shard.weight_cap,
            local_seed=shard.local_seed,
        )
        return Message(write_sum(total), reply_to=message)

    return app
