"""Parquet, Arrow and `datasets` tables, read in Arrow batches."""

import io
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fedpriv.data.origin import Origin, RawRow
from fedpriv.errors import InputError

_BATCH_ROWS = 1024


def read_table(file: io.BufferedReader, origin: Origin) -> Iterator[RawRow]:
    """Yield the rows of a Parquet file, or of Arrow's file or stream format."""
    start = file.peek(6)
    try:
        if start.startswith(b"PAR1"):
            parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            columns = _columns(origin, parquet.schema_arrow.names, "Parquet")
            batches = parquet.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)
        elif start.startswith(b"ARROW1"):
            reader = pa.ipc.open_file(file)
            columns = _columns(origin, reader.schema.names, "Arrow")
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(file)
            columns = _columns(origin, batches.schema.names, "Arrow")
        yield from _rows(batches, columns)
    except pa.ArrowException as error:
        raise InputError(f"{origin.name} is damaged ({error}); copy or export it again.") from None


def read_dataset(dataset: Any, origin: Origin) -> Iterator[RawRow]:
    """Yield the rows of a `datasets.Dataset` or `IterableDataset`."""
    columns = _columns(origin, dataset.column_names or list(next(iter(dataset), ())), "dataset")
    batches = dataset.select_columns(columns).with_format("arrow").iter(_BATCH_ROWS)
    return _rows(batches, columns)


def _columns(origin: Origin, names: list[str], kind: str) -> list[str]:
    return [name for name in origin.columns(names, kind) if name is not None]


def _rows(batches: Iterable[Any], columns: list[str]) -> Iterator[RawRow]:
    for batch in batches:
        for first in range(0, batch.num_rows, _BATCH_ROWS):
            part = batch.slice(first, _BATCH_ROWS)
            for *user, text in zip(*(part.column(n).to_pylist() for n in columns), strict=True):
                yield user[0] if user else None, text
