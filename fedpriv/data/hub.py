"""Hugging Face data sets: on the Hub, in a local folder, or already loaded."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

from fedpriv.data.compression import COMPRESSED_SUFFIXES
from fedpriv.data.files import TABLE_SUFFIXES, TEXT_SUFFIXES
from fedpriv.data.origin import Origin
from fedpriv.durable import replace_file
from fedpriv.errors import InputError

PREFIX = "hf:"


def is_hub_id(name: str, folder: Path) -> bool:
    """Say whether `name` reads as owner/name[@revision], not as a mistyped path in `folder`."""
    suffixes = (*TABLE_SUFFIXES, *TEXT_SUFFIXES, *COMPRESSED_SUFFIXES)
    return (
        bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?", name))
        and not name.lower().endswith(suffixes)
        and not (folder / name.partition("/")[0]).exists()
    )


def is_saved_dataset(path: Path) -> bool:
    """Say whether `save_to_disk` wrote this folder."""
    both = all((path / name).is_file() for name in ("state.json", "dataset_info.json"))
    return both or (path / "dataset_dict.json").is_file()


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn any error from the Hugging Face libraries into an InputError that says what to check."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Cannot read the data set {name} ({' '.join(str(error).split())}). "
            "Check its name, `split`, `dataset_config`, the connection and HF_HUB_OFFLINE, or give "
            "a local path."
        ) from error


def is_remote(item: object) -> bool:
    """Say whether a source is a data set on the Hub."""
    has_prefix = isinstance(item, str) and item.startswith(PREFIX)
    return has_prefix and not Path(str(item).removeprefix(PREFIX)).is_dir()


def pin(item: str, config: str | None, cache: Path) -> str:
    """Return hf:name[@revision] as hf:name@commit, which identifies its content.

    Offline, a branch or a tag is at the commit where it was last seen.
    """
    from huggingface_hub import HfApi, constants

    name, _, revision = item.removeprefix(PREFIX).partition("@")
    last_seen = cache / f"{quote(f'{name}@{revision}', safe='')}.commit"
    with loading(item):
        if re.fullmatch("[0-9a-f]{40}", revision):
            commit = revision
        elif not constants.HF_HUB_OFFLINE:
            commit = str(HfApi().dataset_info(name, revision=revision or None).sha)
            replace_file(last_seen, commit.encode())
        elif last_seen.exists() or revision:
            commit = last_seen.read_text()
        else:
            commit = _downloaded_commit(name, config)
    return f"{PREFIX}{name}@{commit}"


def _downloaded_commit(name: str, config: str | None) -> str:
    """Return the commit of the copy that `datasets` reads offline, whichever is asked for."""
    import datasets

    return str(datasets.load_dataset_builder(name, config).hash)


def load_split(name: str, origin: Origin, revision: str | None = None) -> Any:
    """Return the chosen split, streamed so that the others are never downloaded."""
    import datasets
    from huggingface_hub import constants

    if is_saved_dataset(Path(name)):
        return choose_split(datasets.load_from_disk(name), origin)
    config = origin.options.dataset_config
    if revision and constants.HF_HUB_OFFLINE and _downloaded_commit(name, config) != revision:
        raise InputError(f"Only another revision of {origin.name} is here; unset HF_HUB_OFFLINE.")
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
