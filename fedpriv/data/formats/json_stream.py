"""The values in a JSON file of any size, one record at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

import ijson

from fedpriv.data.formats.lines import Pieces, bounded_lines
from fedpriv.data.origin import DEEPEST_NESTING, Origin
from fedpriv.errors import InputError

BLANK = " \t\r\n\x00\x1a\ufeff"  # some dumps have NULs or byte-order marks between records
_CONTENT = re.compile(rf"[^\s{BLANK}]")
_DECODER = json.JSONDecoder(strict=False)
_DEPTH_CHANGE = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
# Python writes NaN and halves of surrogate pairs, which ijson rejects.
_NOT_FINITE = re.compile(r'"(?<!\\"): ?(?:NaN|-?Infinity)')
_ESCAPE = re.compile(r"\\(?:(\\|ud[89ab]..\\ud[c-f]..)|ud[89a-f]..)", re.IGNORECASE)


def line_values(text: TextIO, origin: Origin) -> Iterator[Any]:
    """Yield the objects on each line."""
    for number, line in enumerate(bounded_lines(text, origin), start=1):
        if not origin.is_decoded(line, number):
            continue
        values, end = [], 0
        try:
            while start := _CONTENT.search(line, end):  # joining files can put two on a line
                value, end = _DECODER.raw_decode(line, start.start())
                if not isinstance(value, dict):
                    raise ValueError("it is not an object with a user and a text")
                values.append(value)
        except RecursionError:
            raise origin.too_deep(number) from None
        except ValueError as error:
            cause = getattr(error, "msg", str(error)).removesuffix(" starting at")
            origin.reject(number, f"is not a valid JSON record: {cause}. Mend or remove it.")
        else:
            brackets = line.count("[") + line.count("{")
            if brackets > DEEPEST_NESTING and any(map(_is_too_deep, values)):
                raise origin.too_deep(number)
            yield from values


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(DEEPEST_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        level = [x for c in containers for x in (c.values() if isinstance(c, dict) else c)]
    return bool(containers)


def events(text: TextIO, origin: Origin, record_depth: int) -> Iterator[Any]:
    """Yield ijson's events for a document whose records lie inside `record_depth` brackets."""
    pieces, depth = Pieces(text, origin, ","), 0
    for prefix, event, value in ijson.parse(_basic_events(pieces, origin)):
        depth += _DEPTH_CHANGE.get(event, 0)
        if depth <= record_depth:
            pieces.unfinished = 0
        elif depth > DEEPEST_NESTING:
            raise origin.too_deep(pieces.line)
        yield prefix, event, value


def _basic_events(pieces: Pieces, origin: Origin) -> Iterator[Any]:
    found = ijson.sendable_list()
    parser = ijson.basic_parse_coro(found, multiple_values=True)
    try:
        for piece in pieces:
            piece = _ESCAPE.sub(lambda escape: escape[0] if escape[1] else "\ufffd", piece)
            parser.send(_NOT_FINITE.sub('":null', piece).replace("\x1a", " ").encode())
            yield from found
            found.clear()
        parser.close()
    except (ijson.JSONError, ArithmeticError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")  # the next lines quote users' text
        raise InputError(
            f"{origin.name} is not valid JSON at or below line {pieces.line}: {cause}. Mend it, "
            "or export it again."
        ) from None
    yield from found
