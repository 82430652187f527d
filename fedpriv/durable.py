"""File writes that survive a crash at any moment."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_SMALL_WRITES = 2**16  # bytes for the lines of ledgers and logs, and for files' last blocks


def replace_file(path: Path, content: bytes, *, secret: bool = False) -> None:
    """Write `path` so that it holds either its old content or all of the new, even on a crash.

    A `secret` file is never readable by anyone but its owner.
    """
    partial = path.with_name(f".{path.name}.partial")
    try:
        if secret:
            partial.unlink(missing_ok=True)
            partial.touch(0o600, exist_ok=False)
        _write(partial, "wb", content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def append_to_file(path: Path, content: bytes) -> None:
    """Append to `path`, returning only once the bytes are on disk."""
    _write(path, "ab", content)


@contextmanager
def reserved_space(folder: Path | None, size: int) -> Iterator[None]:
    """Hold so many bytes of a folder's disk during the block, or raise OSError before it begins.

    The space is free again afterwards, for the files that it was kept for.
    """
    if folder is None:
        yield
        return
    with tempfile.TemporaryFile(dir=folder, prefix=".", suffix=".partial") as file:
        if sys.platform == "linux":
            os.posix_fallocate(file.fileno(), 0, size + 2 * _SMALL_WRITES)
        else:
            file.write(bytes(size + 2 * _SMALL_WRITES))
        file.truncate(size + _SMALL_WRITES)  # the block's own small writes need some too
        yield


def _write(path: Path, mode: str, content: bytes) -> None:
    with path.open(mode) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
