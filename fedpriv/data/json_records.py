"""JSON Lines."""

import json
from collections.abc import Iterator
from typing import TextIO

from fedpriv.data.rows import RawRow, ReadOptions, find_columns
from fedpriv.errors import InputError


def read_json(text: TextIO, options: ReadOptions, source: str) -> Iterator[RawRow]:
    """Yield a row for each object; the first one shows which keys to read."""
    columns = None
    for number, line in enumerate(text, start=1):
        if not line.strip():
            continue
        try:
            record = json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{source}, line {number}, is not JSON ({error}); mend it.") from None
        if not isinstance(record, dict):
            raise InputError(f"{source}, line {number}, is not an object; give one object a line.")
        columns = columns or find_columns(list(record), options, source)
        yield record.get(columns[0]), record.get(columns[1])
