"""One server with a large fleet of mock devices, all on loopback.

    python -m experiments.fleet --enrolled 10000 --cohort 500 --deadline 120

The server, nginx and the run are the real ones. Each mock has a key of its own, and runs a real
device's code for the notice, the downloads and the upload, over TLS. It only does not train: its
update is generated. The mocks share this machine's cores with the server.
"""

import argparse
import heapq
import itertools
import json
import ssl
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import psutil
from cryptography.hazmat.primitives.asymmetric import ec

from fedpriv.deploy.certificates import spell_public_key
from fedpriv.deploy.fleet.connection import Connection
from fedpriv.deploy.fleet.notice import Call
from fedpriv.deploy.fleet.pacing import poll_seconds
from fedpriv.deploy.fleet.watch import Watch
from fedpriv.deploy.server.folder import ServerFolder
from fedpriv.deploy.server.service import health_of
from fedpriv.deploy.services import ending, free_port
from fedpriv.federation import wire
from fedpriv.runs.store.records import read_records

FEDPRIV = [sys.executable, "-m", "fedpriv", "deploy"]
_STARTS_A_SECOND, _THREADS, _IDLE_SECONDS = 150, 320, 30


class MockParticipant:
    """Answers with generated numbers of the right size."""

    def answer(self, content: wire.Plain, call: Call) -> wire.Reply:
        if "greeting" in content.records:
            return {"version": 1, "state": wire.READY}
        size = sum(array.size for array in content.arrays.values())
        update = np.random.default_rng().standard_normal(size, np.float32)
        return {"version": 1, "update": update.tobytes(), "weight": 1.0}

    def uploaded(self, call: Call) -> None:
        pass

    def settle(self, call: str, *, accepted: bool) -> None:
        pass


class Scheduler:
    """Runs each job again after as many seconds as it returns."""

    def __init__(self) -> None:
        self.longest_delay = 0.0  # if that is long, the mocks could not keep up
        self._due: list[tuple[float, int, Callable[[], float]]] = []
        self._lock, self._order = threading.Lock(), itertools.count()
        self._pool, self._stopped = ThreadPoolExecutor(_THREADS), threading.Event()
        threading.Thread(target=self._dispatch, daemon=True).start()

    def add(self, job: Callable[[], float], seconds: float) -> None:
        with self._lock:
            heapq.heappush(self._due, (time.monotonic() + seconds, next(self._order), job))

    def stop(self) -> None:
        with self._lock:
            self._stopped.set()
        self._pool.shutdown(cancel_futures=True)

    def _dispatch(self) -> None:
        while not self._stopped.wait(0.02):
            with self._lock:
                now = time.monotonic()
                while self._due and self._due[0][0] <= now and not self._stopped.is_set():
                    self._pool.submit(self._run, *heapq.heappop(self._due)[::2])

    def _run(self, due: float, job: Callable[[], float]) -> None:
        self.longest_delay = max(self.longest_delay, time.monotonic() - due)
        seconds = 5.0
        with suppress(httpx.HTTPError):
            seconds = job()
        self.add(job, seconds)


class Meter:
    """The processor time and the peak memory of some processes with their descendants."""

    def __init__(self, *pids: int) -> None:
        parents = [psutil.Process(pid) for pid in pids]
        self._processes = [one for p in parents for one in (p, *p.children(recursive=True))]
        self._first, self._began = self._seconds(), time.monotonic()
        self.peak_bytes, self.cores = 0, 0.0

    def sample(self) -> None:
        with suppress(psutil.NoSuchProcess):
            memory = sum(process.memory_info().rss for process in self._processes)
            self.peak_bytes = max(self.peak_bytes, memory)
            self.cores = (self._seconds() - self._first) / (time.monotonic() - self._began)

    def _seconds(self) -> float:
        return float(sum(sum(process.cpu_times()[:2]) for process in self._processes))


