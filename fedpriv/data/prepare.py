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
from typing import IO, Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from platformdirs import user_cache_dir

from fedpriv.data import hub
from fedpriv.data.holdout import user_key
from fedpriv.data.origin import ReadOptions
from fedpriv.data.rows import RowFilter
from fedpriv.data.sources import Source, open_sources
from fedpriv.data.store import STORE_VERSION, Tally, TokenStore, checksum
from fedpriv.data.vocabulary import Encoder, packed_dtype
from fedpriv.durable import replace_file
from fedpriv.errors import InputError, warn

_BATCH_CHARACTERS = 1 << 21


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

    What was doubtful about the data is warned of each time, also when they come from the cache.
    """
    sources = open_sources([pin(item, options.dataset_config) for item in data], options, Counter())
    recipe = [STORE_VERSION, asdict(options), encoder.identity(), [s.fingerprint for s in sources]]
    name = hashlib.sha256(json.dumps(recipe).encode()).hexdigest()[:32]
    folder = (cache or create_cache_folder()) / name
    with FileLock(folder.with_suffix(".lock")):
        if not _is_intact(folder):
            partial = folder.with_suffix(".partial")
            for stale in (folder, partial):
                shutil.rmtree(stale, ignore_errors=True)
            partial.mkdir(mode=0o700)  # word ids are as private as the text
            try:
                _write_store(partial, sources, encoder, on_rows)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
        store = TokenStore(folder)
    for doubt, (first, *others) in store.tally.doubts.items():
        more = f", like {len(others):,} more of the files," if others else ""
        warn(f"{sources[first].origin.name}{more} {doubt}")
    return store


def _is_intact(folder: Path) -> bool:
    """Check every byte, since one flipped bit can give a user another's words."""
    try:
        return (folder / "checksum").read_bytes() == checksum(folder)
    except OSError:
        return False


def _write_store(
    folder: Path, sources: list[Source], encoder: Encoder, on_rows: Callable[[int], None]
) -> None:
    usable = RowFilter()
    rows = chain.from_iterable(usable(source.rows(), source.origin) for source in sources)
    _write_words(folder, rows, usable, encoder, on_rows)
    doubts: dict[str, list[int]] = {}
    for number, source in enumerate(sources):
        for doubt in sorted(source.origin.doubts):
            doubts.setdefault(doubt, []).append(number)
    detected = sources[0].origin.detected
    tally = Tally(usable.rows, dict(+usable.skipped), dict(detected), doubts)
    replace_file(folder / "tally.json", json.dumps(asdict(tally)).encode())
    parts = (f"\0{source.content}" for source in sources if source.content)
    np.save(folder / "sources.npy", np.fromiter(map(user_key, parts), np.uint64))
    replace_file(folder / "checksum", checksum(folder))


def _write_words(
    folder: Path,
    rows: Iterable[tuple[str, str]],
    usable: RowFilter,
    encoder: Encoder,
    on_rows: Callable[[int], None],
) -> None:
    """Spill the rows' words to disk as they come, then move each to its user's place."""
    numbers = usable.users
    counts = np.zeros(1024, dtype=np.int64)
    batches = 0
    with tempfile.TemporaryFile(dir=folder) as spill:
        for ids, texts in _batches(rows):
            words, lengths = encoder.pack(texts)
            usable.skip("no words", int((lengths == 0).sum()))
            users = np.array([numbers[user] for user in ids])
            if len(numbers) > len(counts):
                counts = np.pad(counts, (0, 2 * len(numbers) - len(counts)))
            np.add.at(counts, users, lengths)
            for array in (users, lengths, words.astype(packed_dtype(encoder))):
                np.save(spill, array)
            batches += 1
            on_rows(usable.rows)

        keys = np.fromiter(map(user_key, numbers), np.uint64, len(numbers))
        order = np.argsort(keys, kind="stable")
        order = order[counts[order] > 0]
        if len(order) == 0:
            raise InputError(
                f"None of the {usable.rows:,} rows has both an author and a word. "
                "Check the data, `user_column` and `text_column`."
            )
        offsets = np.concatenate([[0], np.cumsum(counts[order])])
        free = np.zeros(len(numbers), dtype=np.int64)  # each user's next place
        free[order] = offsets[:-1]
        spill.seek(0)
        _gather(
            spill,
            batches,
            free,
            _allocate(folder / "words.npy", offsets[-1], packed_dtype(encoder)),
        )
    np.save(folder / "keys.npy", keys[order])
    np.save(folder / "offsets.npy", offsets)


def _batches(rows: Iterable[tuple[str, str]]) -> Iterator[tuple[list[str], list[str]]]:
    users: list[str] = []
    texts: list[str] = []
    characters = 0
    for user, text in rows:
        users.append(user)
        texts.append(text)
        characters += len(text) + 16
        if characters >= _BATCH_CHARACTERS:
            yield users, texts
            users, texts, characters = [], [], 0
    if users:
        yield users, texts


def _allocate(path: Path, size: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    words: NDArray[Any] = np.lib.format.open_memmap(path, "w+", dtype, (int(size),))
    if hasattr(os, "posix_fallocate"):  # or a full disk would kill the process with SIGBUS
        with path.open("r+b") as file:
            os.posix_fallocate(file.fileno(), 0, path.stat().st_size)
    return words


def _gather(spill: IO[bytes], batches: int, free: NDArray[np.int64], out: NDArray[Any]) -> None:
    """Copy each spilled row behind its user's earlier rows."""
    for _ in range(batches):
        users, lengths, words = (np.load(spill) for _ in range(3))
        order = np.argsort(users, kind="stable")
        before = np.cumsum(lengths[order]) - lengths[order]
        within_user = before - before[np.searchsorted(users[order], users[order])]
        targets = np.empty_like(lengths)
        targets[order] = free[users[order]] + within_user
        shifts = targets - (np.cumsum(lengths) - lengths)
        out[np.repeat(shifts, lengths) + np.arange(len(words))] = words
        np.add.at(free, users, lengths)
