"""A run's training and scored users of running text."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv.classification.characters import CharacterModel, CharacterUsers
from fedpriv.data.alphabet import Alphabet
from fedpriv.data.prepare import prepare
from fedpriv.data.spellings import Spellings
from fedpriv.data.store import TokenStore
from fedpriv.errors import InputError, warn
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.store.run_store import RunStore
from fedpriv.runs.tasks.classification.data import ClassificationData
from fedpriv.runs.tasks.classification.overlap import Side, check_test_data, training_side
from fedpriv.runs.tasks.classification.sources import (
    Sources,
    reading_test_data,
    run_sources,
    training_sources,
)
from fedpriv.runs.tasks.family import Inputs, OnRows
from fedpriv.runs.tasks.survey import Survey
from fedpriv.runs.tasks.text.corpus import scored_users, survey, training_users
from fedpriv.training.task import Task

_FEWEST_SCORED = 40  # even a small test set draws on so many users, if there are as many


def character_model(settings: Settings) -> CharacterModel:
    """Return the model that the settings describe. Nothing in it comes from the data."""
    architecture = settings.architecture
    return CharacterModel(
        alphabet=Alphabet(architecture.alphabet).characters,
        embedding_size=architecture.embedding_size,
        state_size=architecture.state_size,
        unroll=architecture.unroll,
    )


def read_characters(
    sources: Sources, model: CharacterModel, partitions: int | None, on_rows: OnRows
) -> TokenStore:
    """Return the running text of each author, or of so many made-up users."""
    options = replace(sources.options, running_text=True, partitions=partitions)
    return prepare(sources.items, options, model.encoder, on_rows)


def open_characters(run: RunStore, inputs: Inputs, on_rows: OnRows) -> ClassificationData:
    """Return a run's users."""
    settings, (sources, test_sources) = run.settings, run_sources(run, inputs)
    model, partitions = character_model(settings), settings.benchmark.partitions
    store = read_characters(sources, model, partitions, on_rows)
    if partitions is not None and len(store) < partitions:
        raise InputError(
            f"`partitions` is {partitions:,}, but the text is enough for only {len(store):,} "
            "users; lower it."
        )
    if store.count_unknown() > store.lengths().sum() / 2:
        warn("Most characters are not in the `alphabet`; give one that suits the language.")
    scored = _scored(store, scored_users(store, settings), model, settings)
    if test_sources is not None:
        with reading_test_data():
            test = read_characters(test_sources, model, None, on_rows)
        tested = Side(ids=Spellings.load(test.folder), sources=test.sources)

        def trained_in(earlier: Settings, part: Sources) -> Side:
            made_up = earlier.benchmark.partitions
            return _side(read_characters(part, model, made_up, on_rows), earlier)

        check_test_data(run, _side(store, settings), tested, trained_in)
        if partitions is not None:  # test users of the same size as those who train
            count = round(partitions * test.lengths().sum() / store.lengths().sum())
            test = read_characters(test_sources, model, max(count, 1), on_rows)
        if settings.holdout.score_on == "held-out":
            scored = _scored(test, np.arange(len(test)), model, settings)
    text = settings.text
    training = model.users(store, training_users(store, settings), text.tokens_per_user)
    return ClassificationData(
        run=run,
        task=model.task(training, scored),
        model=asdict(model) | {"least": text.min_tokens, "most": text.tokens_per_user},
        store=store.folder,
        scored_ids=Spellings.load(scored.store.folder).among(scored.keys),
    )


def described_task(description: Mapping[str, Any], settings: Settings) -> Task:
    """Return the task that `describe_for_nodes` describes, from this machine's cache."""
    model, store = character_model(settings), TokenStore(Path(description["store"]))
    users = model.users(store, training_users(store, settings), settings.text.tokens_per_user)
    return model.task(users)


def survey_characters(settings: Settings, on_rows: OnRows) -> Survey:
    """Return exact facts about the training text, in which a token is a character."""
    model, sources = character_model(settings), training_sources(settings, settings.reading.data)
    store = read_characters(sources, model, settings.benchmark.partitions, on_rows)
    known = f"the alphabet of {len(model.alphabet):,} characters"
    return survey(store, settings, known, "Most characters are unknown: check --alphabet.")


def _side(store: TokenStore, settings: Settings) -> Side:
    return training_side(store, store.keys[training_users(store, settings)], settings)


def _scored(
    store: TokenStore, users: NDArray[np.intp], model: CharacterModel, settings: Settings
) -> CharacterUsers:
    """Return the first of these users, who have about `eval_tokens` characters between them."""
    wanted = settings.text.eval_tokens
    each = max(wanted // min(max(len(users), 1), _FEWEST_SCORED), 1)
    enough = int(np.searchsorted(np.cumsum(np.minimum(store.lengths()[users], each)), wanted)) + 1
    return model.users(store, users[:enough], each)
