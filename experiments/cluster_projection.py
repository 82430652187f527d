"""Project the paper's run on clusters, from the costs that experiments.cluster_costs measures.

    python -m experiments.cluster_projection costs.json --users-per-second 12

It draws cohorts, shares them out and arranges the workers with fedpriv's own code, and then adds
up the time along the tree. Every user has the paper's 1,600 words, every core is as fast as the
rate that is given, and nothing fails.
"""

import argparse
import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedpriv.federation.populations.hosted_users import balance
from fedpriv.federation.tree import Branch, arrange

USERS, ROUNDS, COHORTS_DRAWN = 763_430, 5000, 20


@dataclass(frozen=True, kw_only=True)
class Costs:
    """Seconds, for the paper's model."""

    fixed: float  # a round's sampling, noise, accounting, step and checkpoint
    per_user: float  # the server's, to size and place one user of the cohort
    per_worker: float  # the server's, to plan for one worker and tick off its shard
    call: float  # to send one message to a worker
    visit: float  # the model's way to an idle worker on the same machine, and its sum's way back
    merge: float  # to take up one finished sum on the same machine
    transfer: float  # to fetch one sum from another machine; the float32 model takes half
    sum_bytes: int
    start: float  # the server's, to start one worker; once a run
    ping: float  # the server's, to ask a worker whose shard was lost whether it has failed


@dataclass(frozen=True)
class Cluster:
    costs: Costs
    machines: dict[int, str]  # by worker
    seconds_a_user: float

    def round_time(self, shares: list[list[int]], *, tree: bool) -> float:
        workers = [Branch(node, node, users, []) for node, users in enumerate(shares)]
        server = Branch(-1, -1, [], arrange(workers, self.machines) if tree else workers)
        users = sum(map(len, shares))
        planning = users * self.costs.per_user + len(workers) * self.costs.per_worker
        return self._finish(server, self.costs.fixed + planning)

    def _finish(self, branch: Branch, now: float) -> float:
        """Return when a node has its sum, if it gets the model at `now`."""
        costs, here = self.costs, self.machines.get(branch.node)
        others = {self.machines[child.node] for child in branch.children} - {here}
        broadcast = len(others) * costs.transfer / 2  # they share this machine's link
        sums = []
        for child in branch.children:
            now += costs.call
            is_remote = self.machines[child.node] != here
            ready = self._finish(child, now + broadcast * is_remote) + costs.visit
            sums.append((ready, costs.merge + costs.transfer * is_remote))
        now += len(branch.users) * self.seconds_a_user
        for ready, taking_up in sorted(sums):
            now = max(now, ready) + taking_up
        return now


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("costs", type=Path)
    parser.add_argument("--users-per-second", type=float, required=True, help="on one core")
    parser.add_argument("--cores", type=int, nargs="+", default=[64, 1000, 10_000])
    parser.add_argument("--cores-per-machine", type=int, default=64)
    parser.add_argument("--users-per-round", type=int, default=5000)
    parser.add_argument("--gbit", type=float, default=10, help="each machine's link, a second")
    arguments = parser.parse_args()
    costs = Costs(**json.loads(arguments.costs.read_text()))
    on_the_wire = 8 * costs.sum_bytes / (arguments.gbit * 1e9)
    costs = replace(costs, transfer=max(costs.transfer, on_the_wire))
    rate = arguments.users_per_round / USERS
    cohorts = np.random.default_rng(0).binomial(USERS, rate, COHORTS_DRAWN)

    print(f"A projection, at {arguments.users_per_second:g} users a second on each core:\n")
    print("| Cores | Training | A round | The whole run | Cores busy | A round without the tree |")
    print("|---|---|---|---|---|---|")
    for cores in arguments.cores:
        count = -(-cores // arguments.cores_per_machine)
        machines = {worker: str(worker % count) for worker in range(cores)}
        cluster = Cluster(costs, machines, 1 / arguments.users_per_second)
        rounds = [balance(list(range(size)), lambda user: 1, cores) for size in cohorts]
        training = np.mean([max(map(len, shares)) for shares in rounds]) * cluster.seconds_a_user
        seconds = np.mean([cluster.round_time(shares, tree=True) for shares in rounds])
        flat = np.mean([cluster.round_time(shares, tree=False) for shares in rounds])
        busy = cohorts.mean() * cluster.seconds_a_user / (cores * seconds)
        print(
            f"| {cores:,} | {training:.2f} s | {seconds:.2f} s | {seconds * ROUNDS / 3600:.1f} h "
            f"| {busy:.0%} | {flat:.1f} s |"
        )


if __name__ == "__main__":
    main()
