"""A population of enrolled devices: what each is asked, and the little that it may answer."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid
from numpy.typing import NDArray

from fedpriv.federation.messages import instruction
from fedpriv.federation.population import OpenRound
from fedpriv.federation.shards import Shard
from fedpriv.privacy.clipping import ClippedSum
from fedpriv.training.recipe import Recipe


def write_update(total: ClippedSum, weight: float) -> RecordDict:
    """Return a device's reply: its clipped update, its weight and, if asked for, its one bit."""
    values: dict[str, Any] = {"update": total.total.astype("<f4").tobytes(), "weight": weight}
    if total.clipping.mode == "adaptive":
        values["within"] = total.votes > 0
    return RecordDict({"reply": ConfigRecord(values)})


class Devices:
    """Samples the roster, whoever is online, and trusts nothing that a device says.

    A device's node id is its key in the roster, which outlasts its connections.
    """

    def __init__(self, roster: Callable[[], Iterable[int]], recipe: Recipe, task: str) -> None:
        self._roster, self._recipe, self._task = roster, recipe, task
        self._keys: list[int] = []
        self._awaited: set[int] = set()

    def count(self, grid: Grid) -> int:
        """Return the number of enrolled devices, once they can be reached."""
        grid.get_node_ids()  # waits for the server, so that no round is paid for while it is down
        self._keys = sorted(self._roster())
        return len(self._keys)

    def available(self, grid: Grid, number: int) -> tuple[NDArray[np.intp], NDArray[np.uint64]]:
        """Return the enrolled devices that are online, and their keys."""
        online = set(grid.get_node_ids())
        self._keys = sorted(online.intersection(self._roster()))
        return np.arange(len(self._keys)), np.array(self._keys, np.uint64)

    def instruct(self, opened: OpenRound) -> list[Message]:
        """Ask each of the cohort to train its own user. No message tells of any other."""
        private = opened.private
        shard = Shard(
            task=self._task,
            users=[0],
            recipe=replace(self._recipe, clipping=private.mechanism.clipping),
            weight_cap=opened.weight_cap,
            local_seed=private.local_seed,
        )
        content: dict[str, Any] = {"arrays": opened.arrays, "shard": shard.to_record()}
        if private.release.ftrl is not None:
            content["ftrl"] = ConfigRecord(private.release.ftrl)
        self._awaited = {self._keys[user] for user in private.cohort}
        group = str(opened.config["server-round"])
        return [instruction(RecordDict(dict(content)), key, group) for key in self._awaited]

    def collect(self, opened: OpenRound, replies: Iterable[Message]) -> None:
        """Clip each device's first reply again. One that is missing or unusable adds nothing."""
        for reply in replies:
            if reply.metadata.src_node_id not in self._awaited:
                continue
            self._awaited.remove(reply.metadata.src_node_id)
            try:
                values: Any = reply.content.config_records["reply"]
                update = np.frombuffer(values["update"], "<f4")
                weight = 1.0 if opened.weight_cap is None else float(values["weight"])
            except Exception:
                continue  # aborting, or logging, would be an unnoised signal from one user
            within = values.get("within")
            opened.private.sum.add(update, weight, within - 0.5 if isinstance(within, bool) else 0)
