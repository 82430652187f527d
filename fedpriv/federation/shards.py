"""What the server and a simulation node say to each other: a shard of users, and their sum."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, MetricRecord, RecordDict

from fedpriv.federation.messages import read_array, to_record
from fedpriv.privacy.clipping import ClippedSum, Clipping
from fedpriv.training.recipe import Recipe


@dataclass(frozen=True, kw_only=True)
class Shard:
    """The part of a cohort that one node trains, and how."""

    task: str  # tells a node that was not started with a trainer where the data are
    users: list[int]
    recipe: Recipe
    weight_cap: float | None
    local_seed: int  # for shuffling and dropout; unrelated to sampling and noise

    def to_record(self) -> ConfigRecord:
        """Write the shard with the flat, non-null values that Flower can carry."""
        fields = vars(self) | asdict(self.recipe)
        fields |= fields.pop("clipping")
        del fields["recipe"]
        return ConfigRecord({name: value for name, value in fields.items() if value is not None})

    @classmethod
    def from_record(cls, record: ConfigRecord) -> "Shard":
        """Read what `to_record` wrote."""
        fields: dict[str, Any] = {"batch_size": None, "weight_cap": None, **record}
        own = {name: fields.pop(name) for name in ("task", "users", "weight_cap", "local_seed")}
        clipping = Clipping(fields.pop("clip_norm"), fields.pop("mode"))
        return cls(recipe=Recipe(clipping=clipping, **fields), **own)


def write_sum(total: ClippedSum) -> RecordDict:
    """Return a node's reply."""
    counts = MetricRecord(
        {
            "weight": total.weight,
            "votes": total.votes,
            "nonprivate_users": total.nonprivate_users,
            "nonprivate_clipped_users": total.nonprivate_clipped_users,
        }
    )
    clipping = ConfigRecord(asdict(total.clipping))
    return RecordDict(
        {"sum": to_record({"total": total.total}), "counts": counts, "clipping": clipping}
    )


def read_sum(content: RecordDict, sizes: Sequence[int]) -> ClippedSum:
    """Read what `write_sum` wrote."""
    clipping: dict[str, Any] = dict(content.config_records["clipping"])
    total = ClippedSum(Clipping(**clipping), sizes)
    array = read_array(content.array_records["sum"]["total"], total.total.shape)
    total.total = array.astype(np.float64, copy=False)
    counts: dict[str, Any] = dict(content.metric_records["counts"])
    total.weight, total.votes = counts["weight"], counts["votes"]
    total.nonprivate_users = counts["nonprivate_users"]
    total.nonprivate_clipped_users = counts["nonprivate_clipped_users"]
    return total
