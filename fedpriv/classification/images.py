"""An image classifier, and a store's images as its users."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fedpriv.classification.networks import IMAGE_NETWORKS
from fedpriv.classification.task import ClassificationTask, Objective
from fedpriv.data.holdout import user_key
from fedpriv.data.images.labels import class_numbers
from fedpriv.data.images.pixels import ImageSize, Shape
from fedpriv.data.partitions import Indices, Partition, made_up_id
from fedpriv.data.spellings import has_id
from fedpriv.errors import InputError, require_choice

if TYPE_CHECKING:
    from fedpriv.data.images.store import ImageStore

Examples = tuple[torch.Tensor, torch.Tensor]  # images [n, channels, height, width], and classes
_PIXELS_PER_BATCH = 1 << 17


@dataclass(frozen=True, kw_only=True)
class ImageModel:
    """Everything public about an image classifier but its weights."""

    network: str
    shape: Shape
    classes: Sequence[str]
    pixel_mean: Sequence[float]
    pixel_std: Sequence[float]

    def __post_init__(self) -> None:
        require_choice("network", self.network, IMAGE_NETWORKS)
        for name in ("pixel_mean", "pixel_std"):
            if len(getattr(self, name)) not in (1, self.shape[0]):
                raise InputError(
                    f"`{name}` has {len(getattr(self, name))} numbers, but the images are "
                    f"{ImageSize.of(self.shape)}; give one, or one for each channel."
                )

    @classmethod
    def from_json(cls, facts: Mapping[str, Any]) -> Self:
        """Return the model whose fields these are."""
        names = ("network", "classes", "pixel_mean", "pixel_std")
        return cls(shape=tuple(facts["shape"]), **{name: facts[name] for name in names})

    def build(self) -> nn.Module:
        """Return a new network."""
        return IMAGE_NETWORKS[self.network](self.shape, len(self.classes))

    def inputs(self, pixels: NDArray[np.uint8]) -> torch.Tensor:
        """Return normalised images, from bytes [images, channels, height, width]."""
        mean, std = (torch.tensor(x).view(-1, 1, 1) for x in (self.pixel_mean, self.pixel_std))
        return torch.from_numpy(pixels.astype(np.float32)).div_(255).sub_(mean).div_(std)

    def task(self, users: "ImageUsers", scored: "ImageUsers | None" = None) -> ClassificationTask:
        """Return the task on these users. Scored images without an id count only in the total."""
        if not scored:
            return ClassificationTask(self.build, users, Objective())
        named = scored.select(np.flatnonzero(has_id(scored.keys)))
        return ClassificationTask(self.build, users, Objective(), scored.batches, named)


@dataclass(frozen=True, kw_only=True, eq=False)
class ImageUsers:
    """Users of a store's images. Only those of the user who is asked for are loaded."""

    store: "ImageStore"
    model: ImageModel
    keys: NDArray[np.uint64]  # in ascending order
    targets: Indices  # the class of each image in the store
    order: Indices  # the store's images, user after user
    bounds: Indices  # [users, 2]: where each user's begin and end in `order`

    @classmethod
    def of(
        cls,
        store: "ImageStore",
        model: ImageModel,
        partition: Partition | None = None,
        users: int = 1,
    ) -> Self:
        """Return the store's own users, or so many that a partition makes."""
        numbers = class_numbers(store.labels, model.classes, store.class_names)
        targets = np.array(numbers, np.intp)[store.label_places]
        keys, owners = store.keys, store.owners
        if partition is not None:
            owners = partition.owners(targets, users)
            keys = np.fromiter((user_key(made_up_id(n)) for n in range(users)), np.uint64)
        counts = np.bincount(owners)
        bounds = np.stack([np.cumsum(counts) - counts, np.cumsum(counts)], axis=1)
        order = np.argsort(owners, kind="stable")
        found = cls(
            store=store, model=model, keys=keys, targets=targets, order=order, bounds=bounds
        )
        return found.select(np.argsort(keys))

    def select(self, users: Indices) -> Self:
        """Return some of the users."""
        return replace(self, keys=self.keys[users], bounds=self.bounds[users])

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, user: int) -> Examples:
        return self._load(self.order[slice(*self.bounds[user])])

    def size(self, user: int) -> int:
        """Return the user's number of images."""
        first, end = self.bounds[user]
        return int(end - first)

    def lengths(self) -> NDArray[np.int64]:
        """Return `size` for every user."""
        return np.diff(self.bounds)[:, 0]

    def key(self, user: int) -> int:
        """Return the hash of the user's id."""
        return int(self.keys[user])

    def images(self) -> Indices:
        """Return the places in the store of all these users' images."""
        return np.concatenate([self.order[first:end] for first, end in self.bounds])

    def batches(self) -> Iterator[Examples]:
        """Yield all these users' images, a few at a time."""
        images, (_, height, width) = self.images(), self.model.shape
        step = max(_PIXELS_PER_BATCH // (height * width), 1)
        return (self._load(images[first : first + step]) for first in range(0, len(images), step))

    def _load(self, images: Indices) -> Examples:
        return self.model.inputs(self.store.pixels[images]), torch.from_numpy(self.targets[images])
