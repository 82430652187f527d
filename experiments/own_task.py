"""Time own and image models beside a plain loop and pfl: python -m experiments.own_task

The contenders take turns on generated data, each alone on the machine, with as many processes and
the same thread and allocator settings. A rate is that of all the timed rounds of all the turns.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from experiments.benchmarks.own_workloads import WORKLOADS
from fedpriv.federation.workers.launch import usable_cores
from fedpriv.federation.workers.offline import WORKER_TUNING

PROJECT = Path(__file__).resolve().parents[1]
PLAIN, PFL = "plain loop", "pfl"


def commands(model: str, arguments: argparse.Namespace) -> dict[str, list[str]]:
    """Return the command for each contender."""

    def command(program: str, *more: str, python: str = sys.executable) -> list[str]:
        module = f"experiments.benchmarks.own_{program}"
        return [python, "-m", module, model, str(arguments.workers), *more]

    found = {"fedpriv, own Task": command("fedpriv"), PLAIN: command("plain")}
    if model == "cnn":
        found["fedpriv, images preset"] = command("fedpriv", "images")
    if arguments.pfl:
        found[PFL] = command("pfl", python=arguments.pfl)
    return found | {f"fedpriv, {name}": command("fedpriv", name) for name in arguments.backends}


def seconds_per_round(command: list[str]) -> float:
    with tempfile.TemporaryDirectory() as cache:
        ours = {"FEDPRIV_CACHE": cache, "PYTHONPATH": str(PROJECT)}
        variables = os.environ | WORKER_TUNING | ours
        process = subprocess.run(command, env=variables, text=True, capture_output=True)
    ends = [float(end) for end in re.findall(r"round_ended=([\d.]+)", process.stdout)]
    if process.returncode or len(ends) < 2:
        sys.exit(f"{' '.join(command)} failed:\n{process.stderr}")
    return (ends[-1] - ends[0]) / (len(ends) - 1)


def compare(model: str, arguments: argparse.Namespace) -> None:
    workload, contenders = WORKLOADS[model], commands(model, arguments)
    parameters = sum(weight.numel() for weight in workload.build().parameters())
    print(f"\n{model}: {parameters:,} parameters, {workload.users} users a round", flush=True)
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    order = list(contenders)
    for _ in range(arguments.turns):
        for name in order:
            seconds[name].append(seconds_per_round(contenders[name]))
        order.reverse()  # which cancels a steady drift
    rates = {name: workload.users * len(turns) / sum(turns) for name, turns in seconds.items()}
    print(f"{'contender':<24}users a second  times the loop  times pfl  each turn")
    for name, rate in rates.items():
        to_pfl = f"{rate / rates[PFL]:.2f}" if PFL in rates else ""
        each = ", ".join(f"{workload.users / turn:.1f}" for turn in seconds[name])
        print(f"{name:<24}{rate:>14.1f}{rate / rates[PLAIN]:>16.2f}{to_pfl:>11}  {each}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=["perceptron", "cnn"])
    parser.add_argument("--pfl", metavar="PYTHON", help="an interpreter with pfl, torch and numpy")
    parser.add_argument(
        "--backends", nargs="+", choices=["pytorch", "batched"], default=[], help="besides auto"
    )
    parser.add_argument("--turns", type=int, default=2, help="runs of each contender")
    parser.add_argument("--workers", type=int, default=usable_cores())
    arguments = parser.parse_args()
    print(f"{arguments.workers} workers, generated data")
    for model in arguments.models:
        compare(model, arguments)


if __name__ == "__main__":
    main()
