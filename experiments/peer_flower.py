"""The workload on stock Flower: its engine, a node a user, and its fixed-clipping DP wrapper.

Clients clip, which spreads that work over the cores, and each takes one core, not the default two.
"""

import logging
import os
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from experiments import workload
from fedpriv.federation.workers.offline import offline_environment

local_model = cache(workload.new_model)


def simulate(home: str) -> None:
    # Flower and Ray read their settings from the environment when they are imported.
    from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
    from flwr.clientapp import ClientApp
    from flwr.clientapp.mod import fixedclipping_mod
    from flwr.serverapp import ServerApp, strategy
    from flwr.simulation import run_simulation

    arguments, stopwatch = workload.peer_arguments(), workload.Stopwatch()
    client, server = ClientApp(mods=[fixedclipping_mod]), ServerApp()

    @client.train()
    def train(message: Message, context: Context) -> Message:
        from experiments.peer_flower import local_model  # the worker's own, kept between users

        model = local_model()
        model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
        workload.train_user(model, int(context.node_config["partition-id"]), arguments.algorithm)
        arrays, metrics = ArrayRecord(model.state_dict()), MetricRecord({"num-examples": 1})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    @server.main()
    def run(grid: Any, context: Context) -> None:
        for users, rounds in [(workload.WARM_UP_USERS, 1), (arguments.users, arguments.rounds)]:
            averaging = strategy.FedAvg(1e-9, 0.0, min_train_nodes=users)
            noise = workload.NOISE_STD * users / workload.CLIP_NORM
            result = strategy.DifferentialPrivacyClientSideFixedClipping(
                averaging, noise, workload.CLIP_NORM, users
            ).start(
                grid,
                ArrayRecord(workload.new_model().state_dict()),
                rounds,
                evaluate_fn=lambda number, _: stopwatch.round_ended() if number else None,
            )
            if len(result.train_metrics_clientapp) != rounds:
                raise RuntimeError("Flower skipped a round, so its time means nothing.")
        stopwatch.report(arguments.users)

    logging.getLogger("flwr").setLevel(logging.ERROR)
    ray = {
        "address": "local",
        "num_cpus": arguments.workers,
        "log_to_driver": False,
        "_temp_dir": home,
    }
    backend: Any = {"init_args": ray, "client_resources": {"num_cpus": 1, "num_gpus": 0.0}}
    run_simulation(server, client, arguments.users, backend_config=backend)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(offline_environment(Path(folder)))
        simulate(folder)
