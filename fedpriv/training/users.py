"""A task's users, from a list, a dictionary, a table with a column of ids or a partitioner.

pandas, Hugging Face datasets and flwr-datasets are recognised by their attributes, and never
imported.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv.errors import InputError, shown, warn
from fedpriv.training.user_data import is_hugging_face, is_pandas

Users = Sequence[Any] | Mapping[Any, Any]

_SPLITS = {"train", "validation", "valid", "val", "dev", "eval", "test"}
_PLACEHOLDERS = {"nan", "null", "none", "<na>", "n/a", "[deleted]", "[removed]"}
_WHOLE_FLOAT = re.compile(r"(-?\d+)\.0+")


def as_users(name: str, data: Any, user_column: Any = None) -> Users:
    """Return one entry for each user. `name` is what messages call the data."""
    refuse_splits(name, data)
    if (partitioner := _partitioner(name, data)) is not None:
        data = _partitions(name, partitioner)
    elif hasattr(type(data), "ngroup"):
        data = _from_groupby(name, data)
    elif is_table(data) and user_column is not None:
        data = _from_column(name, data, user_column)
    elif _has_a_row_for_each_example(data):
        raise InputError(
            f"A task's {name} must have one entry for each user, not a row for each example. Name "
            "the column of ids, as in user_column='user', or give table.groupby('user')."
        )
    elif is_pandas(data):
        data = list(data)  # by position
    is_indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    if isinstance(data, str) or not is_indexed or len(data) == 0:
        raise InputError(f"A task's {name} must be a list with one entry for each of its users.")
    if is_hugging_face(data):
        warn(
            f"Each row of the task's {name} counts as one user, and its cells as that user's "
            "examples. If a row is one example, name the column of ids with `user_column`."
        )
    if type(data) is dict and len(set(map(normal_id, data))) < len(data):
        warn(
            f"Some keys of the task's {name} differ only as 7 and '7' do, and count as different "
            "users. If they are one person, join their data."
        )
    return _with_own_rows(data)


def refuse_splits(name: str, data: Any) -> None:
    """Refuse a DatasetDict of splits, each of which would pass for one user."""
    if isinstance(data, dict) and hasattr(data, "column_names") and data.keys() & _SPLITS:
        raise InputError(
            f"A task's {name} holds the splits of a data set, which are not users. Give one split, "
            "as in dataset['train'], with a `user_column`."
        )


def is_table(data: Any) -> bool:
    """Say whether this is a DataFrame or a Hugging Face data set."""
    return is_hugging_face(data) or (is_pandas(data) and data.ndim == 2)


def are_made_up(data: Any) -> bool:
    """Say whether a partitioner makes these users without regard to whose examples they are."""
    partitioner = _partitioner("data", data)
    by_id = ("partition_id_to_natural_id", "partition_id_to_natural_ids")
    return partitioner is not None and not any(hasattr(partitioner, name) for name in by_id)


def require_disjoint(data: Any, public: Any) -> None:
    """Refuse a user who is in both: the same id, or the same object as their data."""

    def entries(users: Any) -> set[int]:
        if type(users) is dict:
            users = list(users.values())
        if type(users) is not list:  # other containers may build their entries on demand
            return set()
        return {id(entry) for entry in users if entry is not None}

    def ids(users: Any) -> set[str | None]:
        return set(map(normal_id, users)) if isinstance(users, Mapping) else set()

    if data is public or ids(data) & ids(public) or entries(data) & entries(public):
        raise InputError(
            "A user is in both the task's data and its public data, so no ε would protect them. "
            "Keep each user on one side."
        )


class _GroupedTable(Mapping[Any, Any]):
    """The rows of a table by user id. They are selected when needed, so the table is kept once."""

    def __init__(self, table: Any, rows: Mapping[Any, NDArray[np.intp]]) -> None:
        self._table, self._rows = table, rows

    def __getitem__(self, user: Any) -> Any:
        rows = self._rows[user]
        if is_pandas(self._table):
            return self._table.iloc[rows]
        # A fingerprint names cache files, and computing one would hash the table's transform.
        return self._table.select(rows, keep_in_memory=True, new_fingerprint="one-user")

    def __contains__(self, user: object) -> bool:
        return user in self._rows

    def __iter__(self) -> Iterator[Any]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)


def _has_a_row_for_each_example(data: Any) -> bool:
    """A Series of users, or a data set whose cells each list one user's examples, has not."""
    if is_pandas(data):
        return bool(data.ndim != 1 or not data.index.is_unique)
    if not is_hugging_face(data) or len(data) == 0:
        return False
    cells = data[0].values()
    return not all(isinstance(cell, list) or getattr(cell, "ndim", 0) for cell in cells)


def _from_column(name: str, table: Any, column: Any) -> Users:
    """Group a table's rows by a column, which the examples then leave out."""
    columns = list(table.columns if is_pandas(table) else table.column_names)
    if columns.count(column) != 1 or len(columns) == 1:
        raise InputError(
            f"`user_column` is {shown(column)}, and the task's {name} has the columns "
            f"{', '.join(map(str, columns))}. Name the one that has the ids, beside the examples."
        )
    if is_pandas(table):
        ids, examples = table[column].tolist(), table.drop(columns=[column])
    else:
        ids = table.with_format(None, columns=[column])[:][column]
        examples = table.remove_columns(column)
    return _GroupedTable(examples, _rows_by_user(name, ids))


