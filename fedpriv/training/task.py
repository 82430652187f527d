"""What is trained: a model, each user's data, a loss and an evaluation."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from fedpriv.errors import InputError
from fedpriv.training.batched import BatchedTrainer
from fedpriv.training.local import TorchTrainer
from fedpriv.training.recipe import Trainer
from fedpriv.training.user_data import count_examples


class Task:
    """A model to train on users' data.

    Args:
        model: Builds the model when called without arguments, such as its class.
        data: One entry a user, as a sequence or keyed by user id. Each is an (inputs, targets)
            pair of tensors or a torch Dataset.
        loss: Returns the mean loss of a model on one batch of one user's examples.
        evaluate: Returns named metrics of a model. Its results are published without noise, so it
            must use public data or users who are not in `data`.

    The model and the loss are copied for every user. Neither they nor the data may pass anything
    from one user to the next through a global or a closure, which would void the guarantee.
    """

    def __init__(
        self,
        model: Callable[[], nn.Module],
        data: Sequence[Any] | Mapping[Any, Any],
        loss: Callable[[Any, Any], torch.Tensor],
        evaluate: Callable[[Any], Mapping[str, float]] | None = None,
    ) -> None:
        if isinstance(model, nn.Module) or not callable(model):
            raise InputError(
                "A task's model must be something that builds one: pass its class, such as "
                "model=MyNet, or a function, such as model=lambda: MyNet(64)."
            )
        if not callable(loss):
            raise InputError("A task's loss must be a function of (model, batch).")
        if isinstance(data, str) or not hasattr(data, "__getitem__") or len(data) == 0:
            raise InputError("A task's data must be a list with one entry for each of its users.")
        self.model, self.data, self.loss, self.evaluate = model, data, loss, evaluate
        self._ids = list(data) if isinstance(data, Mapping) else None

    def user_data(self, user: int) -> Any:
        """Return the data of the user at a position."""
        return self.data[user if self._ids is None else self._ids[user]]

    def user_size(self, user: int) -> int:
        """Return the amount of data that the user's weight is computed from."""
        return count_examples(self.user_data(user))

    def user_key(self, user: int) -> int:
        """Return a hash of the user's id; without ids, the position stands for one."""
        if self._ids is None:
            return user
        return int.from_bytes(hashlib.sha256(repr(self._ids[user]).encode()).digest()[:8])

    def trainer(self, model: nn.Module, backend: str = "auto", device: str = "cpu") -> Trainer:
        """Return what computes users' updates to `model`. Workers get pickled copies."""
        if device == "cuda" and not torch.cuda.is_available():
            raise InputError(
                "`device` is cuda, but PyTorch finds no GPU. Install a CUDA build of torch, or set "
                "`device` to cpu."
            )
        if backend == "native":
            raise InputError(
                "The native kernel trains only the LSTM on a CPU, and is built only where a C++ "
                "compiler was present at installation. Set `backend` to auto."
            )
        if backend == "batched" or (backend, device) == ("auto", "cuda"):
            batched = BatchedTrainer(self, model, device)
            if batched.suits_model():
                return batched
        return TorchTrainer(self, model, device)

    def constrain(self, arrays: dict[str, Any]) -> None:
        """Adjust the model's arrays in place after a noised step, which costs no privacy."""
