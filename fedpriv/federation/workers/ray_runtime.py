"""Ray for the length of a run: a private, local instance, or a connection to a cluster."""

import contextlib
import logging
import os
import signal
import socket
import tempfile
import threading
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import ray
from ray._private import ray_constants, services, worker
from ray._raylet import GcsClient  # type: ignore[attr-defined]
from ray.exceptions import RayError

from fedpriv.errors import InputError
from fedpriv.federation.workers.offline import (
    environment,
    offline_environment,
    worker_environment,
)

_LONGEST_TEMP_PATH = 24  # Ray's socket paths below it must fit in 107 bytes


@dataclass(frozen=True)
class Cluster:
    """A running Ray whose machines may share no files with this one."""

    address: str
    named_by: str  # for messages


def find_cluster(ray_address: str | None) -> Cluster | None:
    """Return the cluster that the setting, the caller's own `ray.init` or RAY_ADDRESS names."""
    if ray_address is not None:
        return Cluster(ray_address, "`ray_address`")
    if ray.is_initialized():
        node: Any = worker._global_node
        started_here = node is not None and node.is_head()  # by ray.init() without an address
        return None if started_here else Cluster("auto", "ray.init")
    address = os.environ.get("RAY_ADDRESS", "")
    return None if address in ("", "local") else Cluster(address, "the variable RAY_ADDRESS")


@contextlib.contextmanager
def local_ray(cpus: int | None, gpus: bool) -> Iterator[None]:
    """Run Ray on loopback for the length of the block, unless the caller has started their own."""
    if ray.is_initialized():
        yield
        return
    parent = None if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_PATH else "/tmp"
    with (
        tempfile.TemporaryDirectory("", "fedpriv", parent, ignore_cleanup_errors=True) as folder,
        contextlib.ExitStack() as stack,
    ):
        stack.enter_context(_switched_off("ENABLE_RAY_CLUSTER"))
        stack.enter_context(_deaths_unreported())
        stack.callback(_stop)
        with _interrupts_deferred():
            _start(cpus, gpus, Path(folder))
        yield


@contextlib.contextmanager
def joined_ray(cluster: Cluster) -> Iterator[None]:
    """Connect to an existing cluster for the length of the block, and leave it running."""
    if ray.is_initialized():
        yield
        return
    try:
        _init(address=_reachable(cluster.address))
    except (OSError, ValueError, OverflowError, RuntimeError, RayError) as error:
        _stop()
        raise InputError(
            f"Cannot join the Ray cluster at {cluster.address}, which {cluster.named_by} names "
            f"({str(error).rstrip('.')}). Run fedpriv on one of the cluster's machines, with "
            "`ray_address` set to auto or to the head's host:port. To train on this machine "
            "alone, leave that out and unset RAY_ADDRESS."
        ) from None
    with _deaths_unreported():
        try:
            yield
        finally:
            _stop()


def _reachable(address: str) -> str:
    """Return the head's host:port if it answers. Ray would try a wrong one for many minutes."""
    if address == "auto":
        address = services.get_ray_address_from_environment(address, None)
    host, _, port = address.rpartition(":")
    if "://" in host or not port.isdecimal():  # such as the dashboard's URL, or Ray Client's
        raise ValueError("that is no host:port")
    socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    GcsClient(address=address)  # which gives up after half a minute if the port is not the head's
    return address


def _start(cpus: int | None, gpus: bool, folder: Path) -> None:
    variables = offline_environment(folder) | worker_environment()
    # Ray puts the working folder first on its workers' import path, where a source checkout
    # would hide the installed package.
    with environment(variables), contextlib.chdir(folder):
        _init(
            address="local",
            num_cpus=cpus,
            num_gpus=None if gpus else 0,
            include_dashboard=False,
            _temp_dir=str(folder),
        )


def _init(**options: Any) -> None:
    # Under `uv run`, Ray would zip the working folder for its workers. Here the archive lies in
    # that folder and swallows itself until the disk is full; a cluster would get the user's files.
    with (
        _switched_off("RAY_ENABLE_UV_RUN_RUNTIME_ENV"),
        warnings.catch_warnings(action="ignore", category=FutureWarning),
    ):
        ray.init(log_to_driver=False, logging_level=logging.ERROR, **options)


def _switched_off(constant: str) -> contextlib.AbstractContextManager[None]:
    """Override a switch that Ray read from the environment when it was first imported."""
    return _replaced(ray_constants, constant, False)


def _deaths_unreported() -> contextlib.AbstractContextManager[None]:
    """Keep Ray from printing that a worker died, which shows that a fatal user was sampled."""
    return _replaced(worker, "print_to_stdstream", lambda *_, **__: None)


@contextlib.contextmanager
def _replaced(module: ModuleType, name: str, value: object) -> Iterator[None]:
    before = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, before)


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
