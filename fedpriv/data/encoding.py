"""Opening files however they were compressed and encoded."""

import io
import json
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

import charset_normalizer

from fedpriv.data.origin import Origin
from fedpriv.errors import InputError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_COMPRESSION = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<bz2>BZh[1-9](?:1AY|\x17rE))|(?P<xz>\xfd7zXZ)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
)
# Reddit's dumps use a 2 GiB window, which decoders refuse unless told otherwise.
_LONG_ZSTD = partial(zstd.ZstdFile, options={zstd.DecompressionParameter.window_log_max: 31})
# The candidates, the lowest first. The detector's own ranking follows what users wrote, and
# puts some valid UTF-8 behind cp1252; left free, it misreads small Western files.
_RANK = {"utf_8": 0, "utf_16": 0, "utf_32": 0, "cp1252": 1, "utf_16_le": 2, "utf_16_be": 2}
_MOST_CHAOS = 0.5  # of an encoding that almost any bytes fit; Cyrillic read as cp1252 has more
_BLOCK, _BLOCKS = 1 << 20, 256  # how far to look for a byte that is not ASCII


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """Open a file, decompressing it if its first bytes say so."""
    from fsspec.compression import compr  # slow to import

    try:
        with path.open("rb") as file:
            name = (found := _COMPRESSION.match(file.peek(16))) and found.lastgroup
            decompress = (compr | {"zstd": _LONG_ZSTD})[name]
            yield io.BufferedReader(decompress(file, mode="rb"), 1 << 16)
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise InputError(
            f"{path} is damaged or cut short ({error}); copy or download it again."
        ) from None
    except UnicodeError as error:
        raise InputError(f"{path} cannot be decoded ({error}); check `encoding`.") from None


def decode(file: io.BufferedReader, origin: Origin) -> TextIO:
    """Read a file as Unicode, or else in the named encoding, or else as cp1252 with a warning.

    Bytes that do not fit become lone surrogates, which `Origin.is_decoded` looks for.
    """
    sample, encoding = _sample(file), origin.options.encoding
    matches = charset_normalizer.from_bytes(
        sample, cp_isolation=list(_RANK), threshold=2, preemptive_behaviour=False
    )
    fitting = (m.encoding for m in matches if _RANK[m.encoding] == 0 or m.chaos < _MOST_CHAOS)
    found = min(fitting, key=_RANK.__getitem__, default=None)
    # Beside legacy files, for which the name is meant, there may be some in Unicode.
    if found is not None and (encoding is None or not (_RANK[found] or sample.isascii())):
        encoding = "utf-8-sig" if found == "utf_8" else found
        if found == "cp1252":
            _refuse_mixture(file, origin)
            origin.doubts.add(
                "is not Unicode, and was read as cp1252 (Western European). If it is in another "
                "encoding, such as cp1250 or cp1254, name that with `encoding`."
            )
    if encoding is None:
        raise InputError(
            f"{origin.name} is neither Unicode nor plainly cp1252 (Western European). Save it as "
            "UTF-8, or name its `encoding`, such as cp1250, cp1251, cp1252 or shift_jis."
        )
    file.seek(0)
    try:
        return io.TextIOWrapper(file, encoding, "surrogateescape", newline="")
    except LookupError:
        raise InputError(f"`encoding` is {encoding!r}; give one such as cp1251.") from None


def _sample(file: io.BufferedReader) -> bytes:
    """Return the first block that is not ASCII, without a character that its end cuts in two."""
    head, rest = file.read(_BLOCK), islice(iter(partial(file.read, _BLOCK), b""), _BLOCKS - 1)
    block = next((block for block in chain([head], rest) if not block.isascii()), head)
    ends = (end for end in range(_BLOCK, 0, -4) if block[end - 2 : end].isascii())
    return block[: next(ends, 0)]


def _refuse_mixture(file: io.BufferedReader, origin: Origin) -> None:
    """Stop where one user's stray bytes would have the others' UTF-8 read as cp1252."""
    file.seek(0)
    for number, line in enumerate(iter(partial(file.readline, _BLOCK), b""), start=1):
        if not line.isascii() and line.decode(errors="ignore").encode() == line:
            raise InputError(
                f"{origin.name} mixes encodings: line {number} is UTF-8, but other lines are not. "
                "Name its `encoding`; with utf-8 and `skip_broken`, those others are left out."
            )


def read_unicode(path: Path, most: int = -1) -> str:
    """Return a configuration or a key, which Windows may have saved with a byte-order mark."""
    if "\0" in str(path):
        raise InputError(f"{str(path)!r} is not a possible file name; check the path.")
    with path.open("rb") as file:
        content = file.read(most)
    try:
        return re.sub("\r\n?", "\n", content.decode(json.detect_encoding(content)))
    except UnicodeError:
        raise InputError(f"{path} is not Unicode text; save it as UTF-8.") from None
