"""Where rows come from: files, `datasets` tables or the default corpus."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fedpriv.data.delimited import read_delimited
from fedpriv.data.encoding import decode
from fedpriv.data.json_records import read_json
from fedpriv.data.rows import RawRow, ReadOptions
from fedpriv.errors import InputError


@dataclass(frozen=True)
class Source:
    """Rows that can be read, and a fingerprint that changes whenever they do."""

    fingerprint: str
    rows: Callable[[], Iterator[RawRow]]


def open_sources(data: Sequence[Any], options: ReadOptions) -> list[Source]:
    """Return a source for each path or `datasets.Dataset`; with none, the default corpus."""
    if not data:
        return [Source(f"chitchat-dataset {version('chitchat-dataset')}", _read_chitchat)]
    sources = [
        _open_file(Path(item), options)
        if isinstance(item, str | os.PathLike)
        else _open_dataset(item, options)
        for item in data
    ]
    return list({source.fingerprint: source for source in sources}.values())


def _open_file(path: Path, options: ReadOptions) -> Source:
    try:
        with path.open("rb") as file:
            fingerprint = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check `data`.") from None
    return Source(fingerprint, lambda: _read_file(path, options))


def _read_file(path: Path, options: ReadOptions) -> Iterator[RawRow]:
    """Tell the format from the content, since names are often wrong."""
    with path.open("rb") as file:
        if file.peek(4).startswith(b"PAR1"):
            from fedpriv.data.tables import read_parquet

            yield from read_parquet(path, options)
            return
        text = decode(file)
        start = text.read(4096).lstrip()
        if not start:
            return
        text.seek(0)
        reader = read_json if start.startswith("{") else read_delimited
        yield from reader(text, options, str(path))


def _open_dataset(dataset: Any, options: ReadOptions) -> Source:
    import datasets

    from fedpriv.data.tables import read_dataset

    if not isinstance(dataset, datasets.Dataset):
        raise InputError(f"`data` holds a {type(dataset).__name__}; give paths or a Dataset.")
    digest = hashlib.sha256()
    for row in read_dataset(dataset, options, "The Dataset"):
        digest.update(ascii(row).encode())
    return Source(digest.hexdigest(), lambda: read_dataset(dataset, options, "The Dataset"))


def _read_chitchat() -> Iterator[RawRow]:
    """Yield the messages of the Chit-Chat Challenge (Myers, Etchart and Fulda 2020; MIT)."""
    import chitchat_dataset

    for conversation in chitchat_dataset.Dataset().values():
        for turn in conversation["messages"]:
            for message in turn:
                yield message["sender"], message["text"]
