"""The next-word task and model that a run's settings describe."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any

from fedpriv.data.holdout import split_users
from fedpriv.data.prepare import prepare
from fedpriv.data.rows import ReadOptions
from fedpriv.data.store import TokenStore
from fedpriv.data.tokens import Vocabulary
from fedpriv.data.word_lists import load_words, public_vocabulary, read_vocabulary
from fedpriv.errors import InputError
from fedpriv.nextword.metrics import gather_test_set
from fedpriv.nextword.model import WordLSTM
from fedpriv.nextword.sequences import UserSequences
from fedpriv.nextword.shape import ModelShape
from fedpriv.nextword.task import NextWordTask
from fedpriv.runs.checkpoint import load_model
from fedpriv.runs.config import validate
from fedpriv.runs.folder import RunFolder
from fedpriv.runs.settings import Settings
from fedpriv.training.recipe import Trainer

_TEST_TOKENS_PER_USER = 1600  # fixed, so that runs with other limits are scored on the same words


def choose_vocabulary(settings: Settings) -> Vocabulary:
    """Return the vocabulary of a new run."""
    if settings.init is not None:
        return load_words(RunFolder(settings.init).vocabulary)
    if settings.vocabulary == "public":
        return public_vocabulary(settings.vocabulary_size)
    return read_vocabulary(Path(settings.vocabulary), settings.vocabulary_size)


def text_task(
    settings: Settings, data: Sequence[Any], vocabulary: Vocabulary, on_rows: Callable[[int], None]
) -> NextWordTask:
    """Prepare the data, and return the task on its training users."""
    options = ReadOptions(user_column=settings.user_column, text_column=settings.text_column)
    store = prepare(data, options, vocabulary, on_rows)
    return _task(store, _shape(settings, vocabulary), settings)


def describe_task(task: NextWordTask, settings: Settings) -> str:
    """Return what `described_trainer` needs on this machine. It includes no secret."""
    needed = settings.model_dump(include={"held_out", "min_tokens", "tokens_per_user", "backend"})
    return json.dumps([str(task.users.store.folder), asdict(task.shape), needed])


@lru_cache(maxsize=1)
def described_trainer(description: str) -> Trainer:
    """Return the trainer for a node that Flower started."""
    folder, shape, needed = json.loads(description)
    task = _task(TokenStore(Path(folder)), ModelShape(**shape), validate(needed))
    return task.trainer(task.model())


def load_text_model(folder: RunFolder) -> tuple[WordLSTM, Vocabulary]:
    """Return the next-word model that a run last saved."""
    manifest = folder.read_manifest()
    if manifest.own_task:
        raise InputError(f"{folder.path} trained your own Task; give a next-word model's run.")
    if manifest.resolved is None:
        raise InputError(f"{folder.path} has no model yet; continue the run with `resume`.")
    vocabulary = load_words(folder.vocabulary)
    model = WordLSTM(_shape(validate(manifest.settings), vocabulary))
    load_model(folder.model, model)
    return model.eval(), vocabulary


def _shape(settings: Settings, vocabulary: Vocabulary) -> ModelShape:
    return ModelShape(
        vocabulary=len(vocabulary),
        embedding=settings.embedding_size,
        state=settings.state_size,
        unroll=settings.unroll,
        input_scale=settings.input_scale,
    )


def _task(store: TokenStore, shape: ModelShape, settings: Settings) -> NextWordTask:
    training, held_out = split_users(store, settings.held_out, settings.min_tokens)
    if len(training) == 0:
        raise InputError(
            f"Of the {len(store):,} users, none both has {settings.min_tokens:,} tokens and is not "
            "held out. Lower `min_tokens` or `held_out`, or give more data."
        )
    users = UserSequences(store, training, settings.tokens_per_user, shape.unroll)
    test_users = UserSequences(store, held_out, _TEST_TOKENS_PER_USER, shape.unroll)
    test_set = gather_test_set(test_users, settings.eval_tokens)
    return NextWordTask(
        shape, users, test_set, backend=settings.backend, initialization=settings.initialization
    )
