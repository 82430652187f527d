"""A corpus as a run's settings see it."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv.data.holdout import split_users
from fedpriv.data.origin import ReadOptions
from fedpriv.data.store import TokenStore
from fedpriv.data.vocabulary import Vocabulary
from fedpriv.data.word_lists import public_vocabulary, read_vocabulary
from fedpriv.errors import InputError
from fedpriv.runs.config.settings import NAMED_VOCABULARIES, Settings

_PERCENTILES = (0, 10, 25, 50, 75, 90, 99, 100)


def read_options(settings: Settings) -> ReadOptions:
    """Return the settings that tell the readers what to do."""
    return ReadOptions(**settings.model_dump(include={field.name for field in fields(ReadOptions)}))


def listed_vocabulary(settings: Settings) -> Vocabulary:
    """Return the vocabulary file's words, or else the public ones."""
    if settings.vocabulary in NAMED_VOCABULARIES:
        return public_vocabulary(settings.vocabulary_size, settings.language)
    path = Path(settings.vocabulary)
    return read_vocabulary(path, settings.vocabulary_size, settings.language, settings.encoding)


def training_users(store: TokenStore, settings: Settings) -> NDArray[np.intp]:
    """Return the users who train privately, refusing data with none."""
    training = _groups(store, settings)[0]
    if len(training) == 0:
        raise InputError(
            f"No user both has {settings.min_tokens:,} tokens and is not held out. Lower "
            "`min_tokens` or `held_out`, or give more data; 'fedpriv data' shows what was read."
        )
    return training


def scored_users(store: TokenStore, settings: Settings) -> NDArray[np.intp]:
    """Return the users to evaluate on."""
    _, held_out, validation = _groups(store, settings)
    return validation if settings.score_on == "validation" else held_out


def survey(store: TokenStore, settings: Settings) -> dict[str, Any]:
    """Return exact, non-private facts about a corpus and about what a run would use of it."""
    lengths, tally = store.lengths(), store.tally
    training, held_out, validation = _groups(store, settings)
    small = lengths < settings.min_tokens
    excess = np.maximum(lengths[training] - settings.tokens_per_user, 0)
    spread = np.percentile(lengths, _PERCENTILES, method="nearest")
    return {
        "detected": tally.detected,
        "rows": tally.rows,
        "skipped": tally.skipped,
        "users": len(store),
        "tokens": int(lengths.sum()),
        "tokens_by_percentile": dict(zip(map(str, _PERCENTILES), map(int, spread), strict=True)),
        "oov_rate": store.count_unknown() / int(lengths.sum()),
        "dropped_users": int(small.sum()),
        "dropped_tokens": int(lengths[small].sum()),
        "held_out_users": len(held_out) + len(validation),
        "training_users": len(training),
        "truncated_users": int(np.count_nonzero(excess)),
        "truncated_tokens": int(excess.sum()),
        "training_tokens": int(lengths[training].sum() - excess.sum()),
    }


def _groups(store: TokenStore, settings: Settings) -> tuple[NDArray[np.intp], ...]:
    return split_users(
        store, settings.held_out, settings.min_tokens, settings.validation, settings.public_users
    )
