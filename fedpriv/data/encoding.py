"""Reading text files however they were saved."""

import codecs
import io
from typing import TextIO

_HEAD = 1 << 16
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    if not isinstance(error, UnicodeDecodeError):
        raise error
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("fedpriv-windows-1252", _as_windows_1252)


def decode(stream: io.BufferedReader) -> TextIO:
    """Read UTF-8, UTF-16 or UTF-32; bytes that are not UTF-8 are taken as Windows-1252."""
    head = stream.peek(_HEAD)[:_HEAD]
    encoding = next((name for mark, name in _MARKS if head.startswith(mark)), None)
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if encoding is None and max(even, odd) > len(head) / 8:
        encoding = "utf-16-be" if even > odd else "utf-16-le"
    if encoding is not None:
        return io.TextIOWrapper(stream, encoding, "replace", newline="")
    return io.TextIOWrapper(stream, "utf-8-sig", "fedpriv-windows-1252", newline="")
