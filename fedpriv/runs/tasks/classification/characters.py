"""A run's training and scored users of running text."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv.classification.characters import CharacterModel, CharacterUsers
from fedpriv.data.alphabet import Alphabet
from fedpriv.data.holdout import user_key
from fedpriv.data.prepare import prepare
from fedpriv.data.rows import NO_AUTHOR
from fedpriv.data.store import TokenStore
from fedpriv.errors import InputError, warn
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.store.run_store import RunStore
from fedpriv.runs.tasks.classification.data import ClassificationData
from fedpriv.runs.tasks.classification.overlap import Side, check_overlap
from fedpriv.runs.tasks.classification.sources import Sources, reading_test_data, run_sources
from fedpriv.runs.tasks.family import Inputs, OnRows
from fedpriv.runs.tasks.text.corpus import scored_users, training_users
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
    training = training_users(store, settings)
    scored, per_user = _scored(store, scored_users(store, settings), model, settings), True
    if test_sources is not None:
        with reading_test_data():
            test = read_characters(test_sources, model, None, on_rows)
        per_test_user = np.uint64(user_key(NO_AUTHOR)) not in test.keys
        own_keys = store.keys[training] if partitions is None else None
        check_overlap(run, Side(own_keys, store), Side(test.keys if per_test_user else None, test))
        if partitions is not None:  # test users of the same size as those who train
            count = round(partitions * test.lengths().sum() / store.lengths().sum())
            test, per_test_user = read_characters(test_sources, model, max(count, 1), on_rows), True
        if settings.holdout.score_on == "held-out":
            scored, per_user = _scored(test, np.arange(len(test)), model, settings), per_test_user
    text = settings.text
    task = model.task(model.users(store, training, text.tokens_per_user), scored, per_user=per_user)
    description = asdict(model) | {"least": text.min_tokens, "most": text.tokens_per_user}
    return ClassificationData(task, store.keys, "characters", description, store.folder)


def described_task(description: Mapping[str, Any], settings: Settings) -> Task:
    """Return the task that `describe_for_nodes` describes, from this machine's cache."""
    model, store = character_model(settings), TokenStore(Path(description["store"]))
    users = model.users(store, training_users(store, settings), settings.text.tokens_per_user)
    return model.task(users)


def _scored(
    store: TokenStore, users: NDArray[np.intp], model: CharacterModel, settings: Settings
) -> CharacterUsers:
    """Return the first of these users, who have about `eval_tokens` characters between them."""
    wanted = settings.text.eval_tokens
    each = max(wanted // min(max(len(users), 1), _FEWEST_SCORED), 1)
    enough = int(np.searchsorted(np.cumsum(np.minimum(store.lengths()[users], each)), wanted)) + 1
    return model.users(store, users[:enough], each)
