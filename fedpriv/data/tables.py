"""Parquet files and `datasets` tables, read in Arrow batches."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fedpriv.data.rows import RawRow, ReadOptions, find_columns
from fedpriv.errors import InputError

_BATCH_ROWS = 4096


def read_parquet(path: Path, options: ReadOptions) -> Iterator[RawRow]:
    """Yield a Parquet file's rows, loading only the two columns."""
    try:
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            columns = find_columns(file.schema_arrow.names, options, str(path))
            yield from _rows(file.iter_batches(_BATCH_ROWS, columns=list(columns)), columns)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is damaged ({error}); copy or export it again.") from None


def read_dataset(dataset: Any, options: ReadOptions, source: str) -> Iterator[RawRow]:
    """Yield the rows of a `datasets.Dataset`."""
    columns = find_columns(dataset.column_names, options, source)
    batches = dataset.select_columns(list(columns)).with_format("arrow").iter(_BATCH_ROWS)
    yield from _rows(batches, columns)


def _rows(batches: Iterable[Any], columns: tuple[str, str]) -> Iterator[RawRow]:
    for batch in batches:
        yield from zip(*(batch.column(name).to_pylist() for name in columns), strict=True)
