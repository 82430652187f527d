"""A population with one user on each node, whose replies are not trusted."""

import time
from collections.abc import Iterable, Mapping
from logging import INFO

import numpy as np
from flwr.app import Array, ArrayRecord, Message, RecordDict
from flwr.common import log
from flwr.serverapp import Grid
from numpy.typing import NDArray

from fedpriv.errors import InputError, warn
from fedpriv.federation.messages import instruction, read_array
from fedpriv.federation.populations.population import OpenRound
from fedpriv.privacy.clipping import Update, user_weight

_LONGEST_WAIT, _SETTLED_AFTER = 120.0, 2.0  # seconds


class UserNodes:
    """Samples the connected nodes, and turns each trained model into an update."""

    def __init__(self, users: int, arrays_key: str, config_key: str, examples_key: str) -> None:
        self._users = users
        self._arrays_key, self._config_key, self._examples_key = (
            arrays_key,
            config_key,
            examples_key,
        )
        self._nodes: list[int] = []
        self._warned = False
        self._sent: dict[int, Message] = {}

    def count(self, grid: Grid) -> int:
        """Return the number of connected nodes, waiting at the start and whenever there is none."""
        nodes = sorted(set(grid.get_node_ids()))
        if not nodes:
            log(INFO, "Waiting for nodes to connect. No round is charged until one has.")
        self._nodes = nodes if nodes and self._nodes else self._wait_for_nodes(grid)
        if 2 * len(self._nodes) < self._users and not self._warned:
            self._warned = True
            warn(  # without the exact number, which would be a release without noise
                f"Fewer than half of the {self._users:,} `users` are connected. The model's steps "
                "shrink in proportion, but the noise does not. Connect more nodes, or set `users` "
                "to the number that will be connected."
            )
        return len(self._nodes)

    def user_keys(self) -> NDArray[np.uint64]:
        """Refuse: a node that connects again gets a new id, so its turns could not be counted."""
        raise InputError("This mechanism needs users with lasting ids, which plain nodes lack.")

    def online(self, grid: Grid, number: int) -> tuple[NDArray[np.intp], NDArray[np.uint64]]:
        """Refuse, as `user_keys` does."""
        return np.arange(len(self._nodes)), self.user_keys()

    def instruct(self, opened: OpenRound) -> list[Message]:
        """Return the message that Flower's FedAvg would send, for each sampled node."""
        nodes = [self._nodes[user] for user in opened.cohort]
        content = RecordDict({self._arrays_key: opened.arrays, self._config_key: opened.config})
        group = str(opened.config["server-round"])
        self._sent = {node: instruction(RecordDict(dict(content)), node, group) for node in nodes}
        return list(self._sent.values())

    def collect(self, opened: OpenRound, replies: Iterable[Message]) -> None:
        """Use each sampled node's first reply. One that is missing or unusable adds nothing."""
        for reply in replies:
            sent = self._sent.get(reply.metadata.src_node_id)
            # A grid numbers a message as it sends it, so another number means an earlier round.
            if sent is None or sent.metadata.message_id not in (
                "",
                reply.metadata.reply_to_message_id,
            ):
                continue
            del self._sent[reply.metadata.src_node_id]
            try:
                update, weight = self._read(opened, reply.content)
            except Exception:
                continue  # aborting, or logging, would be an unnoised signal from one user
            opened.round.sum.add(update, weight)
        self._sent = {}

    def _read(self, opened: OpenRound, content: RecordDict) -> tuple[Update, float]:
        records = dict(content.array_records)
        (record,) = [records[self._arrays_key]] if self._arrays_key in records else records.values()
        arrays, shapes = _matched(record, opened), opened.layout.shapes
        trained = {name: read_array(arrays[name], shape) for name, shape in shapes.items()}
        with np.errstate(all="ignore"):
            update = opened.layout.flatten(trained, np.float64) - opened.start
        reported = (metrics.get(self._examples_key) for metrics in content.metric_records.values())
        examples = next((value for value in reported if isinstance(value, int | float)), 0)
        return update, user_weight(examples, opened.weight_cap)

    def _wait_for_nodes(self, grid: Grid) -> list[int]:
        """Return the nodes once all users are connected, or some are and no more are coming."""
        began = changed = time.monotonic()
        seen = 0
        while len(nodes := sorted(set(grid.get_node_ids()))) < self._users:
            now = time.monotonic()
            if len(nodes) != seen:
                seen, changed = len(nodes), now
            if nodes and (now - changed > _SETTLED_AFTER or now - began > _LONGEST_WAIT):
                break
            if not nodes:
                began = now
            time.sleep(0.1)
        return nodes


def _matched(reply: ArrayRecord, opened: OpenRound) -> Mapping[str, Array]:
    """Return a reply's arrays under the server's names: by position, if either side has none."""
    if opened.layout.shapes.keys() <= reply.keys():
        return reply
    if not (_is_list(reply) or _is_list(opened.arrays)):
        raise ValueError("the arrays have other names")
    # A client may leave out the integer arrays, which are not trained.
    names = opened.arrays if len(reply) == len(opened.arrays) else opened.layout.shapes
    return dict(zip(names, reply.values(), strict=True))


def _is_list(record: ArrayRecord) -> bool:
    """Say whether the record has only the names that ArrayRecord(list) gives."""
    return list(record) == [str(place) for place in range(len(record))]
