"""The tree along which a simulation's nodes pass the model down and their sums up.

Each node forwards the instruction to its children, trains its own shard, adds the children's sums
to its own, and replies with the one vector. So the server talks only to a few roots.
"""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, runtime_checkable

from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict

from fedpriv.federation.messages import instruction
from fedpriv.federation.shards import Shard

# The most roots, and the most children of a node on its own machine and on others. A node takes
# up its children's sums one at a time, so a wider tree is slower, although it has fewer levels.
FAN_IN = 4


class Branch(NamedTuple):
    """A node with its shard, and the nodes whose sums it adds to its own."""

    node: int
    shard_id: int
    users: list[int]
    children: list["Branch"]

    def walk(self) -> Iterator["Branch"]:
        """Yield this branch and all below it."""
        yield self
        for child in self.children:
            yield from child.walk()

    def message(self, arrays: ArrayRecord, shard: Shard, group: str) -> Message:
        """Return the instruction for this branch's node. `shard` says how everyone trains."""
        records = {
            "shard": replace(shard, users=self.users).to_record(),
            "branch": ConfigRecord({"id": self.shard_id, "children": json.dumps(self.children)}),
        }
        return instruction(RecordDict({"arrays": arrays, **records}), self.node, group)

    @classmethod
    def from_message(cls, message: Message, shard: Shard) -> "Branch":
        """Read what `message` wrote."""
        record = message.content.config_records["branch"]
        children = _from_json(json.loads(str(record["children"])))
        return cls(message.metadata.dst_node_id, int(str(record["id"])), shard.users, children)


@runtime_checkable
class TreeGrid(Protocol):
    """A grid whose nodes can reach each other. On any other grid, every node is a root."""

    def machines(self) -> Mapping[int, str]:
        """Return the machine of each node."""

    def stop_failed(self, nodes: Collection[int]) -> list[str]:
        """Stop those of these nodes that have died or failed, and return their reasons."""


def arrange(leaves: Sequence[Branch], machines: Mapping[int, str]) -> list[Branch]:
    """Join childless branches into at most FAN_IN trees, and return the roots.

    On a cluster, just one sum leaves each machine. A parent always has a lower node id than its
    children, so that nodes cannot wait for each other in a circle, even across attempts.
    """
    by_machine: dict[str, list[Branch]] = {}
    for leaf in sorted(leaves):
        by_machine.setdefault(machines[leaf.node], []).append(leaf)
    if len(by_machine) == 1:
        return _heap(*by_machine.values())
    for first, *others in by_machine.values():
        first.children.extend(_heap(others))
    return _heap([branches[0] for branches in by_machine.values()])


def _heap(branches: list[Branch]) -> list[Branch]:
    """Hang the branches on each other as in a heap, where nobody's parent depends on later ones."""
    for position, branch in enumerate(branches[FAN_IN:]):
        branches[position // FAN_IN].children.append(branch)
    return branches[:FAN_IN]


def _from_json(rows: list[Any]) -> list[Branch]:
    return [Branch(node, id_, users, _from_json(below)) for node, id_, users, below in rows]
