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

from fedpriv.data.holdout import user_key
from fedpriv.data.origin import RawRow, ReadOptions
from fedpriv.data.rows import RowFilter
from fedpriv.data.sources import open_sources
from fedpriv.data.store import STORE_VERSION, Tally, TokenStore
from fedpriv.data.vocabulary import Encoder, packed_dtype
from fedpriv.durable import replace_file
from fedpriv.errors import InputError

_BATCH_CHARACTERS = 1 << 21


def cache_folder() -> Path:
    """Return where prepared corpora are kept."""
    caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("FEDPRIV_CACHE") or Path(caches, "fedpriv")).absolute()


def create_cache_folder() -> Path:
    """Return the cache's folder, creating it if need be."""
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot create {cache_folder()}: {error.strerror}. Set FEDPRIV_CACHE elsewhere."
        ) from None
    return cache_folder()


def prepare(
    data: Sequence[Any],
    options: ReadOptions,
    encoder: Encoder,
    on_rows: Callable[[int], None] = lambda rows: None,
    cache: Path | None = None,
) -> TokenStore:
    """Return the store for this content and these settings, building it unless it is cached."""
    detected: Counter[str] = Counter()
    sources = open_sources(data, options, detected)
    recipe = [STORE_VERSION, asdict(options), encoder.identity(), [s.fingerprint for s in sources]]
    name = hashlib.sha256(json.dumps(recipe).encode()).hexdigest()[:32]
    folder = (cache or create_cache_folder()) / name
    with FileLock(folder.with_suffix(".lock")):
        try:
            return TokenStore(folder)
        except (OSError, ValueError, EOFError):
            shutil.rmtree(folder, ignore_errors=True)  # absent or damaged
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(mode=0o700)  # word ids are as private as the text
        try:
            rows = chain.from_iterable(source.rows() for source in sources)
            usable = RowFilter(public=options.public)
            _write_words(partial, rows, usable, encoder, on_rows)
            tally = Tally(usable.rows, dict(+usable.skipped), dict(detected))
            replace_file(partial / "tally.json", json.dumps(asdict(tally)).encode())
            parts = (f"\0{source.content}" for source in sources if source.content)
            np.save(partial / "sources.npy", np.fromiter(map(user_key, parts), np.uint64))
            for path in partial.glob("*.npy"):
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return TokenStore(folder)


def _write_words(
    folder: Path,
    rows: Iterable[RawRow],
    usable: RowFilter,
    encoder: Encoder,
    on_rows: Callable[[int], None],
) -> None:
    """Spill the rows' words to disk as they come, then move each to its user's place."""
    numbers: dict[str, int] = {}  # of users, in the order of their first rows
    counts = np.zeros(1024, dtype=np.int64)
    batches = 0
    with tempfile.TemporaryFile(dir=folder) as spill:
        for ids, texts in _batches(usable(rows)):
            words, lengths = encoder.pack(texts)
            usable.skip("no words", int((lengths == 0).sum()))
            users = np.array([numbers.setdefault(user, len(numbers)) for user in ids])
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
