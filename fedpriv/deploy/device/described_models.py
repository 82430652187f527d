"""The built-in models that a server can describe to a device.

A description only picks from the table below, so a device never imports a name that it is sent.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from fedpriv.data.images.pixels import ImageSize
from fedpriv.data.vocabulary import Vocabulary
from fedpriv.deploy.device.own_data import OwnData
from fedpriv.errors import InputError
from fedpriv.nextword.kernel import available_builds, native_trainer
from fedpriv.nextword.sampled_softmax import sampler_for
from fedpriv.nextword.sequences import UserSequences
from fedpriv.runs.tasks.text.lstm_shape import read_description
from fedpriv.training.hooks.spec import Hooks
from fedpriv.training.recipe import Trainer

if TYPE_CHECKING:
    from torch import nn


class DescribedModel(ABC):
    """A model that a device builds by itself. Only those that need torch load it."""

    learns_from: ClassVar[str]  # "text" or "images"

    @abstractmethod
    def __init__(self, description: str) -> None: ...

    @abstractmethod
    def sizes(self) -> list[int]:
        """Return the lengths of its tensors."""

    @abstractmethod
    def trainer(self, data: OwnData, hooks: Hooks) -> Trainer:
        """Return the trainer of this device's one user."""


class _Words(DescribedModel):
    learns_from = "text"

    def __init__(self, description: str) -> None:
        self._shape, self._facts = read_description(description)

    def sizes(self) -> list[int]:
        return self._shape.layout.sizes

    def trainer(self, data: OwnData, hooks: Hooks) -> Trainer:
        shape, facts = self._shape, self._facts
        store, own = data.text(Vocabulary(facts["words"], facts["language"]))
        _require_enough(store.lengths()[own[0]], facts, "words")
        users = UserSequences(store, own, facts["most"], shape.unroll)
        sampler = sampler_for(shape.vocabulary, facts.get("sampled_softmax"))
        if not hooks.names and (builds := available_builds()):
            return native_trainer(users, shape, builds[0], sampler)
        from fedpriv.nextword.task import LstmTask

        task = LstmTask(shape, "pytorch", users, None, sampler)
        return task.trainer_with(hooks, task.model(), "pytorch")


class _Characters(DescribedModel):
    learns_from = "text"

    def __init__(self, description: str) -> None:
        from fedpriv.classification.characters import CharacterModel

        self._facts = json.loads(description)["model"]
        self._model = CharacterModel.from_json(self._facts)

    def sizes(self) -> list[int]:
        return _sizes(self._model.build)

    def trainer(self, data: OwnData, hooks: Hooks) -> Trainer:
        store, own = data.text(self._model.encoder, running=True)
        _require_enough(store.lengths()[own[0]], self._facts, "characters")
        task = self._model.task(self._model.users(store, own, self._facts["most"]))
        return task.trainer_with(hooks, task.model())


class _Images(DescribedModel):
    learns_from = "images"

    def __init__(self, description: str) -> None:
        from fedpriv.classification.images import ImageModel

        self._model = ImageModel.from_json(json.loads(description)["model"])

    def sizes(self) -> list[int]:
        return _sizes(self._model.build)

    def trainer(self, data: OwnData, hooks: Hooks) -> Trainer:
        from fedpriv.classification.images import ImageUsers

        users = ImageUsers.of(data.images(ImageSize.of(self._model.shape)), self._model)
        task = self._model.task(users.select(data.find_user(users.keys)))
        return task.trainer_with(hooks, task.model())


_MODELS: dict[str | None, type[DescribedModel]] = {
    None: _Words,  # whose description names no family
    "characters": _Characters,
    "images": _Images,
}


def described_model(description: str) -> DescribedModel:
    """Return the model that the server describes."""
    if not description:
        raise InputError("The server trains a Task of its own; start this device with `task`.")
    family = json.loads(description).get("family")
    if family not in _MODELS:
        raise InputError("The server trains a kind of model that is unknown here; upgrade fedpriv.")
    return _MODELS[family](description)


def _sizes(build: Callable[[], "nn.Module"]) -> list[int]:
    import torch

    with torch.device("meta"):  # which allocates nothing
        return [parameter.numel() for parameter in build().parameters()]


def _require_enough(amount: int, facts: dict[str, Any], unit: str) -> None:
    if amount < facts["least"]:
        raise InputError(f"This run needs at least {facts['least']:,} {unit} of a user.")
