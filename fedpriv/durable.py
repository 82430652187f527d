"""File writes that survive a crash at any moment."""

import os
from pathlib import Path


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


def _write(path: Path, mode: str, content: bytes) -> None:
    with path.open(mode) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
