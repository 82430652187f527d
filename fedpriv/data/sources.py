"""Where rows come from: files, Hugging Face data sets or the default corpus."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fedpriv.data import hub
from fedpriv.data.files import DataFile, find_files, require_one_text_folder
from fedpriv.data.formats.detect import read_file
from fedpriv.data.origin import Origin, RawRow, ReadOptions
from fedpriv.errors import InputError

_DISTINCT_BYTES = 32  # shorter files can be alike by chance


@dataclass(frozen=True)
class Source:
    """Rows that can be read, and a fingerprint that changes whenever they do."""

    origin: Origin
    fingerprint: str
    rows: Callable[[], Iterator[RawRow]]
    content: str | None = None  # identifies the data alone, whatever the reading options


@dataclass(frozen=True)
class RowReader:
    """How rows of one kind, text or images, are taken from a file and from a `datasets` object."""

    file: Callable[[Path, Origin, str | None], Iterator[RawRow]]
    dataset: Callable[[Any, Origin], Iterator[RawRow]]


def _read_text_dataset(dataset: Any, origin: Origin) -> Iterator[RawRow]:
    from fedpriv.data.formats.tables import read_dataset  # Arrow is slow to import

    return read_dataset(dataset, origin)


_TEXT = RowReader(read_file, _read_text_dataset)


def open_sources(
    data: Sequence[Any], options: ReadOptions, detected: Counter[str], reader: RowReader = _TEXT
) -> list[Source]:
    """Return the sources behind paths, Hub ids and `datasets` objects, or the default corpus."""
    if not data:
        fingerprint = f"chitchat-dataset {version('chitchat-dataset')}"
        origin = Origin("Chit-Chat", options, detected)
        return [Source(origin, fingerprint, lambda: read_chitchat(detected))]
    sources: dict[object, Source] = {}  # by path or name, so that a file named twice is read once
    files: list[DataFile] = []
    for item in data:
        if not isinstance(item, str | os.PathLike):
            origin = Origin("The data set", options, detected)
            sources[id(item)] = _loaded_source(item, origin, reader)
            continue
        origin = Origin(os.fspath(item), options, detected)
        path = Path(origin.name)
        has_splits = path.is_dir() and (options.split or options.dataset_config)
        if origin.name.startswith(hub.PREFIX) or has_splits or hub.is_saved_dataset(path):
            sources[origin.name] = _hub_source(origin.name.removeprefix(hub.PREFIX), origin, reader)
        else:
            found = find_files(origin)
            files += found
            if not (options.one_user or options.public):
                require_one_text_folder(files)
            sources |= {file.path.resolve(): _file_source(file, origin, reader) for file in found}
    return list(sources.values())


def _digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None


def _file_source(file: DataFile, origin: Origin, reader: RowReader) -> Source:
    origin = replace(origin, name=str(file.path))
    digest = _digest(file.path)
    content = digest if file.path.stat().st_size >= _DISTINCT_BYTES else None
    user = "this user" if origin.options.one_user else file.user
    rows = partial(reader.file, file.path, origin, user)
    return Source(origin, f"{digest} {file.user!r}", rows, content)


def _hub_source(name: str, origin: Origin, reader: RowReader) -> Source:
    revision = None
    if Path(name).is_dir():
        files = sorted(path for path in Path(name).rglob("*") if path.is_file())
        fingerprint = " ".join(f"{path.relative_to(name)} {_digest(path)}" for path in files)
    else:
        name, _, revision = name.partition("@")
        fingerprint = f"{name} {revision}"
        origin.detected[f"{name} at revision {revision}"] += 1

    def rows() -> Iterator[RawRow]:
        with hub.loading(origin.name):
            yield from reader.dataset(hub.load_split(name, origin, revision), origin)

    part = f"{origin.options.dataset_config} {origin.options.split or 'train'}"
    return Source(origin, fingerprint, rows, f"{fingerprint} {part}")


def _loaded_source(loaded: Any, origin: Origin, reader: RowReader) -> Source:
    dataset, digest = hub.choose_split(loaded, origin), hashlib.sha256()
    for row in reader.dataset(dataset, replace(origin, detected=Counter())):
        digest.update(ascii(row).encode())
    content = digest.hexdigest()
    return Source(origin, content, lambda: reader.dataset(dataset, origin), content)


def read_chitchat(detected: Counter[str]) -> Iterator[RawRow]:
    """Yield the messages of the Chit-Chat Challenge (Myers, Etchart and Fulda 2020; MIT)."""
    import chitchat_dataset

    detected["the Chit-Chat corpus"] += 1
    for conversation in chitchat_dataset.Dataset().values():
        for turn in conversation["messages"]:
            for message in turn:
                yield message["sender"], message["text"]
