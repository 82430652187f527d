"""What secure aggregation costs: one fleet of mock devices runs DP-FTRL with and without a helper.

    python -m experiments.helper_fleet --enrolled 10000 --cohort 500 --deadline 120

Both servers are the real ones, and share this machine with the mocks of experiments/fleet.py. A
mock masks its generated update with a device's own code, and waits as long as a device must. A
third run with a fifth of the cohort shows how memory depends on the cohort.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import ConfigRecord

from experiments.fleet import (
    FEDPRIV,
    Meter,
    MockParticipant,
    Scheduler,
    await_mocks,
    enrol,
    start_mocks,
)
from fedpriv.accounting.cap import Cap
from fedpriv.deploy.addresses import Deployment
from fedpriv.deploy.fleet.notice import Call
from fedpriv.deploy.helper.folder import HelperFolder
from fedpriv.deploy.server.folder import ServerFolder, read_invitation
from fedpriv.deploy.services import Service, ending, free_port
from fedpriv.federation import wire
from fedpriv.federation.masked_turns import SETTLING_SECONDS
from fedpriv.privacy.secure_aggregation.device import masked_upload
from fedpriv.runs.store.records import read_records

_ROUNDS = 2


@dataclass
class Uploads:
    """What the mocks have sent in the current run."""

    sizes: set[int] = field(default_factory=set)  # bytes
    latest: float = 0.0  # seconds from a round's opening until an upload was complete


class MaskingMock(MockParticipant):
    """Masks its update whenever the server asks for that."""

    def __init__(self, key: Any, helper_key: Any, uploads: list[Uploads]) -> None:
        self._key, self._helper_key, self._uploads = key, helper_key, uploads

    def answer(self, content: wire.Plain, call: Call) -> wire.Reply:
        if "greeting" in content.records:
            return {"version": wire.VERSION, "state": wire.READY}
        reply = (
            self._masked(content) if "masks" in content.records else super().answer(content, call)
        )
        size = sum(len(ConfigRecord(piece).deflate()) for piece in wire.in_pieces(reply))
        self._uploads[-1].sizes.add(size)
        return reply

    def uploaded(self, call: Call) -> None:
        if not call.may_close_early:  # as the greeting does
            self._uploads[-1].latest = max(self._uploads[-1].latest, time.time() - call.opens)

    def _masked(self, content: wire.Plain) -> wire.Reply:
        request = wire.read_mask_request(content.content())
        time.sleep(request.training_seconds + SETTLING_SECONDS)
        update = np.random.default_rng().standard_normal(request.description.length - 1)
        vector = np.append(0.9 * update / np.linalg.norm(update), request.arrivals.share)
        own = (request.description, request.step, self._helper_key, self._key)
        return dict(wire.write_upload(masked_upload(vector, *own)).config_records["reply"])


def timed_run(
    server: ServerFolder, services: dict[str, int], out: Path, cohort: int, deadline: float
) -> dict[str, Any]:
    """Run two rounds, and measure from the first one's charge to the second's."""
    settings = {"users-per-round": cohort, "deadline": deadline, "rounds": _ROUNDS, "out": out}
    command = [*FEDPRIV, "run", str(server.path), "--mechanism=ftrl", "--noise-multiplier=1"]
    command += ["--diagnostics", *(f"--{name}={value}" for name, value in settings.items())]
    ledger = out / "ledger.jsonl"
    with ending(subprocess.Popen(command, stdout=sys.stderr, start_new_session=True)) as run:

        def await_charges(count: int, meters: dict[str, Meter]) -> float:
            while not ledger.exists() or ledger.read_text().count("\n") <= count:
                if run.poll() is not None:
                    raise RuntimeError("The run has failed.")
                for meter in meters.values():
                    meter.sample()
                time.sleep(0.2)
            return ledger.stat().st_mtime

        began = await_charges(1, {})
        meters = {name: Meter(pid) for name, pid in (services | {"run": run.pid}).items()}
        seconds = await_charges(2, meters) - began
        run.wait()
    exact = read_records(out / "nonprivate_diagnostics.jsonl")
    return {
        "cohort": cohort,
        "counted": [n.get("nonprivate_uploads", n.get("nonprivate_usable_updates")) for n in exact],
        "noised_counts": [one["noised_updates"] for one in read_records(out / "metrics.jsonl")],
        "round_seconds": round(seconds, 2),
        "processor_seconds": {name: round(m.cores * seconds, 1) for name, m in meters.items()},
        "peak_megabytes": {name: round(m.peak_bytes / 1e6) for name, m in meters.items()},
    }


def measure(root: Path, enrolled: int, cohort: int, deadline: float) -> dict[str, Any]:
    server, helper, scheduler = (
        ServerFolder(root / "server"),
        HelperFolder(root / "helper"),
        Scheduler(),
    )
    server.create("127.0.0.1", free_port(), None)
    place = Deployment.as_given("127.0.0.1", free_port(), None)
    helper.create(place, read_invitation(server.invitation), Cap(100, 1e-6))
    commands = {
        server.server: ["server", server.path],
        helper.helper: ["helper", "run", helper.path],
    }
    runs = {"plain": cohort, "masked_fifth": cohort // 5, "masked": cohort}
    results: dict[str, Any] = {}
    with ExitStack() as stack:
        services, uploads, card = {}, [Uploads()], helper.card()

        def start(service: Service) -> None:
            process = service.launch(["deploy", *map(str, commands[service])], detached=False)
            service.await_ready(stack.enter_context(ending(process)))
            services[service.name] = process.pid

        for service in commands:
            start(service)
        keys, _ = enrol(server, enrolled, root / "keys")
        start_mocks(server, keys, scheduler, lambda key: MaskingMock(key, card.key, uploads))
        for name, size in runs.items():
            if name != "plain" and server.helper() is None:
                server.use_helper(card)
                server.server.stop()
                start(server.server)
                await_mocks(server, enrolled)
            uploads.append(Uploads())
            scheduler.longest_delay = 0.0
            results[name] = timed_run(server, services, root / name, size, deadline) | {
                "upload_bytes": max(uploads[-1].sizes),
                "last_upload_seconds": round(uploads[-1].latest, 1),
                "mocks_longest_delay_seconds": round(scheduler.longest_delay, 1),
            }
        scheduler.stop()
    plain, masked = results["plain"], results["masked"]
    results["more_upload_bytes"] = masked["upload_bytes"] - plain["upload_bytes"]
    for name in ("round_seconds", "last_upload_seconds"):
        results[f"ratio_of_{name}"] = round(masked[name] / plain[name], 3)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--enrolled", type=int, default=10_000)
    parser.add_argument("--cohort", type=int, default=500)
    parser.add_argument("--deadline", type=float, default=120)
    with tempfile.TemporaryDirectory(prefix="fedpriv") as folder:
        print(json.dumps(measure(Path(folder), **vars(parser.parse_args())), indent=1))


if __name__ == "__main__":
    main()
