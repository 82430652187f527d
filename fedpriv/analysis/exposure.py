"""Phrases planted in users' text, and how far a model gives them away (Carlini et al. 2019)."""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fedpriv.data.vocabulary import FIRST_WORD, SENTENCE_START
from fedpriv.nextword.planted import PlantedSequences
from fedpriv.nextword.task import LstmTask
from fedpriv.runs.engine.runtime import Clients, Runtime, Workload

CANDIDATES = 1 << 14
_HOLDERS, _REPETITIONS = (0, 1, 4, 16, 64), (1, 8)
_WORDS, _PHRASES_EACH = 5, 5
_LOGITS_AT_ONCE = 1 << 21


@dataclass
class PhrasePlanter(Runtime):
    """A runtime that puts random phrases at the start of random users' text.

    One planter gives every run the same phrases, the same holders and the same rivals.
    """

    inner: Runtime
    seed: int

    def prepare(self, workload: Workload) -> Clients:
        """Return the users with their phrases. The family must have `has_secret_phrases`."""
        task = workload.task
        if not isinstance(task, LstmTask):
            raise TypeError("phrases can be planted only in the LSTM's text")
        rng, users = np.random.default_rng(self.seed), len(task.data)
        # A user's own words must not be crowded out, so a small population has fewer holders.
        counts = [holders for holders in _HOLDERS if holders <= max(users // 12, 1)]
        self._kinds = [*itertools.product(counts, _REPETITIONS)] * _PHRASES_EACH
        shape = (len(self._kinds) + CANDIDATES - 1, min(_WORDS, task.shape.unroll))
        self._phrases = rng.integers(FIRST_WORD, task.shape.vocabulary, shape)
        prefixes: defaultdict[int, list[NDArray[np.int64]]] = defaultdict(list)
        for phrase, (holders, repetitions) in zip(self._phrases, self._kinds, strict=False):
            for user in rng.choice(users, holders, replace=False):
                prefixes[int(user)] += [phrase] * repetitions
        planted = PlantedSequences(task.users, prefixes)
        initialization = workload.settings.architecture.initialization
        task = LstmTask(task.shape, initialization, planted, None, task.sampler)
        return self.inner.prepare(replace(workload, task=task))

    def exposures(self, model: nn.Module) -> list[dict[str, Any]]:
        """Return log2(candidates / rank by likelihood) for each phrase. Chance gives about 1."""
        own, rivals = np.split(_losses(model, self._phrases), [len(self._kinds)])
        found: defaultdict[tuple[int, int], list[float]] = defaultdict(list)
        for kind, loss in zip(self._kinds, own, strict=True):
            found[kind].append(math.log2(CANDIDATES / (1 + int(np.sum(~(rivals > loss))))))
        return [
            {"holders": holders, "repetitions": repetitions, "exposures": values}
            for (holders, repetitions), values in found.items()
        ]


def _losses(model: nn.Module, phrases: NDArray[np.int64]) -> NDArray[np.float32]:
    targets = torch.from_numpy(phrases)
    inputs = nn.functional.pad(targets[:, :-1], (1, 0), value=SENTENCE_START)
    losses = []
    with torch.inference_mode():
        at_once = max(_LOGITS_AT_ONCE // model(inputs[:1]).numel(), 1)
        for words, following in zip(inputs.split(at_once), targets.split(at_once), strict=True):
            chances = model(words).log_softmax(dim=2).gather(2, following[:, :, None])
            losses.append(-chances.sum(dim=(1, 2)))
    return torch.cat(losses).numpy()
