"""Managing a deployment's long-running processes: locks, state files, logs and children."""

import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from fedpriv.durable import replace_file
from fedpriv.errors import InputError, printable
from fedpriv.federation.workers.offline import FLOWER_OFFLINE

_PR_SET_PDEATHSIG = 1  # Linux's prctl option for a signal when the parent dies
_GRACE = 10.0  # seconds
_OFFLINE = {
    **FLOWER_OFFLINE,
    "FLWR_LOG_LEVEL": "WARNING",  # at INFO the logs would list every cohort
}


class Service:
    """A process that runs once per folder, with a lock that shows it is alive and a state file."""

    def __init__(self, secrets: Path, name: str, stopped_by: str = "fedpriv deploy stop") -> None:
        self._stopped_by = stopped_by
        self.name, self.log = name, secrets / f"{name}.log"
        self._lock, self._state = secrets / f".{name}.lock", secrets / f".{name}.json"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the service's lock during the block, in which SIGTERM acts like Ctrl-C."""
        lock = FileLock(self._lock, timeout=1, mode=0o600)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(
                f"This {self.name} is already running; '{self._stopped_by}' ends it."
            ) from None
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            self.publish()
            yield
        finally:
            signal.signal(signal.SIGTERM, previous)
            self._state.unlink(missing_ok=True)
            lock.release()

    def publish(self, **facts: Any) -> None:
        """Write this process's id and the given facts to the state file."""
        replace_file(self._state, json.dumps({"pid": os.getpid(), **facts}).encode(), secret=True)

    def state(self) -> dict[str, Any] | None:
        """Return what the service last published, or None if it is not running."""
        try:
            with FileLock(self._lock, timeout=0, mode=0o600):
                self._state.unlink(missing_ok=True)  # a killed process left it
                return None
        except Timeout:
            pass
        try:
            return dict(json.loads(self._state.read_bytes()))
        except FileNotFoundError:
            return None

    def stop(self) -> bool:
        """End the service and wait for that; say whether it was running."""
        if (state := self.state()) is None:
            return False
        with suppress(ProcessLookupError):
            os.kill(state["pid"], signal.SIGTERM)
        with FileLock(self._lock, timeout=6 * _GRACE, mode=0o600):
            return True

    def launch(self, arguments: Sequence[str], *, detached: bool) -> "subprocess.Popen[bytes]":
        """Start a fedpriv command that is this service, writing to its log."""
        return spawn(
            [sys.executable, "-P", "-m", "fedpriv", *arguments], self.log, detached=detached
        )

    def await_ready(self, process: "subprocess.Popen[bytes]") -> None:
        """Return once the launched service is ready, or raise its last log line if it ends."""
        while not ((state := self.state() or {}).get("ready") and state["pid"] == process.pid):
            if process.poll() is not None:
                kind = InputError if process.returncode == 2 else RuntimeError
                raise kind(last_line(self.log).removeprefix("Error: "))
            time.sleep(0.2)


def spawn(
    command: Sequence[str | Path], log: Path, *, detached: bool = False
) -> "subprocess.Popen[bytes]":
    """Start a process in a session of its own. Unless detached, it ends when this one does."""
    die_with_parent = None
    if not detached and sys.platform == "linux":
        die_with_parent = partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGTERM)
    with _open_log(log) as output:
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={**os.environ, **_OFFLINE, "FLWR_HOME": str(log.parent / "flower")},
            start_new_session=True,
            preexec_fn=die_with_parent,
        )


@contextmanager
def ending(process: "subprocess.Popen[bytes]") -> Iterator["subprocess.Popen[bytes]"]:
    """Stop the process after the block: SIGTERM first, then SIGKILL for its whole group."""
    try:
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE)
        with suppress(ProcessLookupError):  # such as the worker of an nginx that was killed
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def python_command(module: str, *arguments: str | Path | int) -> list[str]:
    """Return the command that runs a module of fedpriv."""
    return [sys.executable, "-P", "-u", "-m", module, *map(str, arguments)]


def free_port() -> int:
    """Return a loopback port that nothing listens on."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def last_line(log: Path) -> str:
    """Return the last line of a log."""
    with log.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 4096, 0))
        lines = file.read().decode(errors="replace").strip().splitlines()
    return lines[-1] if lines else f"{log} is empty"


def tell(text: str) -> None:
    """Write a line to the service's own log, which is standard error."""
    print(f"{time.strftime('%F %T')}  {printable(text)}", file=sys.stderr, flush=True)


def _open_log(path: Path) -> IO[bytes]:
    return open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600))
