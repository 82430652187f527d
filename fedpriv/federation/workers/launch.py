"""Choosing where a simulation's nodes run."""

import math
import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from flwr.serverapp import Grid

from fedpriv.federation.workers.grids import InProcessGrid
from fedpriv.training.recipe import HealthCheck, Train, Trainer

if TYPE_CHECKING:
    from fedpriv.federation.workers.ray_grid import RayGrid


def usable_cores() -> int:
    """Return the cores that this process may use, under its affinity and its container's quota."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


class Nodes(Protocol):
    """Whatever hosts a simulation's users."""

    def grid(self, trainer: Trainer, health_check: HealthCheck | None = None) -> Grid:
        """Return a grid whose nodes train as this trainer does."""

    def isolated(self, trainer: Trainer) -> Train:
        """Return the trainer's `update`, outside this process where that is possible."""


class Workers(ExitStack):
    """This process for 0 workers, or else Ray actors: by default one a core or GPU.

    They start when first needed, and serve one run after another until the block ends. They are
    on a cluster if `ray_address`, the caller's own `ray.init` or RAY_ADDRESS names one.
    """

    def __init__(
        self, workers: int | None, device: str = "cpu", ray_address: str | None = None
    ) -> None:
        super().__init__()
        self._workers, self._gpus, self._address = workers, device == "cuda", ray_address
        self._grid: RayGrid | None = None

    def grid(self, trainer: Trainer, health_check: HealthCheck | None = None) -> Grid:
        """Return a grid whose nodes all hold this trainer, and no earlier one."""
        if self._workers == 0:
            return InProcessGrid(trainer)
        return self._loaded_grid(trainer, health_check)

    def isolated(self, trainer: Trainer) -> Train:
        """Return the trainer's `update`, on a worker if there are any, whom a crash then hits."""
        return trainer.update if self._workers == 0 else self._loaded_grid(trainer, None).update

    def _loaded_grid(self, trainer: Trainer, health_check: HealthCheck | None) -> "RayGrid":
        from fedpriv.federation.workers.ray_grid import ray_grid
        from fedpriv.federation.workers.ray_runtime import find_cluster
        from fedpriv.federation.workers.shipping import pack

        cluster = find_cluster(self._address)
        remote = cluster is not None
        if self._gpus and not remote:
            from fedpriv.training.on_device import require_gpu  # which needs torch

            require_gpu()
        packed = pack(trainer, health_check if remote else None, portable=remote)
        if self._grid is None:
            workers = self._workers or (None if remote or self._gpus else usable_cores())
            self._grid = self.enter_context(ray_grid(workers, self._gpus, cluster))
        self._grid.load(packed)
        return self._grid
