"""What is trained: a model, each user's data, a loss and an evaluation."""

import copy
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from fedpriv.errors import InputError, warn
from fedpriv.training.batched import BatchedTrainer
from fedpriv.training.hooked import trainer_without_sgd, transformed
from fedpriv.training.hooks import Hooks
from fedpriv.training.local import TorchTrainer
from fedpriv.training.per_user import HeldOutUsers
from fedpriv.training.recipe import Trainer
from fedpriv.training.user_data import count_examples, is_pandas


class Task:
    """A model to train on users' data.

    Args:
        model: Builds the model when called without arguments, such as its class.
        data: One entry a user, as a sequence or keyed by user id. Each is an (inputs, targets)
            pair of tensors or a torch Dataset.
        loss: Returns the mean loss of a model on one batch of one user's examples.
        evaluate: Returns named metrics of a model. Its results are published without noise, so it
            must use public data or users who are not in `data`.
        public: Further users, in the form of `data`, who need no protection and cost no budget.

    The model and the loss are copied for every user. Neither they nor the data may pass anything
    from one user to the next through a global or a closure, which would void the guarantee.
    """

    public: Sequence[Any] | Mapping[Any, Any] | None = None
    held_out: HeldOutUsers | None = None  # if its accuracy can be told user by user
    is_built_in = False  # fedpriv's own models and data need only a short trial
    starts_untrained = False  # if so, a run does not report the score of its first model

    def __init__(
        self,
        model: Callable[[], nn.Module],
        data: Sequence[Any] | Mapping[Any, Any],
        loss: Callable[[Any, Any], torch.Tensor],
        evaluate: Callable[[Any], Mapping[str, float]] | None = None,
        *,
        public: Sequence[Any] | Mapping[Any, Any] | None = None,
    ) -> None:
        if isinstance(model, nn.Module) or not callable(model):
            raise InputError(
                "A task's model must be something that builds one: pass its class, such as "
                "model=MyNet, or a function, such as model=lambda: MyNet(64)."
            )
        if not callable(loss):
            raise InputError("A task's loss must be a function of (model, batch).")
        data = _checked_users("data", data)
        if public is not None:
            public = _checked_users("public data", public)
            _require_disjoint(data, public)
        self.model, self.data, self.loss, self.evaluate = model, data, loss, evaluate
        self.public = public
        self._ids = list(data) if isinstance(data, Mapping) else None

    def user_data(self, user: int) -> Any:
        """Return the data of the user at a position."""
        return self.data[user if self._ids is None else self._ids[user]]

    def user_size(self, user: int) -> int:
        """Return the amount of data that the user's weight is computed from."""
        return count_examples(self.user_data(user))

    def user_key(self, user: int) -> int:
        """Return a hash of the user's id, or their position if users have no ids."""
        if self._ids is None:
            return user
        return int.from_bytes(hashlib.sha256(repr(self._ids[user]).encode()).digest()[:8])

    def with_users(self, data: Sequence[Any]) -> "Task":
        """Return the same task on other users, and without public ones."""
        other = copy.copy(self)
        other.data, other.public, other._ids = data, None, None
        return other

    def trainer(self, model: nn.Module, backend: str = "auto", device: str = "cpu") -> Trainer:
        """Return the trainer that computes users' updates. Workers get pickled copies of it."""
        if device == "cuda" and not torch.cuda.is_available():
            raise InputError(
                "`device` is cuda, but PyTorch finds no GPU. Install a CUDA build of torch, or set "
                "`device` to cpu."
            )
        if backend in ("native", "bfloat16"):
            raise InputError(
                "The native kernel trains only the LSTM on a CPU, and is built only where a C++ "
                "compiler was present at installation. Set `backend` to auto."
            )
        if backend == "batched" or (backend, device) == ("auto", "cuda"):
            batched = BatchedTrainer(self, model, device)
            if batched.suits_model():
                return batched
        return TorchTrainer(self, model, device)

    def trainer_with(
        self, hooks: Hooks, model: nn.Module, backend: str = "auto", device: str = "cpu"
    ) -> Trainer:
        """Return the trainer that also runs the hooks. A backend that cannot do so steps aside."""
        trainer = self.trainer(model, backend, device)
        if hooks.replacing_sgd is not None:
            usual, trainer = trainer.backend, trainer_without_sgd(self, model, device, hooks)
            if usual != trainer.backend:
                warn(
                    f"The {usual} backend cannot run `{hooks.replacing_sgd}`, so users train with "
                    "the slower pytorch backend. Set `backend` to pytorch to hide this warning."
                )
        return transformed(trainer, hooks)

    def constrain(self, arrays: dict[str, Any]) -> None:
        """Adjust the model's arrays in place after a noised step, which costs no privacy."""


def _checked_users(name: str, data: Any) -> Sequence[Any] | Mapping[Any, Any]:
    """Return the users as a sequence or a mapping; a Series of users is taken by position."""
    if is_pandas(data):
        if data.ndim != 1 or not data.index.is_unique:
            raise InputError(
                f"A task's {name} must have one entry for each user, not a row for each example. "
                "Group the table, as in {user: rows for user, rows in table.groupby('user')}."
            )
        data = list(data)
    if isinstance(data, str) or not hasattr(data, "__getitem__") or len(data) == 0:
        raise InputError(f"A task's {name} must be a list with one entry for each of its users.")
    users: Sequence[Any] | Mapping[Any, Any] = data
    return users


def _require_disjoint(data: Any, public: Any) -> None:
    """Refuse a user who is in both: the same id, or the same object as their data."""

    def entries(users: Any) -> set[int]:
        if type(users) is dict:
            users = list(users.values())
        if type(users) is not list:  # other containers may build their entries on demand
            return set()
        return {id(entry) for entry in users if entry is not None}

    keyed = isinstance(data, Mapping) and isinstance(public, Mapping)
    if data is public or (keyed and data.keys() & public.keys()) or entries(data) & entries(public):
        raise InputError(
            "A user is in both the task's data and its public data, so no ε would protect them. "
            "Keep each user on one side."
        )
