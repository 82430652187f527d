"""A Flower grid whose nodes are Ray actors, on this machine or across a cluster."""

import itertools
import sys
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import ray
from flwr.app import Message
from numpy.typing import NDArray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fedpriv.errors import InputError
from fedpriv.federation.workers.grids import OwnGrid
from fedpriv.federation.workers.offline import WORKER_TUNING
from fedpriv.federation.workers.placement import Placement
from fedpriv.federation.workers.ray_runtime import Cluster, joined_ray, local_ray
from fedpriv.federation.workers.ray_worker import Worker, exchange, worker_name
from fedpriv.federation.workers.shipping import PackedTrainer
from fedpriv.privacy.clipping import Update
from fedpriv.training.failures import WorkerError, is_worker_failure
from fedpriv.training.recipe import Recipe


class RayGrid(OwnGrid):
    """Long-lived workers, spread over the machines, that can pass their sums up a tree.

    A worker that has died or failed is stopped by `stop_failed`. The next `get_node_ids` replaces
    it if its machine is still there, and puts machines that have joined to work.
    """

    def __init__(self, workers: int | None, resource: str, *, local: bool) -> None:
        self._resource = resource
        self._placement = Placement(workers, reserved=resource == "GPU")
        self._view = (str(Path.home()), str(Path.cwd()), sys.path) if local else None
        self._name = uuid.uuid4().hex
        self._actors: dict[int, Any] = {}  # by node
        self._machines: dict[int, str] = {}  # by node
        self._sizes: dict[str, int] | None = None  # of the machines, while no worker is missing
        self._numbers = itertools.count(1)
        # Ray neither restarts a worker nor repeats its calls, nor rebuilds a sum that is lost.
        # No CPU is reserved: a worker that waited for one would hold up every round.
        self._actor_class: Any = ray.remote(max_restarts=0, max_task_retries=0, num_cpus=0)(Worker)

    def load(self, packed: PackedTrainer) -> None:
        """Give every worker this trainer, and wait until those that had another have changed."""
        self._packed = ray.put(packed)
        for actor in self._actors.values():
            actor.load.remote(self._packed)
        # A parent's message could overtake the server's, and be answered by the earlier trainer.
        self.stop_failed(list(self._actors))
        if not self.get_node_ids():
            raise InputError(
                f"The Ray cluster has no {self._resource}; check `ray_address` and `device`."
            )

    def get_node_ids(self) -> list[int]:
        """Return a node for each worker, starting those that are missing."""
        if self._view is not None and self._sizes:
            return list(self._actors)
        sizes = {
            machine["NodeID"]: int(machine["Resources"].get(self._resource, 0))
            for machine in ray.nodes()
            if machine["Alive"]
        }
        if sizes != self._sizes:
            surplus, missing = self._placement.changes(sizes, self._machines)
            for node in surplus:
                self._stop(node)
            for machine in missing:
                self._start(machine)
            self._sizes = sizes
        return list(self._actors)

    def machines(self) -> Mapping[int, str]:
        """Return the machine of each node."""
        return self._machines

    def stop_failed(self, nodes: Collection[int]) -> list[str]:
        """Stop those of these nodes that have died or failed, and return their reasons."""
        answers = {node: self._actors[node].failure.remote() for node in nodes}
        reasons = []
        for node, answer in answers.items():
            try:
                reason = ray.get(answer)
            except RayError as error:
                reason = str(error)
            if reason is not None:  # only a new process mends a broken GPU context or a leak
                self._stop(node)
                reasons.append(reason)
        return reasons

    def update(
        self, start: NDArray[np.float32], user: int, recipe: Recipe, rng: np.random.Generator
    ) -> Update:
        """Train one user on the first worker, outside any round, and raise whatever that does."""
        node = self.get_node_ids()[0]
        try:
            update: Update = ray.get(self._actors[node].update.remote(start, user, recipe, rng))
        except RayTaskError as error:
            if is_worker_failure(error.cause):
                self._stop(node)
            raise error.cause from error
        except RayError as error:
            self._stop(node)
            raise WorkerError(f"the worker's process ended: {error}") from error
        return update

    def close(self) -> None:
        """Stop the workers."""
        for node in list(self._actors):
            self._stop(node)

    def _start(self, machine: str) -> None:
        node = next(self._numbers)
        actor = self._actor_class.options(
            name=worker_name(self._name, node),
            num_gpus=self._placement.share,
            # Ray puts an actor that reserves nothing on a random machine, unless this is hard.
            scheduling_strategy=NodeAffinitySchedulingStrategy(machine, soft=False),
            runtime_env={"env_vars": WORKER_TUNING} if self._view is None else None,
        )
        self._actors[node] = actor.remote(self._packed, self._name, node, self._view)
        self._machines[node] = machine

    def _stop(self, node: int) -> None:
        ray.kill(self._actors.pop(node))
        del self._machines[node]
        self._sizes = None

    def _deliver(self, messages: list[Message]) -> Iterator[Message]:
        return exchange(messages, self._actors.get)


@contextmanager
def ray_grid(workers: int | None, gpus: bool, cluster: Cluster | None) -> Iterator[RayGrid]:
    """Hold a grid for the block, on a cluster or here."""
    with local_ray(workers, gpus) if cluster is None else joined_ray(cluster):
        grid = RayGrid(workers, "GPU" if gpus else "CPU", local=cluster is None)
        try:
            yield grid
        finally:
            grid.close()
