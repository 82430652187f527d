"""CSV and its relatives, as programs and spreadsheets write them."""

import csv
from collections.abc import Iterator
from itertools import chain
from typing import TextIO

from fedpriv.data.formats.lines import bounded_lines
from fedpriv.data.origin import LONGEST_RECORD, Origin, RawRow
from fedpriv.errors import InputError

_DELIMITERS = ",;\t|"
_TITLE_LINES = 50  # how far down the header may stand
_SAMPLE = 1 << 20  # characters that show whether quotes mean anything
_ADVICE = " The file needs a header row; if it is one user's plain text, set `format` to text."


def read_delimited(text: TextIO, origin: Origin) -> Iterator[RawRow]:
    """Yield the rows below the first line that names a user and a text column."""
    lines, head, size = bounded_lines(text, origin), [], 0
    while size < _SAMPLE and (first := next(lines, "")):
        head.append(first)
        size += len(first)
    start, delimiter, names = find_header(head, origin)
    user_name, text_name = origin.columns(names, "delimited text", _ADVICE)
    user, body = names.index(user_name or text_name), names.index(text_name)
    head = head[start + 1 :]
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD))
    literal = origin.options.format == "unquoted" or (
        origin.options.format is None and delimiter == "\t" and _quotes_are_text(head, len(names))
    )
    # Strict, because one stray quote would silently make other users' rows part of one text.
    reader = csv.reader(
        chain(head, lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
        strict=True,
    )
    line = start + 2
    try:
        for cells in reader:
            if len(names) == 1:  # then its writer had no need to quote the delimiter
                cells = [delimiter.join(cells)]
            if "".join(cells[len(names) :]).strip():
                raise csv.Error(f"it has {len(cells)} fields where the header has {len(names)}")
            cells += [""] * (len(names) - len(cells))
            repeats_header = (cells[user].strip("\ufeff"), cells[body]) == (
                names[user],
                names[body],
            )
            if "".join(cells).strip(" \t\x1a") and not repeats_header:
                yield cells[user] if user_name else None, cells[body]
            line = start + 2 + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise origin.too_large(line) from None
        raise InputError(
            f"{origin.name}, line {line}, is not valid CSV: {error}. Put a text that holds "
            f"{delimiter!r}, a quote or a line break in double quotes, with its own quotes "
            "doubled; or if quotes are ordinary characters in this file, set `format` to unquoted."
        ) from None


def find_header(head: list[str], origin: Origin) -> tuple[int, str, list[str]]:
    """Return the header's line, delimiter and names; failing that, the first line's with two."""
    candidates = [
        (number, delimiter, _names(line, delimiter))
        for number, line in enumerate(head[:_TITLE_LINES])
        for delimiter in _DELIMITERS
    ]
    for with_user in (True, False):
        found = [c for c in candidates if origin.has_columns(c[2], with_user=with_user)]
        if found:
            return found[0]
    return next((c for c in candidates if sum(map(bool, c[2])) > 1), (0, ",", head[:1]))


def _names(line: str, delimiter: str) -> list[str]:
    cells = csv.reader([line[:10_000].rstrip("\r\n")], delimiter=delimiter, skipinitialspace=True)
    return [name.strip() for name in next(cells, [])]


def _quotes_are_text(lines: list[str], columns: int) -> bool:
    """Recognise TSV without quoting: every line is a whole row, and some are not valid CSV."""
    if any(line.strip() and line.count("\t") != columns - 1 for line in lines):
        return False
    try:
        for line in lines:
            next(csv.reader([line], delimiter="\t", skipinitialspace=True, strict=True), None)
    except csv.Error:
        return True
    return False
