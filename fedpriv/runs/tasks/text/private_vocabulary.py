"""A vocabulary found in the training users' own text, and charged to the run's ledger."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedpriv.accounting.gaussian import gaussian_noise_multiplier
from fedpriv.data.prepare import create_cache_folder, prepare
from fedpriv.data.vocabulary import FIRST_WORD, OpenVocabulary, Vocabulary, unpack
from fedpriv.errors import InputError
from fedpriv.privacy.randomness import Randomness
from fedpriv.privacy.round import Charger
from fedpriv.privacy.set_union import SetUnion
from fedpriv.runs.config.constants import population_constants
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.tasks.text.corpus import read_options, training_users

_WORDS_PER_USER = 100


def find_vocabulary(
    settings: Settings, data: Sequence[Any], charge: Charger, on_rows: Callable[[int], None]
) -> Vocabulary:
    """Return the words that enough training users share. A quarter of δ pays for the threshold."""
    epsilon = settings.vocabulary_epsilon or (settings.epsilon / 4 if settings.epsilon else 1.0)
    if settings.epsilon is not None and epsilon > 0.9 * settings.epsilon:
        raise InputError("`vocabulary_epsilon` is part of `epsilon`; keep it below 90% of that.")
    everything = OpenVocabulary(settings.language)
    with tempfile.TemporaryDirectory(".partial", dir=create_cache_folder()) as scratch:
        store = prepare(data, read_options(settings), everything, on_rows, cache=Path(scratch))
        users = training_users(store, settings)
        delta = population_constants(settings, len(users))["delta"]
        union = SetUnion(
            noise_std=gaussian_noise_multiplier(epsilon, delta / 4),
            extra_delta=delta / 4,
            words_per_user=_WORDS_PER_USER,
            randomness=Randomness(settings.seed),
        )
        seen = everything.seen()
        is_word = np.array([not word.startswith("<") for word in seen])
        used = (unpack(store.words(int(user)))[0] - FIRST_WORD for user in users)
        chosen = union.select((words[is_word[words]] for words in used), len(seen), charge)
    if len(chosen) == 0:
        raise InputError(
            f"No word is shared by enough users to be found at ε = {epsilon:g}; the attempt stays "
            "charged. Raise `vocabulary_epsilon`, give more users, or set `vocabulary` to public."
        )
    return Vocabulary(
        [seen[word] for word in chosen[: settings.vocabulary_size]], settings.language
    )
