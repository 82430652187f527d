"""The next-word simulation as the two apps that `flwr run` loads."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fedpriv.data.prepare import cache_folder
from fedpriv.errors import printable
from fedpriv.federation.client import create_client_app
from fedpriv.federation.workers.engine import (
    EngineNodes,
    create_server_app,
    in_engine,
    keep_engine_offline,
)
from fedpriv.runs.config.layers import gather
from fedpriv.runs.engine.simulated import Simulation, described_trainer, refuse_functions_on_nodes
from fedpriv.runs.opening import open_run
from fedpriv.runs.output.closing import closing_summary
from fedpriv.runs.store.folder import new_folder_name
from fedpriv.runs.train import train

if TYPE_CHECKING:
    from flwr.clientapp import ClientApp
    from flwr.serverapp import Grid, ServerApp


def server_app() -> "ServerApp":
    """Return the app that runs `fedpriv simulate` on Flower's nodes."""
    return create_server_app(_simulate)


def client_app() -> "ClientApp":
    """Return the app that trains the users whom the server names."""
    if in_engine():
        os.environ["FEDPRIV_CACHE"] = str(cache_folder())  # before the home folder moves
        keep_engine_offline()
    return create_client_app(lambda description, _: described_trainer(description))


def _simulate(grid: "Grid", run_config: Mapping[str, Any]) -> None:
    if not in_engine():
        raise RuntimeError(
            "This app is a simulation: it tells its nodes who was sampled and trusts their sums. "
            "With real devices, use 'fedpriv deploy'."
        )
    flags = {name: value for name, value in run_config.items() if value != ""}
    given = gather(flags.pop("config", None), flags)
    if not given.get("resume"):
        given.setdefault("out", new_folder_name())
    with open_run(given, own_task=False) as run:
        refuse_functions_on_nodes(run.settings.training)
        finished = train(run, runtime=Simulation(EngineNodes(grid)))
        print(printable(closing_summary(finished)))
