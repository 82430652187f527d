"""JSON Lines and JSON arrays of objects, Pushshift's and ConvoKit's among them."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, TextIO

from fedpriv.data.formats.json_stream import JsonStream
from fedpriv.data.formats.leaf import is_leaf, read_leaf
from fedpriv.data.origin import Origin, RawRow

_SAMPLE = 16  # records that show which keys there are, since one may lack its author


def read_json(text: TextIO, origin: Origin) -> Iterator[RawRow]:
    """Yield a row for each object."""
    stream = JsonStream(text, origin)
    if is_leaf(stream.peek(200)):
        yield from read_leaf(stream, origin)
        return
    records = _records(stream)
    head = list(islice(records, _SAMPLE))
    if len(head) == 1 and not origin.has_columns(list(head[0])):  # such as {"comments": [...]}
        lists = [v for v in head[0].values() if v and isinstance(v, list)]
        if len(lists) == 1 and all(isinstance(item, dict) for item in lists[0]):
            head = lists[0]
    if not head:
        return
    paths = {key: (key, "") for record in head for key in record}
    for record in head:
        nested = ((key, value) for key, value in record.items() if isinstance(value, dict))
        paths = {f"{key}.{inner}": (key, inner) for key, v in nested for inner in v} | paths
    user, body = origin.columns(sorted(paths, key=len), "JSON")
    for record in chain(head, records):
        yield None if user is None else _field(record, *paths[user]), _field(record, *paths[body])


def _records(stream: JsonStream) -> Iterator[dict[str, Any]]:
    while start := stream.peek():
        for _ in stream.elements() if start == "[" else [None]:
            is_object = stream.peek() == "{"
            record = stream.value()
            if not is_object:
                raise stream.invalid("it is not an object with a user and a text")
            yield record


def _field(record: dict[str, Any], key: str, inner: str) -> object:
    value = record.get(key)
    if not inner:
        return value
    return value.get(inner) if isinstance(value, dict) else None
