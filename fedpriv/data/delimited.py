"""CSV and its relatives, as programs and spreadsheets write them."""

import csv
from collections.abc import Iterator
from itertools import chain, islice
from typing import TextIO

from fedpriv.data.rows import RawRow, ReadOptions, find_columns, has_columns
from fedpriv.errors import InputError

_DELIMITERS = ",;\t|"
_TITLE_LINES = 50  # how far down the header may stand
_LONGEST_FIELD = 1 << 24


def read_delimited(text: TextIO, options: ReadOptions, source: str) -> Iterator[RawRow]:
    """Yield the rows below the first line that names a user and a text column."""
    head = list(islice(text, _TITLE_LINES))
    start, delimiter, names = _find_header(head, options)
    user, body = map(names.index, find_columns(names, options, source))
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_FIELD))
    # Strict, because one stray quote would silently make other users' rows part of one text.
    lines = chain(head[start + 1 :], text)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 2
    try:
        for cells in reader:
            if "".join(cells[len(names) :]).strip():
                raise csv.Error(f"it has {len(cells)} fields where the header has {len(names)}")
            cells += [""] * (len(names) - len(cells))
            repeats_header = (cells[user], cells[body]) == (names[user], names[body])
            if "".join(cells).strip() and not repeats_header:
                yield cells[user], cells[body]
            line = start + 2 + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{source}, line {line}, is not valid CSV: {error}. Put a text that holds "
            f"{delimiter!r}, a quote or a line break in double quotes, with its own quotes doubled."
        ) from None


def _find_header(head: list[str], options: ReadOptions) -> tuple[int, str, list[str]]:
    """Return the header's line, delimiter and names; failing that, those of the widest line."""
    candidates = [
        (number, delimiter, _names(line, delimiter))
        for number, line in enumerate(head)
        for delimiter in _DELIMITERS
    ]
    for candidate in candidates:
        if has_columns(candidate[2], options):
            return candidate
    return next((c for c in candidates if sum(map(bool, c[2])) > 1), (0, ",", head[:1]))


def _names(line: str, delimiter: str) -> list[str]:
    cells = csv.reader([line[:10_000].rstrip("\r\n")], delimiter=delimiter, skipinitialspace=True)
    return [name.strip() for name in next(cells, [])]
