"""The LSTM's vocabulary: a public list, a file, an earlier model's, or words found privately."""

import tempfile
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedpriv.accounting.charge import Charge
from fedpriv.accounting.gaussian import gaussian_noise_multiplier
from fedpriv.data.prepare import create_cache_folder, prepare
from fedpriv.data.vocabulary import FIRST_WORD, OpenVocabulary, Vocabulary, unpack
from fedpriv.data.word_lists import load_words, save_words
from fedpriv.durable import reserved_space
from fedpriv.errors import InputError
from fedpriv.privacy.randomness import Randomness
from fedpriv.privacy.release import Charger
from fedpriv.privacy.set_union import SetUnion
from fedpriv.runs.config.constants import run_delta, run_size
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.public_start import read_public_start
from fedpriv.runs.store.run_store import RunStore, Status
from fedpriv.runs.store.scope import charges_to_import, scope_of
from fedpriv.runs.tasks.family import OnRows
from fedpriv.runs.tasks.text.corpus import listed_vocabulary, read_options, training_users

_WORDS_PER_USER = 100
_VOCABULARY_BYTES = 2**19  # room for 50,000 words


def settle_vocabulary(run: RunStore, sources: Sequence[Any], on_rows: OnRows) -> Vocabulary:
    """Return the vocabulary in the run's folder, or else make it and store it there."""
    settings, folder = run.settings, run.folder
    if folder is not None and (run.status is not Status.NEW or folder.vocabulary.exists()):
        vocabulary = load_words(folder.vocabulary, settings.text.language)
        if settings.start.init is None:
            _vocabulary_charges(folder, run.ledger)
        return vocabulary
    vocabulary = _new_vocabulary(run, sources, on_rows)
    if folder is not None:
        save_words(folder.vocabulary, vocabulary)  # at once, since it may have been paid for
    return vocabulary


def _new_vocabulary(run: RunStore, sources: Sequence[Any], on_rows: OnRows) -> Vocabulary:
    settings = run.settings
    if settings.start.init is not None:
        return load_words(RunFolder(settings.start.init).vocabulary, settings.text.language)
    if settings.start.public_start:
        return Vocabulary(read_public_start(run.folder).words, settings.text.language)
    if settings.text.vocabulary == "private":
        scope = scope_of(run.manifest, diagnostics=False)
        charge = partial(run.ledger.charge, run=run.manifest.id, scope=scope)
        with reserved_space(run.folder.path if run.folder else None, _VOCABULARY_BYTES):
            return _private_vocabulary(settings, sources, charge, on_rows)
    vocabulary = listed_vocabulary(settings)
    path = Path(settings.text.vocabulary).resolve()
    if (source := RunFolder(path.parent)).vocabulary == path and source.manifest.exists():
        # Another run's words bring along what was paid to find them.
        paid = charges_to_import(source, source.known_charges())
        run.ledger.include(_vocabulary_charges(source, paid))
    return vocabulary


def _vocabulary_charges(folder: RunFolder, ledger: Iterable[Charge]) -> list[Charge]:
    """Return what was paid for a run's words, refusing a ledger that has lost it."""
    charges = [charge for charge in ledger if charge.release.kind == "vocabulary"]
    if not charges and folder.read_manifest().settings["vocabulary"] == "private":
        raise InputError(f"{folder.ledger} lacks the private vocabulary's charge; restore a copy.")
    return charges


def _private_vocabulary(
    settings: Settings, data: Sequence[Any], charge: Charger, on_rows: OnRows
) -> Vocabulary:
    """Return the words that enough training users share. A quarter of δ pays for the threshold."""
    text, budget = settings.text, settings.privacy.epsilon
    epsilon = text.vocabulary_epsilon or (budget / 4 if budget else 1.0)
    if budget is not None and epsilon > 0.9 * budget:
        raise InputError("`vocabulary_epsilon` is part of `epsilon`; keep it below 90% of that.")
    everything = OpenVocabulary(text.language)
    with tempfile.TemporaryDirectory(".partial", dir=create_cache_folder()) as scratch:
        store = prepare(
            data, read_options(settings.reading), everything, on_rows, cache=Path(scratch)
        )
        users = training_users(store, settings)
        delta = run_delta(settings.privacy, run_size(settings, len(users)))
        union = SetUnion(
            noise_std=gaussian_noise_multiplier(epsilon, delta / 4),
            extra_delta=delta / 4,
            words_per_user=_WORDS_PER_USER,
            randomness=Randomness(settings.running.seed),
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
    return Vocabulary([seen[word] for word in chosen[: text.vocabulary_size]], text.language)
