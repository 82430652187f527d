"""Turning a file's bytes into text."""

import io
import json
import re
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

import charset_normalizer

from fedpriv.data.origin import Origin
from fedpriv.errors import InputError

# The candidates; the lowest that fits wins. The detector's own `best()` depends on what users
# wrote, and takes some valid UTF-8 for cp1252 or UTF-16.
_RANK = {"utf_8": 0, "utf_16": 0, "utf_32": 0, "cp1252": 1, "utf_16_le": 2, "utf_16_be": 2}
_MAX_CHAOS = 0.5  # the detector's score for garbled text; Cyrillic read as cp1252 has more
_BLOCK, _BLOCKS = 1 << 20, 256  # how far to look for a byte that is not ASCII


def decode(file: io.BufferedReader, origin: Origin) -> TextIO:
    """Read a file as Unicode, or else in the named encoding, or else as cp1252 with a warning.

    Bytes that do not fit become lone surrogates, which `Origin.is_decoded` looks for.
    """
    sample, encoding = _sample(file), origin.options.encoding
    matches = charset_normalizer.from_bytes(
        sample, cp_isolation=list(_RANK), threshold=2, preemptive_behaviour=False
    )
    fitting = (m.encoding for m in matches if _RANK[m.encoding] == 0 or m.chaos < _MAX_CHAOS)
    detected = min(fitting, key=_RANK.__getitem__, default=None)
    # One `encoding` covers all of a run's files, and some of those may be Unicode.
    if encoding is None or (detected in ("utf_8", "utf_16", "utf_32") and not sample.isascii()):
        if detected is None:
            raise InputError(
                f"{origin.name} is neither Unicode nor plainly cp1252 (Western European). Save it "
                "as UTF-8, or name its `encoding`, such as cp1250, cp1251, cp1252 or shift_jis."
            )
        if detected == "cp1252":
            _refuse_mixed_encodings(file, origin)
            origin.warnings.add(
                "is not Unicode, and was read as cp1252 (Western European). If it is in another "
                "encoding, such as cp1250 or cp1254, name that with `encoding`."
            )
        encoding = "utf-8-sig" if detected == "utf_8" else detected
    file.seek(0)
    try:
        return io.TextIOWrapper(file, encoding, "surrogateescape", newline="")
    except LookupError:
        raise InputError(f"`encoding` is {encoding!r}; give one such as cp1251.") from None


def _sample(file: io.BufferedReader) -> bytes:
    """Return the first block that is not ASCII, shortened so as not to end inside a character."""
    head, rest = file.read(_BLOCK), islice(iter(partial(file.read, _BLOCK), b""), _BLOCKS - 1)
    block = next((block for block in chain([head], rest) if not block.isascii()), head)
    ends = (end for end in range(_BLOCK, 0, -4) if block[end - 2 : end].isascii())
    return block[: next(ends, 0)]


def _refuse_mixed_encodings(file: io.BufferedReader, origin: Origin) -> None:
    """Stop where one user's stray bytes would have the others' UTF-8 read as cp1252."""
    file.seek(0)
    for number, line in enumerate(iter(partial(file.readline, _BLOCK), b""), start=1):
        if not line.isascii() and line.decode(errors="ignore").encode() == line:
            raise InputError(
                f"{origin.name} mixes encodings: line {number} is UTF-8, but other lines are not. "
                "Name its `encoding`; with utf-8 and `skip_broken`, those others are left out."
            )


def read_unicode(path: Path, most: int = -1) -> str:
    """Read up to `most` bytes of a configuration or key file, in UTF-8, UTF-16 or UTF-32."""
    if "\0" in str(path):
        raise InputError(f"{str(path)!r} is not a possible file name; check the path.")
    with path.open("rb") as file:
        content = file.read(most)
    try:
        return re.sub("\r\n?", "\n", content.decode(json.detect_encoding(content)))
    except UnicodeError:
        raise InputError(f"{path} is not Unicode text; save it as UTF-8.") from None
