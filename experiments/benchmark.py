"""Time fedpriv beside its peers on the paper's workload: python -m experiments.benchmark

The contenders take turns, each alone on the machine and with the same thread and allocator
settings. fedpriv runs before and after the peers, and its mean counts, which cancels drift.
Where the processor has them, fedpriv also runs with bfloat16 products.
"""

import argparse
import math
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from experiments import workload
from experiments.watching import memory_samples
from fedpriv.federation.workers.launch import usable_cores
from fedpriv.federation.workers.offline import WORKER_TUNING
from fedpriv.nextword.kernel import BFLOAT16, available_builds, runs_bfloat16

USERS_PER_ROUND = {"fedavg": 100, "fedsgd": 1000}
LARGE_VOCABULARY = 30_000  # words, to show how little the sampled softmax depends on them
PROJECT = Path(__file__).resolve().parents[1]


def peak_gflops(workers: int) -> float:
    """Return the float32 peak of so many cores at once, the best of three tries."""
    with tempfile.TemporaryDirectory() as scratch:
        program = Path(scratch, "roofline")
        flags = ["-O3", "-march=native", "-ffp-contract=fast", "-std=c++17", "-o", str(program)]
        subprocess.run(["c++", *flags, str(PROJECT / "experiments/roofline.cpp")], check=True)
        totals = []
        for _ in range(3):
            runs = [subprocess.Popen(program, stdout=subprocess.PIPE) for _ in range(workers)]
            totals.append(sum(float(run.communicate()[0].split()[0]) for run in runs))
    return max(totals)


@dataclass(frozen=True)
class Contender:
    """A program, with the options that it runs with."""

    program: str  # the name of its module, after peer_
    users: int  # in a round
    sampled_softmax: int | None = None
    words: int = workload.WORDS
    backend: str = "auto"

    def __str__(self) -> str:
        parts = [self.program]
        if self.backend != "auto":
            parts.append(self.backend)
        if self.sampled_softmax:
            parts.append("sampled softmax")
        if self.words != workload.WORDS:
            parts.append(f"{self.words:,} words")
        return ", ".join(parts)

    def gflop_per_user(self, algorithm: str) -> float:
        """Each weight in use is in one multiply-add forward and two backward, for every token."""
        tokens = sum(inputs.numel() for inputs, _ in workload.batches(0, algorithm))
        shape = replace(workload.SHAPE, vocabulary=self.sampled_softmax or self.words)
        return 6 * tokens * sum(shape.layout.sizes) / 1e9


def run(contender: Contender, algorithm: str, arguments: argparse.Namespace) -> tuple[float, float]:
    """Return a contender's users a second, and its peak memory in GB."""
    options = asdict(contender) | {
        "algorithm": algorithm,
        "rounds": arguments.rounds,
        "workers": arguments.workers,
    }
    program = options.pop("program")
    command = [
        arguments.pfl if program == "pfl" else sys.executable,
        "-m",
        f"experiments.peer_{program}",
    ]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in options.items() if value]
    with tempfile.TemporaryDirectory() as cache:
        variables = (
            os.environ | WORKER_TUNING | {"FEDPRIV_CACHE": cache, "PYTHONPATH": str(PROJECT)}
        )
        process = subprocess.Popen(
            command, env=variables, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        with memory_samples(process, "Pss") as memory:
            output = process.communicate()[0]
    if process.returncode or "users_per_second=" not in output:
        sys.exit(f"{contender} failed:\n{output}")
    return float(output.rpartition("users_per_second=")[2].split()[0]), max(memory)


def line_up(users: int, arguments: argparse.Namespace) -> tuple[list[Contender], list[Contender]]:
    """Return fedpriv's contenders and the peers'."""
    sample = arguments.sampled_softmax
    ours = [
        Contender("fedpriv", users, size, backend=backend)
        for backend in (["auto", BFLOAT16] if runs_bfloat16() else ["auto"])
        for size in (None, sample)
    ]
    ours.append(Contender("fedpriv", users, sample, words=LARGE_VOCABULARY))
    # Flower holds every reply in memory, so it is given the cohort sizes that suit it.
    cohorts = {"flower": arguments.flower_users}
    peers = [Contender(peer, n) for peer in arguments.peers for n in cohorts.get(peer, [users])]
    if "pytorch" in arguments.peers:
        peers.append(Contender("pytorch", users, sample))
    return ours, peers


def compare(algorithm: str, arguments: argparse.Namespace) -> None:
    peak = peak_gflops(arguments.workers)
    print(f"\n{algorithm}, generated text; the cores' peak is {peak:.0f} GFLOP/s", flush=True)
    ours, peers = line_up(arguments.users or USERS_PER_ROUND[algorithm], arguments)
    results: defaultdict[Contender, list[tuple[float, float]]] = defaultdict(list)
    for contender in [*ours, *peers, *reversed(ours)]:
        results[contender].append(run(contender, algorithm, arguments))
    rates = {c: statistics.mean(rate for rate, _ in runs) for c, runs in results.items()}
    fastest_peer = max(
        (rates[peer] for peer in peers if not peer.sampled_softmax), default=math.nan
    )
    print("The last column compares with the fastest peer's full softmax.")
    print(f"{'':<42}users a round  users a second  of roofline  peak GB   ratio")
    for contender, rate in rates.items():
        share = rate * contender.gflop_per_user(algorithm) / peak
        memory = max(memory for _, memory in results[contender])
        print(
            f"{contender!s:<42}{contender.users:>13}{rate:>16.2f}{share:>13.0%}{memory:>9.2f}"
            f"{rate / fastest_peer:>7.2f}×",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithms", nargs="+", choices=USERS_PER_ROUND, default=USERS_PER_ROUND)
    parser.add_argument(
        "--peers", nargs="*", choices=["pytorch", "flower"], default=["pytorch", "flower"]
    )
    parser.add_argument("--pfl", metavar="PYTHON", help="an interpreter with pfl, torch and numpy")
    parser.add_argument("--users", type=int, help="a round; default: 100, or 1,000 for fedsgd")
    parser.add_argument("--flower-users", type=int, nargs="+", default=[20, 100])
    parser.add_argument("--sampled-softmax", type=int, default=1024, metavar="WORDS")
    parser.add_argument("--rounds", type=int, default=1, help="timed rounds, after a warm-up")
    parser.add_argument("--workers", type=int, default=usable_cores())
    arguments = parser.parse_args()
    arguments.peers += ["pfl"] if arguments.pfl else []
    print(f"{arguments.workers} workers; kernel: {(available_builds() or ['none'])[0]}")
    for algorithm in arguments.algorithms:
        compare(algorithm, arguments)


if __name__ == "__main__":
    main()
