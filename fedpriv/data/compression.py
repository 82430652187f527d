"""Opening a file whether or not it is compressed."""

import io
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from fedpriv.errors import InputError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_MAGIC_BYTES = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<bz2>BZh[1-9](?:1AY|\x17rE))|(?P<xz>\xfd7zXZ)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
)
# Reddit's dumps use a 2 GiB window, which decoders refuse unless told otherwise.
_LONG_ZSTD = partial(zstd.ZstdFile, options={zstd.DecompressionParameter.window_log_max: 31})


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """Open a file, decompressing it if its first bytes say so."""
    from fsspec.compression import compr  # slow to import

    try:
        with path.open("rb") as file:
            magic = _MAGIC_BYTES.match(file.peek(16))
            decompress = (compr | {"zstd": _LONG_ZSTD})[magic.lastgroup if magic else None]
            yield io.BufferedReader(decompress(file, mode="rb"), 1 << 16)
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise InputError(
            f"{path} is damaged or cut short ({error}); copy or download it again."
        ) from None
    except UnicodeError as error:
        raise InputError(f"{path} cannot be decoded ({error}); check `encoding`.") from None
