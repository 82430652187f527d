"""Choosing where a simulation's nodes run."""

import math
import os
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from flwr.serverapp import Grid

from fedpriv.federation.grids import InProcessGrid
from fedpriv.training.recipe import Rehearsal, Trainer


def usable_cores() -> int:
    """Return the cores that this process may use, under its affinity and its container's quota."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def open_grid(
    trainer: Trainer,
    workers: int | None,
    device: str = "cpu",
    ray_address: str | None = None,
    rehearse: Rehearsal | None = None,
) -> AbstractContextManager[Grid]:
    """Return this process for 0 workers, or else Ray actors: by default one a core or GPU."""
    if workers == 0:
        return nullcontext(InProcessGrid(trainer))
    from fedpriv.federation.ray_grid import ray_grid

    if ray_address is None and device == "cpu":
        workers = workers or usable_cores()
    return ray_grid(trainer, workers, device == "cuda", ray_address, rehearse)
