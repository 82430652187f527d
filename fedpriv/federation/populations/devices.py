"""A population of enrolled devices: what each is asked, and the little that it may answer."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
from flwr.app import Message, RecordDict
from flwr.serverapp import Grid
from numpy.typing import NDArray

from fedpriv.federation import wire
from fedpriv.federation.messages import instruction
from fedpriv.federation.populations.population import OpenRound
from fedpriv.federation.shards import Shard
from fedpriv.training.hooks.spec import NO_HOOKS, Hooks
from fedpriv.training.layout import Arrays
from fedpriv.training.recipe import Recipe

# Is told what the next messages hold, their round, and the chance that any one device gets one.
Announce = Callable[[wire.Plain, str, float], None]


def announce_nothing(content: wire.Plain, name: str, share: float) -> None:
    """Do for a grid whose devices all stay connected."""


class Devices:
    """Samples the roster, whoever is online, and trusts nothing that a device says.

    A device's node id is its key in the roster, which outlasts its connections.
    """

    def __init__(
        self,
        roster: Callable[[], Iterable[int]],
        recipe: Recipe,
        task: str,
        hooks: Hooks = NO_HOOKS,
        announce: Announce = announce_nothing,
    ) -> None:
        wire.require_sendable(recipe)
        self._roster, self._recipe, self._task = roster, recipe, task
        self._hooks, self._announce = hooks, announce
        self._keys: list[int] = []
        self._awaited: set[int] = set()

    def count(self, grid: Grid) -> int:
        """Return the number of enrolled devices, once one of them can be reached."""
        grid.get_node_ids()  # waits, so that no round is paid for while nobody is connected
        self._keys = sorted(self._roster())
        return len(self._keys)

    def user_keys(self) -> NDArray[np.uint64]:
        """Return the hashes of the names that they are enrolled under, whatever their devices."""
        return np.array(self._keys, np.uint64)

    def online(self, grid: Grid, number: int) -> tuple[NDArray[np.intp], NDArray[np.uint64]]:
        """Return the enrolled devices that are online, and their keys."""
        online = set(grid.get_node_ids())
        self._keys = sorted(online.intersection(self._roster()))
        return np.arange(len(self._keys)), self.user_keys()

    def instruct(self, opened: OpenRound) -> list[Message]:
        """Ask each of the cohort to train its own user. No message tells of any other."""
        content, group = self._instruction(opened), str(opened.config["server-round"])
        self._awaited = {self._keys[user] for user in opened.cohort}
        self._announce(wire.Plain.of(content), group, opened.round.parameters.sampling_rate)
        return [instruction(RecordDict(dict(content)), key, group) for key in self._awaited]

    def offer(self, arrays: Arrays) -> wire.Plain:
        """Return a model with its description, for devices to use and not to train."""
        return wire.Plain({"shard": {"task": self._task}}, arrays)

    def collect(self, opened: OpenRound, replies: Iterable[Message]) -> None:
        """Clip each device's first reply again. One that is missing or unusable adds nothing."""
        weighted = opened.weight_cap is not None
        for _, content in self._first_replies(replies):
            try:
                update, weight, vote = wire.read_update(content, weighted=weighted)
            except Exception:
                continue  # aborting, or logging, would be an unnoised signal from one user
            opened.round.sum.add(update, weight, vote)

    def _instruction(self, opened: OpenRound) -> RecordDict:
        charged = opened.round
        shard = Shard(
            task=self._task,
            users=[0],
            recipe=replace(self._recipe, clipping=charged.parameters.clipping),
            weight_cap=opened.weight_cap,
            local_seed=charged.local_seed,
        )
        limits = charged.mechanism.limits_for_devices(charged.release)
        content = wire.write_instruction(shard, opened.arrays, limits, self._hooks.names)
        wire.declare_noise(content, charged.parameters.noise_multiplier)
        return content

    def _first_replies(self, replies: Iterable[Message]) -> Iterator[tuple[int, RecordDict]]:
        """Yield the first reply of each device in the cohort, with the device's key."""
        for reply in replies:
            if (user := reply.metadata.src_node_id) in self._awaited:
                self._awaited.remove(user)
                if reply.has_content():
                    yield user, reply.content
