"""Stack Exchange's Posts.xml and Comments.xml."""

import re
from collections.abc import Iterator
from itertools import chain, dropwhile, islice
from typing import TextIO

from lxml import etree

from fedpriv.data.formats.lines import Pieces, bounded_lines
from fedpriv.data.origin import DEEPEST_NESTING, Origin, RawRow
from fedpriv.errors import InputError

_SAMPLE = 1000  # rows that show the attributes, since deleted users' rows lack an owner
_COMMUNITY = "-1"  # the site's own bot
# The dumps hold characters that XML forbids, such as &#x0E;.
_FORBIDDEN = re.compile(
    r"&#(?:x0*(?:[0-8bcef]|1[0-9a-f]|d[89a-f]\w\w|fff[ef])|0*(?:[0-8]|1[124-9]|2\d|3[01]));"
    r"|[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]",
    re.IGNORECASE,
)
_BLOCK_TAG = re.compile(r"</?(?:p|br|hr|li|div|pre|blockquote|h\d|t[dhr])\b[^<>]*>", re.IGNORECASE)


def read_stack_exchange(text: TextIO, origin: Origin) -> Iterator[RawRow]:
    """Yield each post's body without its HTML tags, or each comment's text."""
    rows = _rows(text, origin)
    head = list(islice(rows, _SAMPLE))
    if not head:
        raise InputError(
            f"{origin.name} has no <row> elements. The only XML that fedpriv reads is Stack "
            "Exchange's Posts.xml and Comments.xml; convert other XML to CSV or JSON Lines."
        )
    names = sorted({name for row in head for name in row})
    user, body = origin.columns(names, "Stack Exchange XML")
    html_parser = etree.HTMLParser(huge_tree=True)
    for row in chain(head, rows):
        content = row.get(body, "")
        if body == "Body":
            lines = _BLOCK_TAG.sub("\n", content)
            content = etree.HTML(f"<div>{lines}", html_parser).xpath("string()")
        author = None if user is None else row.get(user)
        yield (None if author == _COMMUNITY else author), content


def _rows(text: TextIO, origin: Origin) -> Iterator[dict[str, str]]:
    options = {"encoding": "utf-8", "resolve_entities": False, "huge_tree": True}
    parser, depth = etree.XMLPullParser(("start", "end"), **options), 0
    pieces = Pieces(text, origin, "<")

    def is_valid(line: str, number: int) -> bool:
        """Parse a line by itself, since the streaming parser cannot continue after an error."""
        try:
            if line.lstrip().startswith("<row"):
                etree.fromstring(_FORBIDDEN.sub(" ", line).encode(), etree.XMLParser(**options))
        except (etree.XMLSyntaxError, UnicodeError):
            origin.reject(number, "is not valid XML.")
            return False
        return True

    lines = (line for n, line in enumerate(bounded_lines(text, origin), 1) if is_valid(line, n))
    try:
        for piece in dropwhile(str.isspace, lines) if origin.options.skip_broken else pieces:
            parser.feed(_FORBIDDEN.sub(" ", piece if depth else piece.lstrip()).encode())
            for event, element in parser.read_events():
                doctype = None if depth else element.getroottree().docinfo.internalDTD
                if doctype is not None and doctype.entities():
                    raise InputError(f"{origin.name} declares XML entities; remove them.")
                depth, pieces.unfinished = depth + (1 if event == "start" else -1), 0
                if depth > DEEPEST_NESTING:
                    raise origin.too_deep(element.sourceline)
                if event == "start" and element.tag == "row":
                    yield dict(element.attrib)
                while event == "end" and depth and element.getprevious() is not None:
                    del element.getparent()[0]  # or the tree would grow with the file
        parser.close()
    except etree.XMLSyntaxError as error:
        raise InputError(
            f"{origin.name} is not valid XML ({error.msg}). Extract it again, or leave out broken "
            "rows with `skip_broken`."
        ) from None