def enrol(server: ServerFolder, count: int, keys_folder: Path) -> tuple[list[Any], float]:
    """Enrol so many new keys, and return them with the seconds that the command took."""
    keys = [ec.generate_private_key(ec.SECP384R1()) for _ in range(count)]
    keys_folder.mkdir()
    for number, key in enumerate(keys):
        (keys_folder / f"mock-{number}.pub").write_text(spell_public_key(key.public_key()))
    began = time.monotonic()
    command = [*FEDPRIV, "enrol", str(server.path), "--from", str(keys_folder)]
    subprocess.run(command, check=True, stdout=sys.stderr)
    return keys, time.monotonic() - began


def _watch(connection: Connection, mock: MockParticipant) -> Watch:
    def say_hello_now() -> None:  # as a device does when the server has restarted
        with suppress(httpx.HTTPError):
            watch.say_hello()

    watch = Watch(connection, mock, say_hello_now)
    return watch


def start_mocks(
    server: ServerFolder,
    keys: list[Any],
    scheduler: Scheduler,
    mock: Callable[[Any], MockParticipant],
) -> None:
    """Return once there is a `mock` online for every key."""
    trust = ssl.create_default_context(cadata=server.authority.read_text())
    # Some systems prefer P-384, with which one process cannot make a whole fleet's handshakes.
    trust.set_ecdh_curve("prime256v1")
    address = server.read().at("127.0.0.1")
    poll = poll_seconds(len(keys))
    for number, key in enumerate(keys):
        watch = _watch(Connection(address, trust, key), mock(key))
        scheduler.add(watch.say_hello, number / _STARTS_A_SECOND)
        scheduler.add(watch.look, len(keys) / _STARTS_A_SECOND + number / len(keys) * poll)
    await_mocks(server, len(keys))


def await_mocks(server: ServerFolder, count: int) -> None:
    """Return once so many are online."""
    while len(health_of(server).online) < count:
        time.sleep(3)


def measure(root: Path, enrolled: int, cohort: int, deadline: float, rounds: int) -> dict[str, Any]:
    server, scheduler = ServerFolder(root / "server"), Scheduler()
    server.create("127.0.0.1", free_port(), None)
    with ending(server.server.launch(["deploy", "server", str(server.path)], detached=False)) as up:
        server.server.await_ready(up)
        keys, enrolment_seconds = enrol(server, enrolled, root / "keys")
        start_mocks(server, keys, scheduler, lambda key: MockParticipant())
        idle = Meter(up.pid)
        time.sleep(_IDLE_SECONDS)
        idle.sample()
        settings = {"users-per-round": cohort, "deadline": deadline, "rounds": rounds}
        command = [*FEDPRIV, "run", str(server.path), f"--out={root / 'run'}", "--diagnostics"]
        command += ["--noise-multiplier=1", *(f"--{k}={v}" for k, v in settings.items())]
        with ending(subprocess.Popen(command, stdout=sys.stderr, start_new_session=True)) as run:
            busy, mocks = Meter(up.pid, run.pid), time.process_time()
            began, scheduler.longest_delay = time.monotonic(), 0.0
            while run.poll() is None:
                busy.sample()
                time.sleep(1)
            mock_cores = (time.process_time() - mocks) / (time.monotonic() - began)
        scheduler.stop()
    exact = read_records(root / "run/nonprivate_diagnostics.jsonl")
    return {
        "enrolled": enrolled,
        "enrolment_seconds": round(enrolment_seconds, 1),
        "sampled": [line["nonprivate_cohort"] for line in exact],
        "counted": [line["nonprivate_usable_updates"] for line in exact],
        "noised_counts": [
            one["noised_updates"] for one in read_records(root / "run/metrics.jsonl")
        ],
        "server_peak_megabytes": round(busy.peak_bytes / 1e6),
        "server_cores_idle": round(idle.cores, 2),
        "server_cores_in_the_run": round(busy.cores, 2),
        "mock_cores_in_the_run": round(mock_cores, 2),
        "mocks_longest_delay_seconds": round(scheduler.longest_delay, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--enrolled", type=int, default=10_000)
    parser.add_argument("--cohort", type=int, default=500)
    parser.add_argument("--deadline", type=float, default=120)
    parser.add_argument("--rounds", type=int, default=3)
    with tempfile.TemporaryDirectory(prefix="fedpriv") as folder:
        print(json.dumps(measure(Path(folder), **vars(parser.parse_args())), indent=1))


if __name__ == "__main__":
    main()
