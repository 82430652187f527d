"""JSON Lines and JSON arrays of objects: Pushshift, ConvoKit, Slack and Telegram among them."""

import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import chain, islice
from typing import Any, TextIO

import ijson

from fedpriv.data.formats.json_stream import BLANK, events, line_values
from fedpriv.data.formats.leaf import LEAF_START, read_leaf
from fedpriv.data.origin import Origin, RawRow
from fedpriv.errors import InputError

_SAMPLE = 16  # records that show which keys there are, since one may lack its author
_SPANS_LINES = re.compile(r"\{(.*[\[{,])?\s*[\r\n]")


def read_json(text: TextIO, origin: Origin) -> Iterator[RawRow]:
    """Yield a row for each object."""
    start = text.read(1 << 16).lstrip(BLANK)
    text.seek(0)
    if LEAF_START.match(start):
        yield from read_leaf(text, origin)
        return
    if start.startswith("["):
        records = ijson.items(events(text, origin, 1), "item")
    elif _SPANS_LINES.match(start):
        records = ijson.items(events(text, origin, 0), "")
    else:
        records = line_values(text, origin)
    records = (_require_object(record, origin) for record in records)
    head = list(islice(records, _SAMPLE))
    if len(head) == 1 and not origin.has_columns(list(head[0])):
        head = _unwrap(head[0])
    if not head:
        return
    paths = {key: (key, "") for record in head for key in record}
    # Slack's bots and Telegram's notices lack the key that people's messages have.
    if any(record.get("subtype") == "bot_message" for record in head):
        paths["user"] = ("user", "")
    if {"actor_id", "action"} <= paths.keys():
        paths["from_id"] = ("from_id", "")
    for record in head:
        nested = ((key, value) for key, value in record.items() if isinstance(value, dict))
        paths = {f"{key}.{inner}": (key, inner) for key, v in nested for inner in v} | paths
    user, body = origin.columns(sorted(paths, key=len), "JSON")
    for record in chain(head, records):
        content = _field(record, *paths[body])
        if isinstance(content, list) and "from_id" in paths:  # Telegram's text with links in it
            content = "".join(str(p.get("text", "") if isinstance(p, dict) else p) for p in content)
        yield None if user is None else _field(record, *paths[user]), content


def _require_object(record: Any, origin: Origin) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise InputError(
            f"{origin.name} holds a JSON value that is not an object. Export an array of objects, "
            "each with a user and a text."
        )
    return record


def _unwrap(document: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the records inside {"comments": [...]}, or failing that the document itself."""
    lists = [value for value in document.values() if value and isinstance(value, list)]
    wraps = len(lists) == 1 and all(isinstance(item, dict) for item in lists[0])
    return lists[0] if wraps else [document]


def _field(record: dict[str, Any], key: str, inner: str) -> object:
    value = record.get(key)
    if inner:
        value = value.get(inner) if isinstance(value, dict) else None
    return float(value) if isinstance(value, Decimal) else value  # as on a line of its own
