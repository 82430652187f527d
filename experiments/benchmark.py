"""Time fedpriv beside its peers on the paper's workload: python -m experiments.benchmark

The contenders take turns, each alone on the machine and with the same thread and allocator
settings. fedpriv runs before and after the peers, and its mean counts, which cancels drift. Where
the processor has them, fedpriv with bfloat16 products is one more contender.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from experiments import workload
from experiments.watching import memory_samples
from fedpriv.federation.workers.launch import usable_cores
from fedpriv.federation.workers.offline import WORKER_TUNING
from fedpriv.nextword.kernel import BFLOAT16, available_builds, runs_bfloat16

USERS_PER_ROUND = {"fedavg": 100, "fedsgd": 1000}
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


def gflop_per_user(algorithm: str) -> float:
    """Each weight is in one multiply-add forward and two backward, for every token."""
    tokens = sum(inputs.numel() for inputs, _ in workload.batches(0, algorithm))
    return 6 * tokens * sum(workload.SHAPE.layout.sizes) / 1e9


def run(
    peer: str, algorithm: str, users: int, arguments: argparse.Namespace
) -> tuple[float, float]:
    """Return a contender's users a second, and its peak memory in GB."""
    program = ["fedpriv", f"--backend={peer}"] if peer == BFLOAT16 else [peer]
    command = [arguments.pfl if peer == "pfl" else sys.executable, "-m"]
    command += [f"experiments.peer_{program[0]}", *program[1:]]
    command += [f"--algorithm={algorithm}", f"--users={users}"]
    command += [f"--rounds={arguments.rounds}", f"--workers={arguments.workers}"]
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
        sys.exit(f"{peer} failed:\n{output}")
    return float(output.rpartition("users_per_second=")[2].split()[0]), max(memory)


def compare(algorithm: str, arguments: argparse.Namespace) -> None:
    users = arguments.users or USERS_PER_ROUND[algorithm]
    roofline = peak_gflops(arguments.workers) / gflop_per_user(algorithm)
    print(
        f"\n{algorithm}, generated text; the roofline is {roofline:.2f} users a second", flush=True
    )
    # Flower holds every reply in memory, so it is given the cohort sizes that suit it.
    cohorts = {"flower": arguments.flower_users}
    peers = [(peer, size) for peer in arguments.peers for size in cohorts.get(peer, [users])]
    turns = [("fedpriv", users), *peers, ("fedpriv", users)]
    results = [run(peer, algorithm, size, arguments) for peer, size in turns]
    ours = statistics.mean([results[0][0], results[-1][0]])
    print("contender  users a round  users a second  of roofline  peak GB  fedpriv is faster by")
    for (peer, size), (rate, memory) in zip(turns, results, strict=True):
        ratio = "" if peer == "fedpriv" else f"{ours / rate:.2f}×"
        print(f"{peer:<9}{size:>15}{rate:>16.2f}{rate / roofline:>13.0%}{memory:>9.2f}{ratio:>22}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithms", nargs="+", choices=USERS_PER_ROUND, default=USERS_PER_ROUND)
    parser.add_argument(
        "--peers", nargs="*", choices=["pytorch", "flower"], default=["pytorch", "flower"]
    )
    parser.add_argument("--pfl", metavar="PYTHON", help="an interpreter with pfl, torch and numpy")
    parser.add_argument("--users", type=int, help="a round; default: 100, or 1,000 for fedsgd")
    parser.add_argument("--flower-users", type=int, nargs="+", default=[20, 100])
    parser.add_argument("--rounds", type=int, default=1, help="timed rounds, after a warm-up")
    parser.add_argument("--workers", type=int, default=usable_cores())
    arguments = parser.parse_args()
    arguments.peers = [BFLOAT16] * runs_bfloat16() + arguments.peers
    arguments.peers += ["pfl"] if arguments.pfl else []
    print(f"{arguments.workers} workers; kernel: {(available_builds() or ['none'])[0]}")
    for algorithm in arguments.algorithms:
        compare(algorithm, arguments)


if __name__ == "__main__":
    main()
