"""One attempt at training some hosted users: which node got whom, and what came back."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from flwr.app import ArrayRecord, Message
from flwr.serverapp import Grid

from fedpriv.federation.partial_sums import add_sums
from fedpriv.federation.populations.population import OpenRound
from fedpriv.federation.shards import Shard
from fedpriv.federation.tree import Branch, TreeGrid, arrange
from fedpriv.privacy.clipping import ClippedSum

# No id is used twice, so a late sum from an earlier attempt, round or run is never awaited.
_SHARD_IDS = itertools.count()


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """A shard for each of some nodes, and the messages to the roots among them."""

    shards: list[Branch]
    messages: list[Message]

    @classmethod
    def of(
        cls, opened: OpenRound, users: Mapping[int, list[int]], arrays: ArrayRecord, how: Shard
    ) -> "Attempt":
        """Plan that each node trains its `users` from `arrays`."""
        shards = [Branch(node, next(_SHARD_IDS), own, []) for node, own in users.items()]
        grid, group = opened.grid, str(opened.config["server-round"])
        roots = arrange(shards, grid.machines()) if isinstance(grid, TreeGrid) else shards
        return cls(shards=shards, messages=[root.message(arrays, how, group) for root in roots])

    def add_replies(
        self, total: ClippedSum, replies: Iterable[Message], grid: Grid
    ) -> tuple[list[Branch], str]:
        """Add the sums to `total`. Return the shards that they lack, and a reason for that."""
        reasons = ["it did not answer"]

        def noting_errors() -> Iterator[Message]:
            for reply in replies:
                if reply.has_error():
                    reasons.append(str(reply.error.reason))
                yield reply

        added = add_sums(total, noting_errors(), (shard.shard_id for shard in self.shards))
        lost = [shard for shard in self.shards if shard.shard_id not in added]
        if lost and isinstance(grid, TreeGrid):  # a node that fails hides those below it
            reasons += grid.stop_failed([shard.node for shard in lost])
        return lost, reasons[-1]
