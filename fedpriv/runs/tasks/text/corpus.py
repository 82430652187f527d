"""A corpus as a run's settings see it."""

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
from fedpriv.labelled_lines import format_rows
from fedpriv.runs.config.groups import NAMED_VOCABULARIES, ReadingSettings
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.tasks.survey import Survey, describe_spread, reading_facts, reading_rows, spread


def read_options(reading: ReadingSettings) -> ReadOptions:
    """Return the settings that tell the readers what to do."""
    return ReadOptions(**reading.model_dump(exclude={"data"}))


def listed_vocabulary(settings: Settings) -> Vocabulary:
    """Return the vocabulary file's words, or else the public ones."""
    if settings.text.vocabulary in NAMED_VOCABULARIES:
        return public_vocabulary(settings.text.vocabulary_size, settings.text.language)
    path = Path(settings.text.vocabulary)
    return read_vocabulary(
        path, settings.text.vocabulary_size, settings.text.language, settings.reading.encoding
    )


def training_users(store: TokenStore, settings: Settings) -> NDArray[np.intp]:
    """Return the users who train privately, refusing data with none."""
    training = _groups(store, settings)[0]
    if len(training) == 0:
        raise InputError(
            f"No user both has {settings.text.min_tokens:,} tokens and is not held out. Lower "
            "`min_tokens` or `held_out`, or give more data; 'fedpriv data' shows what was read."
        )
    return training


def scored_users(store: TokenStore, settings: Settings) -> NDArray[np.intp]:
    """Return the users to evaluate on."""
    _, held_out, validation = _groups(store, settings)
    return validation if settings.holdout.score_on == "validation" else held_out


def tokens_per_round(settings: Settings) -> int:
    """Return the most tokens that one user processes in a round."""
    tokens, training = settings.text.tokens_per_user, settings.training
    if training.algorithm == "fedavg":
        return tokens * training.local_epochs
    if training.fedsgd_data == "batch":
        return min(tokens, training.batch_size * settings.architecture.unroll)
    return tokens


def survey(store: TokenStore, settings: Settings, known: str, advice: str) -> Survey:
    """Return exact facts about a corpus and about what a run would use of it.

    `known` names the tokens that the model knows, and `advice` is shown if most are others.
    """
    facts, text = _facts(store, settings), settings.text
    rows = [
        *reading_rows(facts),
        ("Tokens", f"{facts['tokens']:,}"),
        ("  a user", describe_spread(facts["tokens_by_percentile"])),
        ("  unknown", f"{facts['oov_rate']:.1%} are outside {known}"),
        (
            "Too small",
            f"{facts['dropped_users']:,} users with {facts['dropped_tokens']:,} tokens "
            f"(--min-tokens {text.min_tokens})",
        ),
        (
            "Held out",
            f"{facts['held_out_users']:,} users (--held-out {settings.holdout.held_out:g})",
        ),
        (
            "Cut short",
            f"{facts['truncated_users']:,} users lose {facts['truncated_tokens']:,} tokens "
            f"(--tokens-per-user {text.tokens_per_user})",
        ),
        ("Training", f"{facts['training_users']:,} users, {facts['training_tokens']:,} tokens"),
    ]
    lines = format_rows(rows)
    if facts["oov_rate"] > 0.5:
        lines.append(f"\n{advice}")
    return Survey(facts, lines)


def _facts(store: TokenStore, settings: Settings) -> dict[str, Any]:
    lengths = store.lengths()
    training, held_out, validation = _groups(store, settings)
    small = lengths < settings.text.min_tokens
    excess = np.maximum(lengths[training] - settings.text.tokens_per_user, 0)
    return {
        **reading_facts(store.tally),
        "users": len(store),
        "tokens": int(lengths.sum()),
        "tokens_by_percentile": spread(lengths),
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
        store,
        settings.holdout.held_out,
        settings.text.min_tokens,
        settings.holdout.validation,
        settings.public.public_users,
    )
