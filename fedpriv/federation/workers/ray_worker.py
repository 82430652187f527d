"""A Ray actor that is one node, and how messages travel to and from it."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import ray
from flwr.app import Array, ArrayRecord, Message
from numpy.typing import NDArray
from ray.exceptions import RayError

from fedpriv.federation.workers.grids import Node, error_reply
from fedpriv.federation.workers.shipping import PackedTrainer
from fedpriv.privacy.clipping import Update
from fedpriv.training.recipe import Recipe

View = tuple[str, str, list[str]]  # the server's home folder, working folder and import path
# A record's arrays with their bytes as NumPy arrays, which Ray shares where it would copy bytes.
_Shared = dict[str, tuple[str, tuple[int, ...], str, NDArray[np.uint8]]]


def worker_name(grid: str, node: int) -> str:
    """Return the name by which a grid's workers find each other."""
    return f"fedpriv-{grid}-{node}"


class Worker:
    """A node in a process of its own."""

    def __init__(self, packed: PackedTrainer, grid: str, node: int, view: View | None) -> None:
        if view is not None:  # on the server's machine, see the files and modules that it sees
            os.environ["HOME"], folder, sys.path[:] = view
            os.chdir(folder)
        self._grid, self._number = grid, node
        self._peers: dict[int, Any] = {}
        self._failure: str | None = None
        self._open(packed)

    def load(self, packed: PackedTrainer) -> None:
        """Change to another trainer."""
        # If the new trainer fails, answers must fail too, and not come from the old one.
        del self._node, self._trainer
        try:
            self._open(packed)
        except Exception as error:
            self._failure = repr(error)

    def update(
        self, start: NDArray[np.float32], user: int, recipe: Recipe, rng: np.random.Generator
    ) -> Update:
        """Train one user outside any round."""
        with warnings.catch_warnings(action="ignore"):
            return self._trainer.update(start.copy(), user, recipe, rng)

    def answer(self, message: Message, model: _Shared) -> tuple[Message, _Shared]:
        """Return the reply to a message, with its sum apart."""
        message.content["arrays"] = _to_record(model)
        reply = self._node.answer(message)
        if reply.has_error():
            self._failure = reply.error.reason
            return reply, {}
        return reply, _to_shared(reply.content.pop("sum"))

    def failure(self) -> str | None:
        """Return why this worker has failed, if it ever has."""
        return self._failure

    def _open(self, packed: PackedTrainer) -> None:
        self._trainer = packed.open()
        self._node = Node(self._trainer, self._number, lambda sent: exchange(sent, self._peer))

    def _peer(self, node: int) -> Any:
        if node not in self._peers:
            try:
                self._peers[node] = ray.get_actor(worker_name(self._grid, node))
            except ValueError:
                return None
        return self._peers[node]


def exchange(messages: list[Message], find: Callable[[int], Any]) -> Iterator[Message]:
    """Send the messages now, and yield a reply to each as it comes, holding one sum at a time.

    `find` returns a node's actor, or None if it has gone. The model is stored once, here, so that
    the recipients' machines fetch it from this one rather than all from the server's.
    """
    models: dict[int, Any] = {}
    pending, unsent = {}, []
    records = [message.content.pop("arrays") for message in messages]
    for message, arrays in zip(messages, records, strict=True):
        if id(arrays) not in models:
            models[id(arrays)] = ray.put(_to_shared(arrays))
        if (actor := find(message.metadata.dst_node_id)) is None:
            unsent.append(message)
        else:
            pending[actor.answer.remote(message, models[id(arrays)])] = message
    return _replies(unsent, pending)


def _replies(unsent: list[Message], pending: dict[Any, Message]) -> Iterator[Message]:
    for message in unsent:
        yield error_reply(message, "the worker has gone")
    while pending:
        (ready,), _ = ray.wait(list(pending), fetch_local=False)
        message = pending.pop(ready)
        try:
            reply, total = ray.get(ready)
        except RayError as error:  # the worker has died, or its machine with the finished sum
            reply = error_reply(message, str(error))
        if reply.has_content():
            reply.content["sum"] = _to_record(total)
        yield reply


def _to_shared(record: Any) -> _Shared:
    return {
        name: (array.dtype, array.shape, array.stype, np.frombuffer(array.data, np.uint8))
        for name, array in record.items()
    }


def _to_record(shared: _Shared) -> ArrayRecord:
    record = ArrayRecord()
    for name, (dtype, shape, stype, data) in shared.items():
        array: Any = Array(dtype, shape, stype, b"")
        array.data = data.data  # the constructor takes only bytes, which would be a copy
        record[name] = array
    return record
