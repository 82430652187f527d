"""Stack Exchange's Posts.xml and Comments.xml."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import TextIO
from xml.parsers import expat

from fedpriv.data.origin import DEEPEST_NESTING, LONGEST_RECORD, Origin, RawRow
from fedpriv.errors import InputError

_CHUNK = 1 << 20
_SAMPLE = 1000  # rows that show the attributes, since deleted users' rows lack an owner
_COMMUNITY = "-1"  # the site's own bot
_BLOCK_TAG = re.compile(r"</?(?:p|br|hr|li|div|pre|blockquote|h\d|t[dhr])\b[^<>]*>", re.IGNORECASE)
_OTHER_TAG = re.compile(r"<[a-zA-Z/!][^<>]*>")


def read_stack_exchange(text: TextIO, origin: Origin) -> Iterator[RawRow]:
    """Yield each post's body without its HTML tags, or each comment's text."""
    rows = _rows(text, origin)
    head = list(islice(rows, _SAMPLE))
    if not head:
        raise InputError(
            f"{origin.name} has no <row> elements. The only XML that fedpriv reads is Stack "
            "Exchange's Posts.xml and Comments.xml; convert other XML to CSV or JSON Lines."
        )
    user, body = origin.columns(
        sorted({name for row in head for name in row}), "Stack Exchange XML"
    )
    for row in chain(head, rows):
        content = row.get(body, "")
        if body == "Body":
            content = _OTHER_TAG.sub("", _BLOCK_TAG.sub("\n", content))
        author = None if user is None else row.get(user)
        yield (None if author == _COMMUNITY else author), content


def _rows(text: TextIO, origin: Origin) -> Iterator[dict[str, str]]:
    parser, depth, pending = expat.ParserCreate(), 0, 0
    rows: list[dict[str, str]] = []

    def enter(name: str, attributes: dict[str, str]) -> None:
        nonlocal depth, pending
        depth, pending = depth + 1, 0
        if depth > DEEPEST_NESTING:
            raise origin.too_deep(parser.CurrentLineNumber)
        if name == "row":
            rows.append(attributes)

    def leave(name: str) -> None:
        nonlocal depth
        depth -= 1

    def refuse_entities(*_: object) -> None:
        raise InputError(f"{origin.name} declares XML entities, which no dump does; remove them.")

    parser.StartElementHandler, parser.EndElementHandler = enter, leave
    parser.EntityDeclHandler = refuse_entities
    chunk = text.read(_CHUNK).lstrip()
    try:
        while chunk:
            pending += len(chunk)
            parser.Parse(chunk)
            if pending > LONGEST_RECORD:
                raise origin.too_large(parser.CurrentLineNumber)
            yield from rows
            rows.clear()
            chunk = text.read(max(_CHUNK, pending))  # expat scans an unfinished tag anew each time
        parser.Parse("", True)
    except expat.ExpatError as error:
        raise InputError(f"{origin.name} is not valid XML ({error}); extract it again.") from None
    yield from rows