def _from_groupby(name: str, groups: Any) -> Users:
    ids = [None] * len(groups.obj)  # groupby leaves out the rows that have no id
    for user, rows in groups.indices.items():
        for row in rows:
            ids[row] = user
    rows, table = _rows_by_user(name, ids), groups.head(len(ids))  # with the selected columns
    if table.ndim == 2:
        keys = groups.keys if isinstance(groups.keys, list) else [groups.keys]
        table = table.drop(columns=[k for k in keys if isinstance(k, str | int) and k in table])
    return _GroupedTable(table, rows)


def _rows_by_user(name: str, ids: Iterable[Any]) -> dict[Any, NDArray[np.intp]]:
    """Return each user's positions, in the order of their ids. 7, 7.0 and " 7" are one user."""
    rows: defaultdict[str, list[int]] = defaultdict(list)
    spellings: dict[str, Any] = {}
    for row, user in enumerate(ids):
        if (normal := normal_id(user)) is None:
            raise InputError(
                f"Row {row:,} of the task's {name} has no user id, so nobody's privacy would cover "
                "it. Give every row one number or text as its id, or leave such rows out."
            )
        if isinstance(user, float) and abs(user) >= 2**53:
            raise InputError(
                f"Row {row:,} of the task's {name} has a long id that a column of floats has "
                "rounded, so several people may share it. Load the ids as text."
            )
        rows[normal].append(row)
        spellings.setdefault(normal, user.item() if isinstance(user, np.number) else user)
    if len({normal.casefold() for normal in rows}) < len(rows):
        warn(
            f"Some user ids in the task's {name} differ only in case, and count as different "
            "users. If they are one person, make the ids lower case."
        )
    if any(normal.casefold() in _PLACEHOLDERS for normal in rows):
        warn(
            f"The task's {name} has a user id such as nan, NULL or [deleted], which counts as one "
            "user. If it stands for missing authors, leave those rows out."
        )
    order = list(rows)
    with suppress(TypeError):  # ids of mixed types stay in the order of the rows
        order = sorted(order, key=spellings.__getitem__)
    return {spellings[normal]: np.array(rows[normal], np.intp) for normal in order}


def normal_id(user: Any) -> str | None:
    """Return an id as text, or None for a missing one: None, NaN, NA or blank."""
    if isinstance(user, tuple):
        parts = list(map(normal_id, user))
        return None if None in parts else repr(parts)
    try:
        if user is None or isinstance(user, list | dict) or user != user:
            return None
    except (TypeError, ValueError):  # pandas' NA, and arrays, are neither true nor false
        return None
    text = unicodedata.normalize("NFC", str(user).strip())
    return whole[1] if (whole := _WHOLE_FLOAT.fullmatch(text)) else text or None


def _partitioner(name: str, data: Any) -> Any:
    """Return a Partitioner of flwr-datasets, or the one of a FederatedDataset, or else None."""
    if not hasattr(type(data), "load_partition"):
        return None
    if not hasattr(type(data), "partitioners"):
        return data
    by_split = data.partitioners
    if len(by_split) != 1 and "train" not in by_split:
        raise InputError(
            f"The task's {name} partitions the splits {', '.join(by_split)}. Give the one to train "
            "on, as in dataset.partitioners[split]."
        )
    return by_split.get("train", next(iter(by_split.values())))


def _partitions(name: str, partitioner: Any) -> Users:
    """Load every partition now, since each worker would otherwise draw its own assignment."""
    if type(partitioner).__name__.startswith("Vertical"):
        raise InputError(
            f"The task's {name} is partitioned by columns, so every person is in every partition "
            "and no ε would protect them. Partition it by rows."
        )
    if not partitioner.is_dataset_assigned():
        raise InputError(f"The task's {name} is a partitioner without data; set its `dataset`.")
    try:
        partitions = [partitioner.load_partition(n) for n in range(partitioner.num_partitions)]
    except (TypeError, ValueError, KeyError) as error:
        raise InputError(
            f"The task's {name} cannot be partitioned: {error!r}. Check the partitioner's column, "
            "and that no row lacks a value in it."
        ) from error
    if (natural := getattr(partitioner, "partition_id_to_natural_id", None)) is None:
        return partitions
    users = _rows_by_user(name, (natural[number] for number in range(len(partitions))))
    if len(users) < len(partitions):
        raise InputError(
            f"The task's {name} spells some user ids in two ways, so one person would count as "
            "two. Give the whole data set with a `user_column`, which joins them."
        )
    return {user: partitions[number] for user, (number,) in users.items()}


def _with_own_rows(users: Any) -> Users:
    """Return the users, with a copy of their own rows for any who share one Arrow table.

    A part of a table in memory is pickled as the whole table, which for many users would not fit.
    """
    if type(users) is dict and any(map(_shares_table, users.values())):
        return {user: _own_rows(entry) for user, entry in users.items()}
    if type(users) in (list, tuple) and any(map(_shares_table, users)):
        return list(map(_own_rows, users))
    unchanged: Users = users
    return unchanged


def _shares_table(entry: Any) -> bool:
    if not is_hugging_face(entry) or entry.cache_files:
        return False
    table = entry.data.table
    return bool(len(entry) < len(table) or table.get_total_buffer_size() > 2 * table.nbytes)


def _own_rows(entry: Any) -> Any:
    if not _shares_table(entry):
        return entry
    rows = entry.with_format("arrow")[:].take(np.arange(len(entry)))
    own = type(entry)(rows, info=entry.info, fingerprint="one-user")
    form = entry.format
    own.set_format(
        form["type"], form["columns"], form["output_all_columns"], **form["format_kwargs"]
    )
    return own
