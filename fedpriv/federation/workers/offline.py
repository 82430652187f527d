"""Keeping Flower and Ray from contacting anything outside this machine."""

import os
import site
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

FLOWER_OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}
# One single-threaded process a core beats threads, and memory that is kept need not be faulted in.
WORKER_TUNING = {
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    **dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(256 << 20)),
}


def offline_environment(home: Path) -> dict[str, str]:
    """Return the variables under which Flower and Ray stay on loopback, preparing `home`.

    Even with usage statistics off, Ray asks the cloud metadata addresses which cloud it is on,
    unless the home folder holds a cluster configuration. So its processes get a home that does.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),  # or it would move with the home folder
        **FLOWER_OFFLINE,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this means loopback only
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or `uv run` makes it zip the working folder
    }


def worker_environment() -> dict[str, str]:
    """Return the variables for a worker on this machine, which imports what this process does."""
    path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    return {"PYTHONPATH": path, **WORKER_TUNING}


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set variables for the processes started inside the block, then restore them."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
