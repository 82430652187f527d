"""The next-word models as Tasks."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from fedpriv.nextword.kernel import BFLOAT16, available_builds, native_trainer
from fedpriv.nextword.model import WordLSTM, next_word_loss
from fedpriv.nextword.sampled_softmax import WordSampler
from fedpriv.nextword.sampled_torch import TorchSparseSgd, padded_tensors, sampled_loss
from fedpriv.nextword.sampled_trainer import SampledTrainer
from fedpriv.nextword.sequences import UserSequences
from fedpriv.nextword.shape import ModelShape
from fedpriv.training.recipe import Recipe, Trainer
from fedpriv.training.task import Task

Score = Callable[[nn.Module], dict[str, float]]


class NextWordTask(Task):
    """Next-word prediction with any model that maps ids [sequences, time] to logits."""

    is_built_in = True

    def __init__(
        self, model: Callable[[], nn.Module], users: UserSequences, score: Score | None
    ) -> None:
        super().__init__(model, users, next_word_loss, score)
        self.users = users

    def user_size(self, user: int) -> int:
        """Return the user's number of words."""
        return self.users.tokens(user)

    def user_key(self, user: int) -> int:
        """Return the hash of the user's id."""
        return self.users.key(user)


class LstmTask(NextWordTask):
    """The paper's LSTM, trained by the native kernel where there is one."""

    starts_untrained = True

    def __init__(
        self,
        shape: ModelShape,
        initialization: str,
        users: UserSequences,
        score: Score | None,
        sampler: WordSampler | None = None,
    ) -> None:
        shape.require_trainable()
        super().__init__(partial(WordLSTM, shape, initialization), users, score)
        self.shape, self.sampler = shape, sampler
        if sampler is not None:
            self.loss = sampled_loss

    def user_batches(
        self, user: int, recipe: Recipe, rng: np.random.Generator, device: str = "cpu"
    ) -> Sequence[Any]:
        """Return the batch of each of the user's steps, with the same samples on every backend."""
        if self.sampler is None:
            return super().user_batches(user, recipe, rng, device)
        batches = self.sampler.sample_each(self.users.batches(user, recipe, rng), rng)
        return [padded_tensors(batch, self.sampler.ranges, device) for batch in batches]

    def trainer(self, model: nn.Module, backend: str = "auto", device: str = "cpu") -> Trainer:
        """Return the chosen trainer; by default the fastest that this machine has."""
        if (backend, device) == (BFLOAT16, "cpu"):
            return native_trainer(self.users, self.shape, BFLOAT16, self.sampler)
        if backend in ("auto", "native") and device == "cpu" and (builds := available_builds()):
            return native_trainer(self.users, self.shape, builds[0], self.sampler)
        if self.sampler is not None and backend in ("auto", "pytorch") and device == "cpu":
            return SampledTrainer(self.users, self.sampler, TorchSparseSgd(self.shape))
        return super().trainer(model, backend, device)

    def constrain(self, arrays: dict[str, Any]) -> None:
        """Bring the embedding's rows back to unit length, which noise would otherwise inflate."""
        embedding = arrays["embedding"]
        embedding /= np.maximum(np.linalg.norm(embedding, axis=1, keepdims=True), 1e-12)
