"""The logs with a line of JSON for each round, such as metrics.jsonl."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedpriv.durable import replace_file
from fedpriv.runs.store.documents import to_json

# The keys of a line of metrics.jsonl that are not scores.
RESERVED = (
    *("round", "epsilon", "delta", "accountant"),
    *("clip_norm", "noise_multiplier", "noised_updates"),
)
PUBLIC_LOSS = "public_validation_loss"  # in the lines of a pretraining run


def append_record(path: Path, record: Mapping[str, Any]) -> None:
    """Add a line to a JSON Lines log."""
    with path.open("a", encoding="utf-8") as file:
        file.write(to_json(record) + "\n")


def read_records(path: Path) -> list[dict[str, Any]]:
    """Return the lines of a JSON Lines log, without any that a crash or a fault has spoilt."""
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            record = json.loads(line)
        except ValueError:
            continue
        if isinstance(record, dict) and isinstance(record.get("round"), int):
            records.append(record)
    return records


def write_records(path: Path, records: list[dict[str, Any]]) -> None:
    """Replace a JSON Lines log."""
    replace_file(path, "".join(to_json(record) + "\n" for record in records).encode())


def last_scores(records: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Return the latest evaluation, in which a score that was not finite is NaN."""
    evaluated = (line for line in reversed(records) if line.keys() - set(RESERVED))
    last: Mapping[str, Any] = next(evaluated, {})
    return {k: math.nan if v is None else v for k, v in last.items() if k not in RESERVED}
