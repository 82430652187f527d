"""Measure what a cluster's round is made of: python -m experiments.cluster_costs > costs.json

The paper's model goes to idle workers on two Ray nodes on loopback. The server's share of a round
with 10,000 workers is timed against mock ones. experiments.cluster_projection reads the result.
A time on the clock is the shortest of about forty, since other programs only ever add to it.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from flwr.app import Message

from experiments import round_overhead, workload
from experiments.cluster_projection import USERS, Costs
from fedpriv.data.store import TokenStore
from fedpriv.federation.messages import to_record
from fedpriv.federation.partial_sums import add_sums, write_sum
from fedpriv.federation.populations.attempt import Attempt
from fedpriv.federation.populations.hosted_users import HostedUsers
from fedpriv.federation.shards import Shard
from fedpriv.federation.tree import FAN_IN, Branch
from fedpriv.federation.workers.grids import OwnGrid
from fedpriv.federation.workers.launch import Workers
from fedpriv.federation.workers.offline import offline_environment, worker_environment
from fedpriv.nextword.sequences import UserSequences
from fedpriv.privacy.clipping import ClippedSum, Clipping
from fedpriv.training.parameters import to_arrays
from fedpriv.training.recipe import Recipe

CLIPPING = Clipping(workload.CLIP_NORM)
RECIPE = Recipe(
    client_lr=1,
    batch_size=None,
    local_epochs=1,
    single_step=False,
    clipping=CLIPPING,
    clip_every_batch=False,
)
SHARD = Shard(task="", users=[], recipe=RECIPE, weight_cap=None, local_seed=0)
REPEATS = 40


class MockWorkers(OwnGrid):
    """Machines of 64 workers. Each root answers at once, with a sum of one coordinate."""

    def __init__(self, workers: int) -> None:
        self._machines = {node: str(node % -(-workers // 64)) for node in range(workers)}

    def get_node_ids(self) -> list[int]:
        return list(self._machines)

    def machines(self) -> Mapping[int, str]:
        return self._machines

    def stop_failed(self, nodes: object) -> list[str]:
        raise RuntimeError("No mock worker fails.")

    def _deliver(self, messages: list[Message]) -> Iterator[Message]:
        for message in messages:
            ids = [branch.shard_id for branch in Branch.from_message(message, SHARD).walk()]
            yield Message(write_sum(ClippedSum(CLIPPING, [1]), ids), reply_to=message)


def timed(action: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    before = clock()
    action()
    return clock() - before


def stand_in_round(grid: OwnGrid, cohort: int) -> Any:
    """Return what a population reads of an open round."""
    parameters = SimpleNamespace(clipping=CLIPPING)
    return SimpleNamespace(
        round=SimpleNamespace(parameters=parameters, local_seed=0, sum=ClippedSum(CLIPPING, [1])),
        cohort=np.arange(cohort) * (USERS // cohort),
        grid=grid,
        arrays=to_record({}),
        config={"server-round": 1},
        weight_cap=None,
    )


def server_time(workers: int, cohort: int) -> float:
    """Return the processor time to plan a round and check its replies, the mocks' own included."""
    store: Any = object.__new__(TokenStore)  # of users who all have 1,600 words
    store._offsets = np.arange(USERS + 1) * workload.TOKENS_PER_USER
    store._words = np.broadcast_to(0, store._offsets[-1])
    sizes = UserSequences(store, np.arange(USERS), workload.TOKENS_PER_USER, 10)
    population, grid = HostedUsers(USERS, sizes.tokens, RECIPE), MockWorkers(workers)
    opened = stand_in_round(grid, cohort)

    def serve() -> None:
        population.count(grid)
        population.collect(opened, grid.send_and_receive(population.instruct(opened)))

    return statistics.mean(timed(serve, time.process_time) for _ in range(REPEATS))


@contextmanager
def two_nodes(home: Path) -> Iterator[str]:
    """Run a cluster on loopback, and yield its address. Ray reads its variables on import."""
    os.environ.update(offline_environment(home) | worker_environment(), RAY_TMPDIR=str(home))
    from ray.cluster_utils import Cluster

    head = {"num_cpus": 1, "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        cluster.add_node(num_cpus=1)
        yield cluster.address
    finally:
        cluster.shutdown()


def ray_costs(grid: Any) -> dict[str, Any]:
    import ray

    arrays = to_arrays(workload.new_model())
    model, size = to_record(arrays), sum(array.size for array in arrays.values())
    total, opened = ClippedSum(CLIPPING, [size]), stand_in_round(grid, 1)
    small = to_record({"w": np.zeros(1, np.float32)})
    here = ray.get_runtime_context().get_node_id()
    near, far = sorted(grid.machines(), key=lambda node: grid.machines()[node] != here)

    def visit(node: int) -> tuple[float, float]:
        """Return the seconds until a worker's sum is ready, and then until it is added."""
        attempt, before = Attempt.of(opened, {node: []}, model, SHARD), time.perf_counter()
        replies = grid.send_and_receive(attempt.messages)
        grid.stop_failed([node])  # which returns once the worker has answered
        ready = time.perf_counter() - before
        return ready, timed(partial(add_sums, total, replies, [attempt.shards[0].shard_id]))

    def send() -> float:
        attempts = [Attempt.of(opened, {near: []}, small, SHARD) for _ in range(FAN_IN)]
        messages = [attempt.messages[0] for attempt in attempts]
        return timed(lambda: list(grid.send_and_receive(messages)), time.thread_time) / FAN_IN

    ready, merge, _, fetch = np.min([(*visit(near), *visit(far)) for _ in range(REPEATS)], axis=0)
    nowhere = ray.NodeID.from_random().hex()  # so that no process starts
    return {
        "call": min(send() for _ in range(REPEATS)),
        "visit": ready,
        "merge": merge,
        "transfer": fetch - merge,
        "sum_bytes": total.total.nbytes,
        "ping": min(timed(partial(grid.stop_failed, [near])) for _ in range(REPEATS)),
        "start": min(timed(partial(grid._start, nowhere)) for _ in range(REPEATS)),
    }


def main() -> None:
    few, many = server_time(8, 10_000), server_time(10_000, 10_000)
    print(f"The server's time for 10,000 users on as many workers: {many:.3f} s", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        fixed = round_overhead.round_times(Path(scratch, "run"), workers=0, accountant="rdp")
        with two_nodes(Path(scratch)) as address, Workers(None, ray_address=address) as workers:
            on_ray = ray_costs(workers.grid(round_overhead.Idle()))
    costs = Costs(
        fixed=fixed.min(),
        per_user=few / 10_000,
        per_worker=(many - few) / 10_000,
        **on_ray,
    )
    print(json.dumps(asdict(costs), indent=2))


if __name__ == "__main__":
    main()
