"""What the server asks of a simulation node: to train a shard of users."""

from dataclasses import asdict, dataclass
from typing import Any

from flwr.app import ConfigRecord

from fedpriv.privacy.clipping import Clipping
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
        clipping = Clipping(fields.pop("clip_norm"), fields.pop("mode"), fields.pop("bits", None))
        return cls(recipe=Recipe(clipping=clipping, **fields), **own)
