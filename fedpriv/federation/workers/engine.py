"""Running under Flower's own simulation engine, as `flwr run` does."""

import os
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedpriv.federation.workers.offline import offline_environment, worker_environment
from fedpriv.training.recipe import HealthCheck, Train, Trainer


@dataclass(frozen=True)
class EngineNodes:
    """The nodes that Flower has started. They build their trainer from the task's description."""

    flower_grid: Grid

    def grid(self, trainer: Trainer, health_check: HealthCheck | None = None) -> Grid:
        """Return Flower's grid."""
        return self.flower_grid

    def isolated(self, trainer: Trainer) -> Train:
        """Return the trainer's own `update`, since these nodes answer nothing but rounds."""
        return trainer.update


def create_server_app(run: Callable[[Grid, Mapping[str, Any]], None]) -> ServerApp:
    """Return an app that calls `run` with Flower's grid and run configuration."""
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        run(grid, context.run_config)

    return app


def in_engine() -> bool:
    """Say whether this is the process that Flower starts for one simulation."""
    return sys.argv[0].endswith("flwr-simulation")


@cache
def keep_engine_offline() -> "tempfile.TemporaryDirectory[str]":
    """Prepare this process for the Ray that Flower starts after it has loaded the ClientApp."""
    home = tempfile.TemporaryDirectory(prefix="fedpriv")  # the cache keeps it until exit
    os.environ.update(offline_environment(Path(home.name)) | worker_environment())
    # Otherwise Ray joins whichever cluster was last started here, and hangs if that has gone.
    os.environ["RAY_ADDRESS"] = "local"
    return home
