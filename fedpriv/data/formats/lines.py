"""Reading text in lines or chunks of bounded size, and one user's plain-text file."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from typing import TextIO

from fedpriv.data.origin import LONGEST_RECORD, Origin, RawRow
from fedpriv.errors import InputError

PLAIN_TEXT = "plain text, one user a file or subfolder"
_PIECE = 1 << 16
# A date or a time, then who spoke: WhatsApp on Android and iOS, and IRC.
_CHAT_LINE = re.compile(
    r"\W{0,2}[\d./, -]{0,14}\d[:.]\d\d[\d:.]*(?:\s?[ap]\.?\s?m\.?)?"
    r"(?:(?:\]| -) ([^:]{1,40}): |\]? <(.{1,40}?)> )",
    re.IGNORECASE,
)


def bounded_lines(text: TextIO, origin: Origin) -> Iterator[str]:
    """Yield lines with their endings, refusing one that is too long before it is all read."""
    for number, line in enumerate(iter(partial(text.readline, LONGEST_RECORD + 1), ""), start=1):
        if len(line) > LONGEST_RECORD:
            raise origin.too_large(number)
        yield line


class Pieces:
    """Chunks for a streaming parser. Each ends before a `mark`, so no escape sequence is split."""

    def __init__(self, text: TextIO, origin: Origin, mark: str) -> None:
        self._text, self._origin, self._mark = text, origin, mark
        self.line = 1  # on which the latest piece starts
        self.unfinished = 0  # characters since a record ended; the parser's caller sets it to 0

    def __iter__(self) -> Iterator[str]:
        rest = ""
        # Parsers scan an unfinished record anew for each piece, so the pieces grow with it.
        while more := self._text.read(max(_PIECE, self.unfinished // 4)):
            self.unfinished += len(more)
            if self.unfinished > LONGEST_RECORD:
                raise self._origin.too_large(self.line)
            piece, mark, rest = (rest + more).rpartition(self._mark)
            if piece:
                yield piece
            rest, self.line = mark + rest, self.line + piece.count("\n")
        yield rest


def read_plain(text: TextIO, origin: Origin, user: str) -> Iterator[RawRow]:
    """Yield a row for each line that is not blank."""
    origin.detected[PLAIN_TEXT] += 1
    lines = bounded_lines(text, origin)
    head = list(islice(lines, 200))
    speakers = {found[1] or found[2] for found in map(_CHAT_LINE.match, head) if found}
    if len(speakers) > 1 and not origin.options.public:
        problem = (
            "looks like a chat among several people, but each file counts as one user. Make a "
            "table with a row for each message, and an id for each person that all chats share."
        )
        if origin.options.format is None:
            raise InputError(
                f"{origin.name} {problem} If it is one person's, set `format` to text."
            )
        origin.warnings.add(problem)
    for number, line in enumerate(chain(head, lines), start=1):
        if line.strip() and origin.is_decoded(line, number):
            yield user, line
