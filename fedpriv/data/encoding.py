"""Reading files however they were compressed and encoded."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

from fedpriv.errors import InputError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_HEAD = 1 << 16
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError)


def _open_zstd(file: Any) -> Any:
    # Reddit's dumps use a 2 GiB window, which decoders refuse unless told otherwise.
    return zstd.ZstdFile(file, options={zstd.DecompressionParameter.window_log_max: 31})


_DECOMPRESSORS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY|\x17rE)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _open_zstd,
}


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """Open a file, decompressing it if its first bytes say so."""
    try:
        with ExitStack() as stack:
            file: Any = stack.enter_context(path.open("rb", buffering=_HEAD))
            for magic, decompress in _DECOMPRESSORS.items():
                if re.match(magic, file.peek(16)):
                    file = stack.enter_context(io.BufferedReader(decompress(file), _HEAD))
            yield file
    except _DAMAGE as error:
        raise InputError(
            f"{path} is damaged or cut short ({error}); copy or download it again."
        ) from None
    except UnicodeError as error:
        raise InputError(f"{path} cannot be decoded ({error}); check `encoding`.") from None


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    if not isinstance(error, UnicodeDecodeError):
        raise error
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("fedpriv-windows-1252", _as_windows_1252)


def decode(stream: io.BufferedReader, encoding: str | None = None, name: str = "") -> TextIO:
    """Read UTF-8, UTF-16 or UTF-32; bytes that are not UTF-8 are taken as Windows-1252."""
    head = stream.peek(_HEAD)[:_HEAD]
    as_utf8 = head.decode(errors="surrogateescape")
    if not as_utf8[:-3].isascii() and not re.search("[\udc80-\udcff]", as_utf8[:-3]):
        encoding = None  # the name was meant for other files: no legacy text is valid UTF-8
    encoding = next((found for mark, found in _MARKS if head.startswith(mark)), encoding)
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if encoding is None and abs(even - odd) > len(head) / 8:
        encoding = "utf-16-be" if even > odd else "utf-16-le"
    if encoding is not None:
        try:
            return io.TextIOWrapper(stream, encoding, newline="")
        except LookupError:
            raise InputError(f"`encoding` is {encoding!r}; give one such as cp1251.") from None
    # Western text has an accent here and there. Whole words of such bytes are another alphabet.
    if len(re.findall("[\udc80-\udcff]{4}", as_utf8)) > 2:
        raise InputError(
            f"{name or 'The file'} is neither Unicode nor Western text. Save it as UTF-8, or for "
            "data name its `encoding`, such as cp1251 or shift_jis."
        )
    return io.TextIOWrapper(stream, "utf-8-sig", "fedpriv-windows-1252", newline="")


def read_text(path: Path, most: int = -1) -> str:
    """Return the text of a small file, however an editor encoded it, with plain line breaks."""
    if "\0" in str(path):
        raise InputError(f"{str(path)!r} is not a possible file name; check the path.")
    with path.open("rb") as file:
        try:
            return re.sub("\r\n?", "\n", decode(file, name=str(path)).read(most))
        except UnicodeError:
            raise InputError(f"{path} is not text, or is cut short; save it as UTF-8.") from None
