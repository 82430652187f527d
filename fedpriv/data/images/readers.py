"""Rows of labelled images: from Parquet and Arrow, from `datasets`, and from LEAF's JSON."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from fedpriv.data.compression import open_bytes
from fedpriv.data.encoding import decode
from fedpriv.data.formats import tables
from fedpriv.data.formats.detect import ARROW_MAGIC, refuse_unreadable
from fedpriv.data.formats.json_stream import BLANK
from fedpriv.data.formats.leaf import LEAF_START, leaf_users
from fedpriv.data.origin import NoImagesError, Origin, RawRow
from fedpriv.data.sources import RowReader
from fedpriv.errors import InputError

_BATCH_ROWS = 64  # photographs are large


class Example(NamedTuple):
    """An image and its label as a file has them, and the file's ClassLabel names if it has any."""

    image: Any
    label: Any
    names: tuple[str, ...] | None = None

    def __repr__(self) -> str:
        """Return what identifies the example, quickly even if there are thousands of names."""
        named = self.names is not None and isinstance(self.label, int)
        name = self.names[self.label : self.label + 1] if named and self.names else None
        return repr((self.image, self.label, name, len(self.names or ())))


def _read_file(path: Path, origin: Origin, user: str | None) -> Iterator[RawRow]:
    with open_bytes(path) as file:
        head = file.peek(512)
        refuse_unreadable(path, head)
        if ARROW_MAGIC.match(head):
            with tables.open_table(file, origin, _BATCH_ROWS) as table:
                user, image, label = origin.image_columns(table.schema.names, table.kind)
                columns = [image, label] if user is None else [image, label, user]
                rows = tables.cells(table.batches(columns), columns)
                yield from _examples(rows, _stored_names(table.schema, label))
            return
        if b"{" in head[:64]:
            with decode(file, origin) as text:
                if LEAF_START.match(text.read(1 << 16).lstrip(BLANK)):
                    text.seek(0)
                    yield from _read_leaf(text, origin)
                    return
    raise NoImagesError(
        f"{path} is no table of images. Give Parquet or Arrow files, LEAF's JSON or a Hugging Face "
        "data set; write hf:FOLDER for a folder with a subfolder of images for each class."
    )


def _read_dataset(dataset: Any, origin: Origin) -> Iterator[RawRow]:
    user, image, label = origin.image_columns(tables.dataset_columns(dataset), "dataset")
    columns = [image, label] if user is None else [image, label, user]
    names = getattr((dataset.features or {}).get(label), "names", None)
    rows = tables.cells(tables.dataset_batches(dataset, columns, _BATCH_ROWS), columns)
    loaded = ((_with_bytes(cell), *others) for cell, *others in rows)
    return _examples(loaded, None if names is None else tuple(map(str, names)))


def _examples(rows: Iterable[tuple[Any, ...]], names: tuple[str, ...] | None) -> Iterator[RawRow]:
    for image, label, *user in rows:
        if isinstance(image, dict):  # the Image feature of `datasets`
            image = image.get("bytes") or image.get("path")
        yield user[0] if user else None, Example(image, label, names)


def _with_bytes(cell: Any) -> Any:
    """Fetch an image that `datasets` holds by its path, on this machine or in a Hub repository."""
    path = cell.get("path") if isinstance(cell, dict) and not cell.get("bytes") else None
    if not isinstance(path, str):
        return cell
    try:
        if path.rpartition("::")[2].startswith("hf://"):
            from datasets.utils.file_utils import xopen

            with xopen(path, "rb") as file:
                return file.read()
        return Path(path).read_bytes() if Path(path).is_file() else None
    except (OSError, ValueError):
        return None


def _stored_names(schema: Any, column: str) -> tuple[str, ...] | None:
    """Return the ClassLabel names that `datasets` leaves in a file's schema."""
    try:
        names = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]["names"]
    except (KeyError, TypeError, ValueError, RecursionError):
        return None
    return tuple(map(str, names)) if isinstance(names, list) else None


def _read_leaf(text: TextIO, origin: Origin) -> Iterator[RawRow]:
    for user, entry in leaf_users(text, origin):
        images, labels = (entry.get(key) if isinstance(entry, dict) else None for key in "xy")
        if not (isinstance(images, list) and isinstance(labels, list)) or len(images) != len(
            labels
        ):
            raise InputError(
                f"{origin.name} is a LEAF file in which a user lacks a label y for each image x. "
                "Mend it, or export it again."
            )
        if images and _is_text(images[0]):
            raise NoImagesError(
                f"{origin.name} is a LEAF file of text or of file names, not of pixels. For "
                "Shakespeare, set `preset` to characters."
            )
        yield from ((user, Example(*pair)) for pair in zip(images, labels, strict=True))


def _is_text(sample: Any) -> bool:
    while isinstance(sample, list) and sample:
        sample = sample[-1]
    return isinstance(sample, str)


IMAGE_READER = RowReader(_read_file, _read_dataset)
