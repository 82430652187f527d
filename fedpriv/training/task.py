"""What is trained: a model, each user's data, a loss and an evaluation."""

import copy
import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from fedpriv.errors import InputError, warn
from fedpriv.training.batched.trainer import BatchedTrainer
from fedpriv.training.cloning import Cloner
from fedpriv.training.hooks.copies import HookCopies
from fedpriv.training.hooks.spec import Hooks
from fedpriv.training.hooks.trainers import HookedTrainer, TransformedTrainer
from fedpriv.training.local import Batches, TorchTrainer
from fedpriv.training.on_device import Build, DeviceTrainer
from fedpriv.training.per_user import HeldOutUsers
from fedpriv.training.recipe import Recipe, Trainer
from fedpriv.training.shortcuts.convolutions import ConvolutionTrainer
from fedpriv.training.shortcuts.perceptron import PerceptronTrainer
from fedpriv.training.user_data import Collate, CollatedExamples, count_examples
from fedpriv.training.users import (
    Users,
    are_made_up,
    as_users,
    is_table,
    refuse_splits,
    require_disjoint,
)

Evaluation = Callable[[Any], Mapping[str, float]]


class Task:
    """A model to train on users' data.

    Args:
        model: Builds the model when called without arguments, such as its class.
        data: One entry a user, as a sequence or keyed by user id. Each is an (inputs, targets)
            pair of tensors, a DataFrame, or a torch or Hugging Face Dataset. It may also be one
            table with a `user_column`, a pandas groupby, or a partitioner or FederatedDataset of
            flwr-datasets.
        loss: Returns the mean loss of a model on one batch of one user's examples.
        evaluate: Returns named metrics of a model. Its results are published without noise, so it
            must use public data or users who are not in `data`.
        public: Further users, in the form of `data`, who need no protection and cost no budget.
        validate: Like `evaluate`, on other data. Tuning calls it instead, and so never sees the
            test set. Its results are published without noise too.
        collate: Turns a list of one user's examples into a batch, as a DataLoader's collate_fn
            does. Examples of unequal length need one.
        user_column: The column of user ids, if `data` is one DataFrame or Hugging Face Dataset.

    The model, the loss and `collate` are copied for every user. Neither they nor the data may pass
    anything from one user to the next through a global or a closure, which would void the
    guarantee.
    """

    public: Users | None = None
    validate: Evaluation | None = None
    has_made_up_users = False  # a partitioner has dealt out the examples, whoever they belong to
    _fresh_collate: Callable[[], Collate] | None = None
    held_out: HeldOutUsers | None = None  # if its accuracy can be told user by user
    is_built_in = False  # fedpriv's own models and data need only a short trial
    starts_untrained = False  # if so, a run does not report the score of its first model

    def __init__(
        self,
        model: Callable[[], nn.Module],
        data: Any,
        loss: Callable[[Any, Any], torch.Tensor],
        evaluate: Evaluation | None = None,
        *,
        public: Any = None,
        validate: Evaluation | None = None,
        collate: Collate | None = None,
        user_column: str | int | None = None,
    ) -> None:
        if isinstance(model, nn.Module) or not callable(model):
            raise InputError(
                "A task's model must be something that builds one: pass its class, such as "
                "model=MyNet, or a function, such as model=lambda: MyNet(64)."
            )
        if not callable(loss):
            raise InputError("A task's loss must be a function of (model, batch).")
        for name, given in (("evaluate", evaluate), ("validate", validate), ("collate", collate)):
            if given is not None and not callable(given):
                takes = "a list of examples" if name == "collate" else "the model"
                raise InputError(f"A task's {name} must be a function of {takes}.")
        refuse_splits("data", data)
        if user_column is not None and not (is_table(data) or is_table(public)):
            raise InputError(
                "`user_column` groups the rows of one DataFrame or Hugging Face Dataset, and this "
                "task's data are neither; leave it out."
            )
        self.model, self.loss, self.evaluate, self.validate = model, loss, evaluate, validate
        self.data = as_users("data", data, user_column)
        if public is not None:
            self.public = as_users("public data", public, user_column)
            require_disjoint(data, public)  # as they were given, since some entries are copied
            require_disjoint(self.data, self.public)
        self.has_made_up_users = are_made_up(data)
        if collate is not None:
            self._fresh_collate = Cloner(collate)
        self._ids = list(self.data) if isinstance(self.data, Mapping) else None

    def user_data(self, user: int) -> Any:
        """Return the data of the user at a position, for `count_examples` and `take_batch`."""
        data = self.data[user if self._ids is None else self._ids[user]]
        if self._fresh_collate is None or data is None:
            return data
        return CollatedExamples(data, self._fresh_collate)

    def user_batches(
        self, user: int, recipe: Recipe, rng: np.random.Generator, device: str = "cpu"
    ) -> Sequence[Any]:
        """Return the batch of each of the user's steps."""
        data = self.user_data(user)
        return Batches(data, recipe.batches(count_examples(data), rng), device)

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

    def scored_on_validation(self) -> "Task":
        """Return the same task with `validate` in the place of `evaluate`."""
        if self.validate is None:
            raise InputError("`score_on` validation needs a task with a `validate` function.")
        other = copy.copy(self)
        other.evaluate, other.held_out = self.validate, None
        return other

    def trainer(self, model: nn.Module, backend: str = "auto", device: str = "cpu") -> Trainer:
        """Return the trainer that computes users' updates. Workers get pickled copies of it."""
        if backend in ("native", "bfloat16"):
            raise InputError(
                "The native kernel trains only the LSTM on a CPU, and is built only where a C++ "
                "compiler was present at installation. Set `backend` to auto."
            )
        if (backend, device) == ("auto", "cpu"):
            for kind in (PerceptronTrainer, ConvolutionTrainer):
                if kind.suits(model):
                    return kind(self, model)
        # The choice is made once and on the CPU, so that it is the same for every worker.
        is_batched = backend == "batched" or (backend, device) == ("auto", "cuda")
        if is_batched and BatchedTrainer(self, model).suits_model():
            return DeviceTrainer(BatchedTrainer, self, model, device, "batched")
        return _one_at_a_time(TorchTrainer, self, model, device)

    def trainer_with(
        self, hooks: Hooks, model: nn.Module, backend: str = "auto", device: str = "cpu"
    ) -> Trainer:
        """Return the trainer that also runs the hooks. A backend that cannot do so steps aside."""
        usual = self.trainer(model, backend, device)
        if hooks.replacing_sgd is None:
            return TransformedTrainer(usual, HookCopies(hooks)) if hooks.names else usual
        trainer = _one_at_a_time(partial(HookedTrainer, hooks=hooks), self, model, device)
        if usual.backend != trainer.backend:
            warn(
                f"The {usual.backend} backend cannot run `{hooks.replacing_sgd}`, so users train "
                "with the slower pytorch backend. Set `backend` to pytorch to hide this warning."
            )
        return trainer

    def constrain(self, arrays: dict[str, Any]) -> None:
        """Adjust the model's arrays in place after a noised step, which costs no privacy."""


def _one_at_a_time(build: Build, task: Task, model: nn.Module, device: str) -> Trainer:
    if device == "cpu":
        return build(task, model, device)
    return DeviceTrainer(build, task, model, device)
