"""Lines of bounded length, and plain text that is all by one user."""

from collections.abc import Iterator
from functools import partial
from typing import TextIO

from fedpriv.data.origin import LONGEST_RECORD, Origin, RawRow

PLAIN_TEXT = "plain text, one user a file or subfolder"


def bounded_lines(text: TextIO, origin: Origin) -> Iterator[str]:
    """Yield lines with their endings, refusing one that is too long before it is all read."""
    for number, line in enumerate(iter(partial(text.readline, LONGEST_RECORD + 1), ""), start=1):
        if len(line) > LONGEST_RECORD:
            raise origin.too_large(number)
        yield line


def read_plain(text: TextIO, origin: Origin, user: str) -> Iterator[RawRow]:
    """Yield a row for each line that is not blank."""
    origin.detected[PLAIN_TEXT] += 1
    return ((user, line) for line in bounded_lines(text, origin) if line.strip())
