"""The sums that simulation nodes return, and adding them so that no shard counts twice."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict

from fedpriv.federation.messages import read_array, to_record
from fedpriv.privacy.clipping import ClippedSum, Clipping

_COUNTS = ("weight", "votes", "nonprivate_users", "nonprivate_clipped_users")


def write_sum(total: ClippedSum, shard_ids: Iterable[int]) -> RecordDict:
    """Return a node's reply: a sum, and the shards whose users are in it."""
    clipping = {name: v for name, v in asdict(total.clipping).items() if v is not None}
    return RecordDict(
        {
            "sum": to_record({"total": total.total}),
            "shards": ConfigRecord({"ids": list(shard_ids)}),
            "counts": MetricRecord({name: getattr(total, name) for name in _COUNTS}),
            "clipping": ConfigRecord(clipping),
        }
    )


def add_sums(total: ClippedSum, replies: Iterable[Message], awaited: Iterable[int]) -> set[int]:
    """Add the replies' sums to `total`, and return the ids of the shards that are now in it.

    A sum is refused whole if it names a shard twice, or one that is already in or not awaited.

    Assumes: each sum holds the shards that it names, and no others.
    Guarantees: however replies are lost, repeated or delayed, `total` gains each returned shard
    once, and nothing else.
    """
    missing, added = set(awaited), set[int]()
    for reply in replies:
        if not reply.has_content():
            continue
        named: Any = reply.content.config_records["shards"]["ids"]
        ids = set(named)
        if ids and len(ids) == len(named) and ids <= missing:
            total.merge(_read_sum(reply.content, total.total.size))
            missing -= ids
            added |= ids
    return added


def _read_sum(content: RecordDict, size: int) -> ClippedSum:
    clipping: dict[str, Any] = dict(content.config_records["clipping"])
    total = ClippedSum(Clipping(**clipping), [0])  # its vector is the reply's, without a copy
    array = read_array(content.array_records["sum"]["total"], (size,))
    total.total = array.astype(np.float64, copy=False)
    for name in _COUNTS:
        setattr(total, name, content.metric_records["counts"][name])
    return total
