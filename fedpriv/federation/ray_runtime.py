"""A private, local Ray instance that leaves nothing behind."""

import contextlib
import logging
import os
import signal
import tempfile
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path

import ray
from ray._private import ray_constants

from fedpriv.federation.offline import environment, offline_environment, worker_environment

_LONGEST_TEMP_PATH = 24  # Ray's socket paths below it must fit in 107 bytes


@contextlib.contextmanager
def local_ray(cpus: int) -> Iterator[None]:
    """Run Ray on loopback for the length of the block, unless the caller has started their own."""
    if ray.is_initialized():
        yield
        return
    parent = None if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_PATH else "/tmp"
    with (
        tempfile.TemporaryDirectory("", "fedpriv", parent, ignore_cleanup_errors=True) as folder,
        contextlib.ExitStack() as stack,
    ):
        # Ray read this from the environment when it was imported, perhaps by the caller.
        stack.callback(
            setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER
        )
        ray_constants.ENABLE_RAY_CLUSTER = False
        stack.callback(_stop)
        with _interrupts_deferred():
            _start(cpus, Path(folder))
        yield


def _start(cpus: int, folder: Path) -> None:
    variables = offline_environment(folder) | worker_environment()
    # Ray puts the working folder first on its workers' import path, where a source checkout
    # would hide the installed package.
    with environment(variables), contextlib.chdir(folder), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        ray.init(
            address="local",
            num_cpus=cpus,
            num_gpus=0,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _temp_dir=str(folder),
        )


def _stop() -> None:
    with _interrupts_deferred():
        ray.shutdown()


@contextlib.contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """Hold Ctrl-C back until the block ends: Ray cannot stop what it has only half started."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    pending: list[int] = []
    previous = signal.signal(signal.SIGINT, lambda number, _: pending.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if pending:
        signal.raise_signal(signal.SIGINT)
