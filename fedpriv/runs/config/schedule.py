"""The entries of the `schedule` setting."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, model_serializer, model_validator


class Phase(BaseModel):
    """From `round` on, these values replace the earlier ones."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    round: int = Field(ge=2)
    clip_norm: float | None = Field(None, gt=0)
    noise_multiplier: float | None = Field(None, ge=0, le=1e5)

    @model_validator(mode="before")
    @classmethod
    def _parse(cls, value: Any) -> Any:
        """Read a flag's spelling, such as 80:clip_norm=0.1,noise_multiplier=0.5."""
        if not isinstance(value, str):
            return value
        first, _, changes = value.partition(":")
        pairs = (change.partition("=") for change in changes.split(",") if change.strip())
        return {"round": first} | {name.strip().replace("-", "_"): v for name, _, v in pairs}

    @model_validator(mode="after")
    def _require_change(self) -> "Phase":
        if self.clip_norm is None and self.noise_multiplier is None:
            raise ValueError("it changes nothing")
        return self

    @model_serializer
    def _given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


def rounds_by_noise(
    schedule: Sequence[Phase], first: float | None, done: int, rounds: int
) -> Counter[float | None]:
    """Count the `rounds` that follow `done` by their noise multiplier, which starts as `first`."""
    changes = [phase for phase in schedule if phase.noise_multiplier is not None]
    multipliers = [first, *(phase.noise_multiplier for phase in changes)]
    edges = [min(max(phase.round - 1 - done, 0), rounds) for phase in changes]
    counts: Counter[float | None] = Counter()
    for multiplier, (start, end) in zip(multipliers, pairwise([0, *edges, rounds]), strict=True):
        counts[multiplier] += end - start
    return +counts
