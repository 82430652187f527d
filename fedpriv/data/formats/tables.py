"""Parquet, Arrow and `datasets` tables, read in Arrow batches."""

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fedpriv.data.origin import Origin, RawRow
from fedpriv.errors import InputError

_BATCH_ROWS = 1024


def read_table(file: io.BufferedReader, origin: Origin) -> Iterator[RawRow]:
    """Yield the rows of a Parquet file, or of Arrow's file or stream format."""
    with open_table(file, origin) as table:
        columns = _columns(origin, table.schema.names, table.kind)
        yield from _rows(table.batches(columns), columns)


@dataclass(frozen=True)
class Table:
    """An open Parquet or Arrow file."""

    kind: str
    schema: Any
    batches: Callable[[list[str]], Iterable[Any]]  # with at least these columns


@contextmanager
def open_table(file: io.BufferedReader, origin: Origin, rows: int = _BATCH_ROWS) -> Iterator[Table]:
    """Open a table for the block, within which Arrow's errors say that the file is damaged."""
    start = file.peek(6)
    try:
        if start.startswith(b"PAR1"):
            parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            yield Table(
                "Parquet",
                parquet.schema_arrow,
                lambda columns: parquet.iter_batches(rows, columns=columns, use_threads=False),
            )
        elif start.startswith(b"ARROW1"):
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
            yield Table("Arrow", reader.schema, lambda columns: batches)
        else:
            stream = pa.ipc.open_stream(file)
            yield Table("Arrow", stream.schema, lambda columns: stream)
    except pa.ArrowException as error:
        raise InputError(f"{origin.name} is damaged ({error}); copy or export it again.") from None


def read_dataset(dataset: Any, origin: Origin) -> Iterator[RawRow]:
    """Yield the rows of a `datasets.Dataset` or `IterableDataset`."""
    columns = _columns(origin, dataset_columns(dataset), "dataset")
    return _rows(dataset_batches(dataset, columns), columns)


def dataset_columns(dataset: Any) -> list[str]:
    """Return the names of a data set's columns, which a stream may show only in its first row."""
    return list(dataset.column_names or next(iter(dataset), ()))


def dataset_batches(dataset: Any, columns: list[str], rows: int = _BATCH_ROWS) -> Iterable[Any]:
    """Return some columns of a data set in Arrow batches, in which nothing is decoded."""
    batches: Iterable[Any] = dataset.select_columns(columns).with_format("arrow").iter(rows)
    return batches


def cells(batches: Iterable[Any], columns: list[str]) -> Iterator[tuple[Any, ...]]:
    """Yield each row's values in these columns."""
    for batch in batches:
        for first in range(0, batch.num_rows, _BATCH_ROWS):
            part = batch.slice(first, _BATCH_ROWS)
            yield from zip(*(part.column(name).to_pylist() for name in columns), strict=True)


def _columns(origin: Origin, names: list[str], kind: str) -> list[str]:
    return [name for name in origin.columns(names, kind) if name is not None]


def _rows(batches: Iterable[Any], columns: list[str]) -> Iterator[RawRow]:
    for *user, text in cells(batches, columns):
        yield user[0] if user else None, text
