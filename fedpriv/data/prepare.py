"""Building the token store from rows in any order, in memory that does not grow with the text."""

import hashlib
import json
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from platformdirs import user_cache_dir

from fedpriv.data import hub
from fedpriv.data.holdout import user_key
from fedpriv.data.origin import ReadOptions
from fedpriv.data.rows import RowFilter
from fedpriv.data.running_text import join_rows
from fedpriv.data.sources import Source, open_sources
from fedpriv.data.spellings import Spellings
from fedpriv.data.store import STORE_VERSION, MappedStore, Tally, TokenStore, checksum
from fedpriv.data.vocabulary import Encoder, packed_dtype
from fedpriv.durable import replace_file
from fedpriv.errors import InputError, warn

_BATCH_CHARACTERS = 1 << 21

Store = TypeVar("Store", bound=MappedStore)


def cache_folder() -> Path:
    """Return where prepared corpora are kept."""
    return Path(os.environ.get("FEDPRIV_CACHE") or user_cache_dir("fedpriv")).absolute()


def create_cache_folder() -> Path:
    """Return the cache's folder, creating it if need be."""
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot create {cache_folder()}: {error.strerror}. Set FEDPRIV_CACHE elsewhere."
        ) from None
    return cache_folder()


def pin(item: Any, config: str | None) -> Any:
    """Return a data set on the Hub as hf:name@commit, and any other source as it is."""
    return hub.pin(item, config, create_cache_folder()) if hub.is_remote(item) else item


def prepare(
    data: Sequence[Any],
    options: ReadOptions,
    encoder: Encoder,
    on_rows: Callable[[int], None] = lambda rows: None,
    cache: Path | None = None,
) -> TokenStore:
    """Return the store for this content and these settings, building it unless it is cached.

    Warnings about the data are repeated each time, also when the store comes from the cache.
    """
    sources = open_sources([pin(item, options.dataset_config) for item in data], options, Counter())

    def write(folder: Path, row_filter: RowFilter) -> None:
        rows: Iterable[tuple[str, str]]
        rows = chain.from_iterable(row_filter(source.rows(), source.origin) for source in sources)
        if options.running_text:
            rows = join_rows(rows, options.partitions, sources[0].origin)
        _write_words(folder, rows, row_filter, encoder, on_rows)
        if options.running_text:  # which may have test data to be checked against
            Spellings.save(folder, row_filter.users)

    return cached_store(TokenStore, sources, [asdict(options), encoder.identity()], write, cache)


def cached_store(
    kind: type[Store],
    sources: list[Source],
    settings: list[Any],
    write: Callable[[Path, RowFilter], None],
    cache: Path | None,
) -> Store:
    """Return the store of these sources and settings; `write` makes its arrays if need be."""
    key = [STORE_VERSION, *settings, [source.fingerprint for source in sources]]
    name = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]
    folder = (cache or create_cache_folder()) / name
    with FileLock(folder.with_suffix(".lock")):
        if not _is_intact(folder):
            partial = folder.with_suffix(".partial")
            for stale in (folder, partial):
                shutil.rmtree(stale, ignore_errors=True)
            partial.mkdir(mode=0o700)  # word ids are as private as the text
            try:
                row_filter = RowFilter()
                write(partial, row_filter)
                _seal(partial, sources, row_filter)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
        store = kind(folder)
    for warning, (first, *others) in store.tally.doubts.items():
        more = f", like {len(others):,} more of the files," if others else ""
        warn(f"{sources[first].origin.name}{more} {warning}")
    return store


def _is_intact(folder: Path) -> bool:
    """Check every byte, since one flipped bit can give a user another's words."""
    try:
        return (folder / "checksum").read_bytes() == checksum(folder)
    except OSError:
        return False


def _seal(folder: Path, sources: list[Source], row_filter: RowFilter) -> None:
    """Add what was read, and then the checksum that marks the store as whole."""
    warnings: dict[str, list[int]] = {}
    for number, source in enumerate(sources):
        for warning in sorted(source.origin.warnings):
            warnings.setdefault(warning, []).append(number)
    detected = sources[0].origin.detected
    tally = Tally(row_filter.rows, dict(+row_filter.skipped), dict(detected), warnings)
    replace_file(folder / "tally.json", json.dumps(asdict(tally)).encode())
    parts = (f"\0{source.content}" for source in sources if source.content)
    np.save(folder / "sources.npy", np.fromiter(map(user_key, parts), np.uint64))
    replace_file(folder / "checksum", checksum(folder))


def _write_words(
    folder: Path,
    rows: Iterable[tuple[str, str]],
    row_filter: RowFilter,
    encoder: Encoder,
    on_rows: Callable[[int], None],
) -> None:
    """Spill the rows' words to disk as they come, then move each to its user's place."""
    numbers: dict[str, int] = {}  # users in the order of their first rows
    counts = np.zeros(0, dtype=np.int64)  # of each user's words
    with tempfile.TemporaryFile(dir=folder) as spill:
        for batch in _batches(rows):
            words, lengths = encoder.pack([text for _, text in batch])
            row_filter.skipped["no words"] += int((lengths == 0).sum())
            users = np.array([numbers.setdefault(user, len(numbers)) for user, _ in batch])
            counts = np.pad(counts, (0, len(numbers) - len(counts)))
            np.add.at(counts, users, lengths)
            for array in (users, lengths, words.astype(packed_dtype(encoder))):
                np.save(spill, array)
            on_rows(row_filter.rows)

        keys = np.fromiter(map(user_key, numbers), np.uint64, len(numbers))
        order = np.argsort(keys, kind="stable")
        order = order[counts[order] > 0]
        if len(order) == 0:
            raise InputError(
                f"None of the {row_filter.rows:,} rows has both an author and a word. "
                "Check the data, `user_column` and `text_column`."
            )
        offsets = np.concatenate([[0], np.cumsum(counts[order])])
        free = np.zeros(len(numbers), dtype=np.int64)  # each user's next place
        free[order] = offsets[:-1]
        out = _allocate(folder / "words.npy", offsets[-1], packed_dtype(encoder))
        _gather(spill, free, out)
    np.save(folder / "keys.npy", keys[order])
    np.save(folder / "offsets.npy", offsets)


def _batches(rows: Iterable[tuple[str, str]]) -> Iterator[list[tuple[str, str]]]:
    batch, characters = [], 0
    for user, text in rows:
        batch.append((user, text))
        characters += len(text) + 16
        if characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _allocate(path: Path, size: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    words: NDArray[Any] = np.lib.format.open_memmap(path, "w+", dtype, (int(size),))
    if hasattr(os, "posix_fallocate"):  # or a full disk would kill the process with SIGBUS
        with path.open("r+b") as file:
            os.posix_fallocate(file.fileno(), 0, path.stat().st_size)
    return words


def _gather(spill: IO[bytes], free: NDArray[np.int64], out: NDArray[Any]) -> None:
    """Copy each spilled row into `out` at its user's next `free` position, and advance that."""
    end = spill.tell()
    spill.seek(0)
    while spill.tell() < end:
        users, lengths, words = (np.load(spill) for _ in range(3))
        order = np.argsort(users, kind="stable")
        before = np.cumsum(lengths[order]) - lengths[order]
        within_user = before - before[np.searchsorted(users[order], users[order])]
        targets = np.empty_like(lengths)
        targets[order] = free[users[order]] + within_user
        shifts = targets - (np.cumsum(lengths) - lengths)
        out[np.repeat(shifts, lengths) + np.arange(len(words))] = words
        np.add.at(free, users, lengths)
