"""Detecting a file's format from its content, since names are often wrong."""

import re
from collections.abc import Iterator
from pathlib import Path

from fedpriv.data.compression import open_bytes
from fedpriv.data.encoding import decode
from fedpriv.data.formats.delimited import read_delimited
from fedpriv.data.formats.json_records import read_json
from fedpriv.data.formats.lines import read_plain
from fedpriv.data.formats.stack_exchange import read_stack_exchange
from fedpriv.data.origin import Origin, RawRow
from fedpriv.errors import InputError

ARROW_MAGIC = re.compile(rb"PAR1|ARROW1|\xff\xff\xff\xff")
_UNREADABLE = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a ZIP archive or a workbook; unpack it, or save it as CSV",
    rb"7z\xbc\xaf|(?s:.{257})ustar[\x00 ]": "an archive; unpack it, and give the files in it",
    rb"\x80[\x02-\x05]": "a pickle, which could run code; export it as Parquet or JSON Lines",
    rb"SQLite format 3|%PDF-": "not a table of text; export it as CSV or JSON Lines",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the real file with 'git lfs pull'",
}


def read_file(path: Path, origin: Origin, user: str | None = None) -> Iterator[RawRow]:
    """Yield a file's rows. With `user`, the file is that user's plain text."""
    with open_bytes(path) as file:
        head = file.peek(512)
        refuse_unreadable(path, head)
        if user is None and ARROW_MAGIC.match(head):
            from fedpriv.data.formats.tables import read_table  # Arrow is slow to import

            yield from read_table(file, origin)
            return
        with decode(file, origin) as text:
            start = text.read(1 << 16).lstrip("\ufeff \t\r\n")
            text.seek(0)
            if user is not None:
                yield from read_plain(text, origin, user)
            elif start:
                readers = {"json": read_json, "xml": read_stack_exchange}
                kind = origin.options.format or _guess(start)
                yield from readers.get(kind, read_delimited)(text, origin)


def refuse_unreadable(path: Path, head: bytes) -> None:
    """Refuse a file whose first bytes show a kind that no reader takes."""
    for magic, problem in _UNREADABLE.items():
        if re.match(magic, head):
            raise InputError(f"{path} is {problem}.")


def _guess(start: str) -> str:
    # JSON below a comment or a Markdown fence is still JSON; its reader will report that line.
    if re.match(r'((#|//|```).*\n\s*)*(\{|\[\s*[\[\]{"])', start):
        return "json"
    return "xml" if re.match(r"<[?!a-zA-Z]", start) else "csv"
