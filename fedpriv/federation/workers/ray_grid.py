"""A Flower grid whose nodes are Ray actors, on this machine or across a cluster."""

import itertools
import os
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import ray
from flwr.app import ArrayRecord, Message
from numpy.typing import NDArray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fedpriv.errors import InputError
from fedpriv.federation.workers.grids import Node, OwnGrid, error_reply
from fedpriv.federation.workers.ray_runtime import joined_ray, local_ray
from fedpriv.federation.workers.shipping import PackedTrainer
from fedpriv.privacy.clipping import Update
from fedpriv.training.failures import WorkerError, is_worker_failure
from fedpriv.training.recipe import Recipe


class _Worker:
    """A node in a process of its own."""

    def __init__(
        self, packed: PackedTrainer, node: int, view: tuple[str, str, list[str]] | None
    ) -> None:
        if view is not None:  # on the server's machine, see the files and modules that it sees
            os.environ["HOME"], folder, sys.path[:] = view
            os.chdir(folder)
        self._number, self._trainer = node, packed.open()
        self._node = Node(self._trainer, node)

    def load(self, packed: PackedTrainer) -> None:
        # If the new trainer fails, answers must fail too, and not come from the old one.
        del self._node, self._trainer
        self._trainer = packed.open()
        self._node = Node(self._trainer, self._number)

    def update(
        self, start: NDArray[np.float32], user: int, recipe: Recipe, rng: np.random.Generator
    ) -> Update:
        with warnings.catch_warnings(action="ignore"):
            return self._trainer.update(start.copy(), user, recipe, rng)

    def answer(self, message: Message, arrays: ArrayRecord) -> Message:
        message.content["arrays"] = arrays
        return self._node.answer(message)


class RayGrid(OwnGrid):
    """Long-lived workers, spread over the machines in proportion to their CPUs or GPUs.

    A worker that dies or fails answers with an error, and is stopped. The next `get_node_ids`
    replaces it if its machine is still there, and puts machines that have joined to work.
    """

    def __init__(self, workers: int | None, resource: str, *, local: bool) -> None:
        self._workers, self._resource = workers, resource
        self._view = (str(Path.home()), str(Path.cwd()), sys.path) if local else None
        self._actors: dict[int, tuple[Any, str]] = {}  # by node, each with its machine
        self._per_gpu = 0  # workers
        self._numbers = itertools.count(1)

    def load(self, packed: PackedTrainer) -> None:
        """Give every worker this trainer. A worker does its calls in order, so none comes early."""
        self._packed = ray.put(packed)
        for actor, _ in self._actors.values():
            actor.load.remote(self._packed)
        if not self.get_node_ids():
            raise InputError(
                f"The Ray cluster has no {self._resource}; check `ray_address` and `device`."
            )

    def get_node_ids(self) -> list[int]:
        """Return a node for each worker, starting those that are missing."""
        if self._view is not None and len(self._actors) == self._workers:
            return list(self._actors)
        sizes = {
            machine["NodeID"]: int(machine["Resources"].get(self._resource, 0))
            for machine in ray.nodes()
            if machine["Alive"]
        }
        slots = [
            m for _, m in sorted((i / size, m) for m, size in sizes.items() for i in range(size))
        ]
        wanted = Counter(itertools.islice(itertools.cycle(slots), self._workers or len(slots)))
        if self._resource == "GPU":
            # GPUs are reserved, so a worker beyond the first allotment would never start.
            self._per_gpu = self._per_gpu or -(-wanted.total() // max(len(slots), 1))
            wanted &= Counter({machine: size * self._per_gpu for machine, size in sizes.items()})
        missing = wanted.copy()
        for node, (_, machine) in list(self._actors.items()):
            missing[machine] -= 1
            if missing[machine] < 0:
                self._stop(node)
        for machine in missing.elements():
            self._start(machine, 1 / self._per_gpu if self._per_gpu else 0)
        return list(self._actors)

    def update(
        self, start: NDArray[np.float32], user: int, recipe: Recipe, rng: np.random.Generator
    ) -> Update:
        """Train one user on the first worker, outside any round, and raise whatever that does."""
        node = self.get_node_ids()[0]
        try:
            update: Update = ray.get(self._actors[node][0].update.remote(start, user, recipe, rng))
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

    def _start(self, machine: str, gpus: float) -> None:
        # No CPU is reserved: a worker that waited for one would hold up every round. Ray
        # puts an actor that reserves nothing on a random machine, unless its affinity is hard.
        placed = NodeAffinitySchedulingStrategy(machine, soft=False)
        actor = ray.remote(_Worker).options(num_cpus=0, num_gpus=gpus, scheduling_strategy=placed)
        node = next(self._numbers)
        self._actors[node] = (actor.remote(self._packed, node, self._view), machine)

    def _stop(self, node: int) -> None:
        ray.kill(self._actors.pop(node)[0])

    def _deliver(self, messages: list[Message]) -> Iterator[Message]:
        models: dict[int, Any] = {}  # a model is stored once, and travels once to each machine
        pending, refused = {}, []
        records = [message.content.pop("arrays") for message in messages]
        for message, arrays in zip(messages, records, strict=True):
            if id(arrays) not in models:
                models[id(arrays)] = ray.put(arrays)
            if message.metadata.dst_node_id not in self._actors:
                refused.append(error_reply(message, "the worker has gone"))
                continue
            actor, _ = self._actors[message.metadata.dst_node_id]
            pending[actor.answer.remote(message, models[id(arrays)])] = message
        return itertools.chain(refused, self._replies(pending))

    def _replies(self, pending: dict[Any, Message]) -> Iterator[Message]:
        while pending:
            (ready,), _ = ray.wait(list(pending), fetch_local=False)
            message = pending.pop(ready)
            try:
                reply = ray.get(ready)
            except RayError as error:
                reply = error_reply(message, str(error))
            if reply.has_error():  # only a new process mends a broken GPU context or a leak
                self._stop(message.metadata.dst_node_id)
            yield reply


@contextmanager
def ray_grid(workers: int | None, gpus: bool, address: str | None) -> Iterator[RayGrid]:
    """Hold a grid for the block, on the cluster at `address` or here."""
    with local_ray(workers, gpus) if address is None else joined_ray(address):
        grid = RayGrid(workers, "GPU" if gpus else "CPU", local=address is None)
        try:
            yield grid
        finally:
            grid.close()
