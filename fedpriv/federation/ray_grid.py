"""A Flower grid whose nodes are Ray actors."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
from flwr.app import Message
from ray import cloudpickle
from ray.exceptions import RayError

from fedpriv.errors import InputError
from fedpriv.federation.grids import Node, OwnGrid, error_reply
from fedpriv.federation.ray_runtime import local_ray
from fedpriv.training.recipe import Trainer


class _Worker:
    """A node in a process of its own, which sees the files and modules that the server sees."""

    def __init__(self, trainer: bytes, node: int, home: str, cwd: str, path: list[str]) -> None:
        os.environ["HOME"] = home
        os.chdir(cwd)
        sys.path[:] = path
        self._node = Node(cloudpickle.loads(trainer), node)  # pickled by our own server process

    def answer(self, message: Message) -> Message:
        return self._node.answer(message)


class RayGrid(OwnGrid):
    """Long-lived workers. One that dies answers with an error and is replaced."""

    def __init__(self, trainer: bytes, workers: int) -> None:
        self._trainer = ray.put(trainer)
        self._actors = {node: self._start(node) for node in range(1, workers + 1)}

    def get_node_ids(self) -> list[int]:
        """Return a node for each worker."""
        return list(self._actors)

    def close(self) -> None:
        """Stop the workers."""
        for actor in self._actors.values():
            ray.kill(actor)

    def _start(self, node: int) -> Any:
        # No CPU is reserved, so that a caller's own small Ray instance cannot starve a worker.
        actor = ray.remote(num_cpus=0)(_Worker)
        return actor.remote(self._trainer, node, str(Path.home()), str(Path.cwd()), sys.path)

    def _deliver(self, messages: list[Message]) -> Iterator[Message]:
        pending = {
            self._actors[message.metadata.dst_node_id].answer.remote(message): message
            for message in messages
        }
        while pending:
            (ready,), _ = ray.wait(list(pending))
            message = pending.pop(ready)
            try:
                reply = ray.get(ready)
            except RayError as error:
                node = message.metadata.dst_node_id
                ray.kill(self._actors[node])
                self._actors[node] = self._start(node)
                reply = error_reply(message, str(error))
            yield reply


def _pickle_for_workers(trainer: Trainer) -> bytes:
    """Pickle by value the code of modules that a worker could not import, such as a test's."""
    strays = [
        module
        for name, module in list(sys.modules.items())
        if name.isidentifier()
        and getattr(module, "__name__", None) == name != "__main__"
        and not any(finder.find_spec(name, None) for finder in sys.meta_path)
    ]
    for module in strays:
        cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(trainer))
    finally:
        for module in strays:
            cloudpickle.unregister_pickle_by_value(module)


@contextmanager
def ray_grid(trainer: Trainer, workers: int) -> Iterator[RayGrid]:
    """Start Ray with a copy of the trainer in each worker, and stop it after the block."""
    try:
        pickled = _pickle_for_workers(trainer)
    except Exception as error:
        raise InputError(
            f"The task cannot be sent to workers ({error}). Open files, locks and connections "
            "when they are first used rather than up front, or set `workers` to 0."
        ) from error
    with local_ray(workers):
        grid = RayGrid(pickled, workers)
        try:
            yield grid
        finally:
            grid.close()
