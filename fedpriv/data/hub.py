"""Hugging Face data sets: on the Hub, in a local folder, or already loaded."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedpriv.data.encoding import COMPRESSED_SUFFIXES
from fedpriv.data.files import TABLE_SUFFIXES, TEXT_SUFFIXES
from fedpriv.data.origin import Origin
from fedpriv.errors import InputError

PREFIX = "hf:"


def is_hub_id(name: str, folder: Path) -> bool:
    """Say whether `name` reads as owner/name, and not as a mistyped path below `folder`."""
    suffixes = (*TABLE_SUFFIXES, *TEXT_SUFFIXES, *COMPRESSED_SUFFIXES)
    return (
        bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name))
        and not name.lower().endswith(suffixes)
        and not (folder / name).parent.exists()
    )


def is_saved_dataset(path: Path) -> bool:
    """Say whether `save_to_disk` wrote this folder."""
    both = all((path / name).is_file() for name in ("state.json", "dataset_info.json"))
    return both or (path / "dataset_dict.json").is_file()


@contextmanager
def loading(origin: Origin) -> Iterator[None]:
    """Turn the library's many kinds of error into one that names the remedies."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Cannot read the data set {origin.name} ({' '.join(str(error).split())}). "
            "Check its name, `split`, `dataset_config` and the connection, or give a local path."
        ) from error


def hub_revision(name: str) -> str:
    """Return the commit that the data set is at, which stands for its content."""
    from huggingface_hub import HfApi

    return str(HfApi().dataset_info(name).sha)


def load_split(name: str, origin: Origin, revision: str | None = None) -> Any:
    """Return the chosen split, streamed so that the others are never downloaded."""
    import datasets

    if is_saved_dataset(Path(name)):
        return choose_split(datasets.load_from_disk(name), origin)
    config = origin.options.dataset_config
    return choose_split(
        datasets.load_dataset(name, config, revision=revision, streaming=True), origin
    )


def choose_split(splits: Any, origin: Origin) -> Any:
    """Return the named split of a dictionary of them; by default the only one, or "train"."""
    if not isinstance(splits, dict):
        return splits
    split = origin.options.split or ("train" if len(splits) != 1 else next(iter(splits)))
    if split not in splits:
        names = ", ".join(map(str, splits))
        raise InputError(f"{origin.name} has no split {split!r}; set `split` to one of {names}.")
    return splits[split]
