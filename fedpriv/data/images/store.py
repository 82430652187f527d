"""Every image decoded once into a memory-mapped file, so that no process holds them all."""

import hashlib
import json
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from fedpriv.data.holdout import user_key
from fedpriv.data.images.labels import Label, read_label
from fedpriv.data.images.pixels import (
    LONGEST_SIDE,
    ImageSize,
    Shape,
    UnreadableImageError,
    decode_image,
    is_flat_colour,
)
from fedpriv.data.origin import Origin, ReadOptions
from fedpriv.data.prepare import cached_store, pin
from fedpriv.data.rows import RowFilter
from fedpriv.data.sources import Source, open_sources
from fedpriv.data.spellings import Spellings
from fedpriv.data.store import MappedStore
from fedpriv.durable import replace_file
from fedpriv.errors import InputError


class ImageStore(MappedStore):
    """Labelled images, in the order in which they were read."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.pixels: NDArray[np.uint8] = self._map("pixels")  # [images, channels, height, width]
        self.owners: NDArray[np.intp] = self._map("owners")  # each image's place in `keys`
        self.label_places: NDArray[np.intp] = self._map("label_places")  # and in `labels`
        self.digests: NDArray[np.uint64] = self._map("digests")  # of each image's pixels
        facts = json.loads((folder / "labels.json").read_bytes())
        self.labels = [Label(*label) for label in facts["labels"]]
        self.class_names: list[str] | None = facts["class_names"]  # if all files have the same

    @property
    def shape(self) -> Shape:
        """The channels, height and width of every image."""
        _, channels, height, width = self.pixels.shape
        return channels, height, width


def prepare_images(
    data: Sequence[Any],
    options: ReadOptions,
    size: ImageSize | None,
    on_rows: Callable[[int], None] = lambda rows: None,
    cache: Path | None = None,
) -> ImageStore:
    """Return the store of these images at this size, building it unless it is cached."""
    from fedpriv.data.images.readers import IMAGE_READER  # Arrow is slow to import

    items = [pin(item, options.dataset_config) for item in data]
    sources = open_sources(items, options, Counter(), IMAGE_READER)

    def write(folder: Path, row_filter: RowFilter) -> None:
        with (folder / "pixels.npy").open("wb") as pixels:
            writer = _Writer(pixels, size, row_filter)
            for source in sources:
                writer.add(source, on_rows)
            writer.finish(folder)

    return cached_store(ImageStore, sources, [asdict(options), f"images {size}"], write, cache)


class _Writer:
    """Appends images to a .npy file as they come."""

    def __init__(self, pixels: IO[bytes], size: ImageSize | None, row_filter: RowFilter) -> None:
        self._pixels, self._size, self._filter = pixels, size, row_filter
        self._shape: Shape | None = None
        self._labels: dict[Label, int] = {}
        self._class_names: list[tuple[str, ...] | None] = []  # each source's
        self._owners, self._label_places, self._digests = array("q"), array("q"), bytearray()

    def add(self, source: Source, on_rows: Callable[[int], None]) -> None:
        """Decode and append a source's images."""
        origin, example = source.origin, None
        first, blank = len(self._owners), 0
        rows: Any = source.rows()
        for row, (author, example) in enumerate(rows, start=1):
            if row % 1000 == 0:
                on_rows(self._filter.rows)
            if (user := self._filter.author(author, origin)) is None:
                continue
            if (label := read_label(example.label, example.names, origin.name)) is None:
                self._filter.skipped["no label"] += 1
                origin.warnings.add("has images without a label, which are skipped.")
                continue
            try:
                image = decode_image(example.image, self._size)
            except UnreadableImageError as problem:
                self._reject(origin, row, problem)
                continue
            self._append(image, f"{origin.name}, row {row},")
            blank += bool((image == image[:, :1, :1]).all())
            if is_flat_colour(example.image, self._size):
                origin.warnings.add(
                    "has flat lists of three channels, which are read as height × width × "
                    "channels. If each channel comes whole, as in CIFAR's own files, reshape them "
                    "to [3, height, width] first."
                )
            self._owners.append(self._filter.number(user, origin))
            self._label_places.append(self._labels.setdefault(label, len(self._labels)))
        if blank > (len(self._owners) - first) / 2:
            origin.warnings.add(
                "has mostly images that decode to one plain colour, from which nothing can be "
                "learnt. Check `image_column`, or save the images with 8 bits a channel."
            )
        if example is not None:
            self._class_names.append(example.names)

    def finish(self, folder: Path) -> None:
        """Write the number of images into the header, and the other arrays beside the pixels."""
        if self._shape is None:
            raise InputError(
                f"None of the {self._filter.rows:,} rows has an author, an image and a label. "
                "Check the data, `user_column`, `image_column` and `label_column`."
            )
        self._pixels.seek(0)
        self._write_header(len(self._owners), self._shape)
        np.save(folder / "keys.npy", np.fromiter(map(user_key, self._filter.users), np.uint64))
        Spellings.save(folder, self._filter.users)
        np.save(folder / "owners.npy", np.array(self._owners, np.intp))
        np.save(folder / "label_places.npy", np.array(self._label_places, np.intp))
        np.save(folder / "digests.npy", np.frombuffer(self._digests, np.uint64))
        names = self._class_names[0] if len(set(self._class_names)) == 1 else None
        facts = {"labels": list(self._labels), "class_names": names}
        replace_file(folder / "labels.json", json.dumps(facts).encode())

    def _reject(self, origin: Origin, row: int, problem: UnreadableImageError) -> None:
        if not origin.options.skip_broken:
            raise InputError(
                f"The image in {origin.name}, row {row}, {problem}. Mend it, or check "
                "`image_column`. With `skip_broken`, such rows are left out."
            ) from None
        self._filter.skipped["broken"] += 1
        origin.warnings.add("has images that cannot be decoded, which are skipped.")

    def _append(self, image: NDArray[np.uint8], place: str) -> None:
        channels, height, width = image.shape
        shape = (channels, height, width)
        if max(height, width) > LONGEST_SIDE:
            raise InputError(
                f"The image in {place} is {ImageSize.of(shape)}; scale the images down with "
                "`image_size`, such as 32x32x3."
            )
        if self._shape is None:
            self._shape = shape
            self._write_header(0, shape)
        if shape != self._shape:  # converting it would let the first user decide for the others
            raise InputError(
                f"The image in {place} is {ImageSize.of(shape)}, and those before it are "
                f"{ImageSize.of(self._shape)}. Convert them all with `image_size`, such as 32x32x3."
            )
        content = image.tobytes()
        self._pixels.write(content)
        self._digests += hashlib.blake2b(content, digest_size=8).digest()

    def _write_header(self, count: int, shape: Shape) -> None:
        """NumPy pads a header so that its length does not depend on the first dimension."""
        header = {"descr": "|u1", "fortran_order": False, "shape": (count, *shape)}
        np.lib.format.write_array_header_1_0(self._pixels, header)
