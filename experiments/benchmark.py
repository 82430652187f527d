"""Time fedpriv beside plain PyTorch on the paper's workload: python -m experiments.benchmark"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile

from fedpriv.federation.launch import usable_cores
from fedpriv.federation.offline import worker_environment
from fedpriv.nextword.kernel import available_builds

CONTENDERS = ("fedpriv", "pytorch")


def users_per_second(contender: str, arguments: argparse.Namespace) -> float:
    """Run one contender alone. All get the same thread and allocator settings."""
    command = [sys.executable, "-m", f"experiments.peer_{contender}"]
    command += [
        f"--{name}={getattr(arguments, name)}"
        for name in ("algorithm", "users", "rounds", "workers")
    ]
    with tempfile.TemporaryDirectory() as cache:
        variables = {**os.environ, **worker_environment(), "FEDPRIV_CACHE": cache}
        output = subprocess.check_output(command, env=variables, text=True)
    return float(output.rpartition("users_per_second=")[2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithm", choices=["fedavg", "fedsgd"], default="fedavg")
    parser.add_argument("--users", type=int, default=100, help="users a round")
    parser.add_argument("--rounds", type=int, default=2, help="timed rounds, after a warm-up")
    parser.add_argument("--repeats", type=int, default=2, help="times that each takes its turn")
    parser.add_argument("--workers", type=int, default=usable_cores())
    arguments = parser.parse_args()
    print(
        f"{arguments.algorithm}, {arguments.users} generated users a round, {arguments.workers} "
        f"workers, kernel: {(available_builds() or ['none'])[0]}"
    )
    rates: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    for _ in range(arguments.repeats):
        for name, measured in rates.items():
            measured.append(users_per_second(name, arguments))
            print(f"  {name}: {measured[-1]:.2f} users a second", flush=True)
    ratios = [ours / theirs for ours, theirs in zip(*rates.values(), strict=True)]
    print(f"fedpriv is {statistics.median(ratios):.2f} times as fast as plain PyTorch")


if __name__ == "__main__":
    main()
