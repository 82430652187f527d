"""Which sources a run trains on, and which it is scored on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fedpriv.data import hub
from fedpriv.data.origin import ReadOptions
from fedpriv.errors import InputError
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.store.run_store import RunStore
from fedpriv.runs.tasks.family import Inputs
from fedpriv.runs.tasks.revisions import pinned
from fedpriv.runs.tasks.text.corpus import read_options

_SHARDS = "-[0-9]*-of-[0-9]*"  # follows a split's name in the files of a Hub repository


@dataclass(frozen=True)
class Sources:
    """Paths, Hub ids or `datasets` objects, and how to read them."""

    items: list[Any]
    options: ReadOptions


def has_test_data(settings: Settings) -> bool:
    """Say whether a run has test data: named, as a split, or as a part of a folder."""
    if settings.benchmark.test_data or settings.benchmark.test_split:
        return True
    return any(map(_is_split_folder, settings.reading.data))


def training_sources(settings: Settings, data: Sequence[Any]) -> Sources:
    """Return the training part of the data. Under a partition they need no authors."""
    options = replace(
        read_options(settings.reading),
        image_column=settings.images.image_column,
        label_column=settings.images.label_column,
    )
    if settings.benchmark.partition is not None:
        options = replace(options, public=True)
    return Sources(_parts(data, "train", options), options)


def run_sources(run: RunStore, inputs: Inputs) -> tuple[Sources, Sources | None]:
    """Return what a run trains on, and any test data, which need no authors."""
    settings, config = run.settings, run.settings.reading.dataset_config
    data = pinned(
        run, settings.reading.data if inputs.dataset is None else [inputs.dataset], config
    )
    training = training_sources(settings, data)
    if not has_test_data(settings):
        return training, None
    split = settings.benchmark.test_split
    items = pinned(run, settings.benchmark.test_data, config)
    if inputs.test_dataset is not None:
        items = [inputs.test_dataset]
    if split is None and items and all(map(_has_splits, items)):
        split = "test"
    if not items:
        items = data if split else list(filter(_is_split_folder, data))
        split = split or ("test" if config else None)  # `datasets` reads a configuration
    if settings.benchmark.test_split and not all(_has_splits(x) or _is_folder(x) for x in items):
        raise InputError(
            "`test_split` picks a split of a Hugging Face data set, and these data have none; "
            "name the test files with `test_data` alone."
        )
    options = replace(training.options, split=split, public=True, optional_user=True)
    return training, Sources(_parts(items, "test", options), options)


@contextmanager
def reading_test_data() -> Iterator[None]:
    """Make the readers' errors name the settings of the test data."""
    try:
        yield
    except InputError as error:
        raise InputError(f"In the test data: {error}".replace("`split`", "`test_split`")) from None


def _parts(items: Sequence[Any], part: str, options: ReadOptions) -> list[Any]:
    """Return the items, with each folder that has training and test data replaced by one part."""
    if options.split or options.dataset_config:  # then `datasets` finds a folder's splits
        return list(items)
    return [path for item in items for path in _part_of(item, part) or [item]]


def _is_folder(item: Any) -> bool:
    return isinstance(item, str) and Path(item).is_dir()


def _is_split_folder(item: Any) -> bool:
    return bool(_part_of(item, "test"))


def _part_of(item: Any, part: str) -> list[str]:
    """Return the paths of "train" or "test", if the item is a folder that has both.

    LEAF gives each a subfolder, and a copy of a Hub repository has files named after them.
    """
    if not _is_folder(item) or hub.is_saved_dataset(Path(item)):
        return []
    if all(Path(item, name).is_dir() for name in ("train", "test")):
        return [str(Path(item, part))]
    shards = {
        name: [*Path(item).glob(name + _SHARDS), *Path(item).glob(f"*/{name}{_SHARDS}")]
        for name in ("train", "test")
    }
    return sorted(map(str, shards[part])) if all(shards.values()) else []


def _has_splits(item: Any) -> bool:
    if not isinstance(item, str):
        return isinstance(item, dict)
    return item.startswith(hub.PREFIX) or Path(item, "dataset_dict.json").is_file()
