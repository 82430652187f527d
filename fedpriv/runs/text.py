"""The next-word task and model that a run's settings describe."""

import json
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from torch import nn

from fedpriv.accounting.ledger import Ledger
from fedpriv.accounting.ledger_file import Charge
from fedpriv.data.prepare import prepare
from fedpriv.data.store import TokenStore
from fedpriv.data.vocabulary import Encoder, Vocabulary
from fedpriv.data.word_lists import load_words, save_words
from fedpriv.errors import InputError
from fedpriv.nextword.metrics import evaluate, gather_test_set
from fedpriv.nextword.model import WordLSTM
from fedpriv.nextword.pretrained import CausalLM, Subwords
from fedpriv.nextword.sequences import UserSequences
from fedpriv.nextword.shape import ModelShape
from fedpriv.nextword.task import LstmTask, NextWordTask
from fedpriv.runs.checkpoint import load_model
from fedpriv.runs.config import validate
from fedpriv.runs.corpus import listed_vocabulary, read_options, training_users
from fedpriv.runs.folder import RunFolder
from fedpriv.runs.opening import OpenRun
from fedpriv.runs.private_vocabulary import find_vocabulary
from fedpriv.runs.settings import Settings, group
from fedpriv.training.recipe import Trainer

_TEST_TOKENS_PER_USER = 1600  # fixed, so that runs with other limits are scored on the same words
_NODE_SETTINGS = {
    *group("Model"),
    *("held_out", "validation", "min_tokens", "tokens_per_user", "backend", "device"),
}


def text_task(
    run: OpenRun, data: Sequence[Any], ledger: Ledger, on_rows: Callable[[int], None]
) -> tuple[NextWordTask, Encoder]:
    """Settle the vocabulary, prepare the data, and return the task on its training users."""
    settings, folder = run.settings, run.folder
    encoder: Encoder
    if settings.model is not None or (folder and (run.started or folder.vocabulary.exists())):
        encoder = _stored_encoder(settings, folder)
        if folder is not None and settings.init is None:
            _vocabulary_charges(folder, ledger)
    else:
        encoder = _new_vocabulary(run, data, ledger, on_rows)
        if folder is not None:
            save_words(folder.vocabulary, encoder)  # at once, since it may have been paid for
    store = prepare(data, read_options(settings), encoder, on_rows)
    return _task(store, len(encoder), settings), encoder


def describe_task(task: NextWordTask, encoder: Encoder, settings: Settings) -> str:
    """Return what `described_trainer` needs on this machine. It includes no secret."""
    needed = settings.model_dump(include=_NODE_SETTINGS)
    return json.dumps([str(task.users.store.folder), len(encoder), needed])


@lru_cache(maxsize=1)
def described_trainer(description: str) -> Trainer:
    """Return the trainer for a node that Flower started."""
    folder, vocabulary, needed = json.loads(description)
    settings = validate(needed)
    task = _task(TokenStore(Path(folder)), vocabulary, settings)
    return task.trainer(task.model(), settings.backend, settings.device)


def load_text_model(folder: RunFolder) -> tuple[nn.Module, Encoder, int]:
    """Return the next-word model that a run last saved, its encoder and its context length."""
    manifest = folder.read_manifest()
    if manifest.own_task:
        raise InputError(f"{folder.path} trained your own Task; give a next-word model's run.")
    if manifest.resolved is None:
        raise InputError(f"{folder.path} has no model yet; continue the run with `resume`.")
    settings = validate(manifest.settings)
    encoder = _stored_encoder(settings, folder)
    model = (
        WordLSTM(_shape(settings, len(encoder)))
        if settings.model is None
        else CausalLM(settings.model, settings.lora_rank, settings.unroll)
    )
    load_model(folder.model, model)
    return model.eval(), encoder, settings.unroll


def _new_vocabulary(
    run: OpenRun, data: Sequence[Any], ledger: Ledger, on_rows: Callable[[int], None]
) -> Vocabulary:
    settings = run.settings
    if settings.init is not None:
        return load_words(RunFolder(settings.init).vocabulary, settings.language)
    if settings.vocabulary == "private":
        return find_vocabulary(settings, data, partial(ledger.charge, run=run.manifest.id), on_rows)
    vocabulary = listed_vocabulary(settings)
    path = Path(settings.vocabulary).resolve()
    if (source := RunFolder(path.parent)).vocabulary == path and source.manifest.exists():
        # Another run's words bring along what was paid to find them.
        ledger.include(_vocabulary_charges(source, source.existing_ledger(source.known_charges())))
    return vocabulary


def _vocabulary_charges(folder: RunFolder, ledger: Ledger) -> list[Charge]:
    """Return what was paid for a run's words, refusing a ledger that has lost it."""
    charges = [charge for charge in ledger if charge.release.kind == "vocabulary"]
    if not charges and folder.read_manifest().settings["vocabulary"] == "private":
        raise InputError(f"{folder.ledger} lacks the private vocabulary's charge; restore a copy.")
    return charges


def _stored_encoder(settings: Settings, folder: RunFolder | None) -> Encoder:
    if settings.model is None and folder is not None:
        return load_words(folder.vocabulary, settings.language)
    return Subwords(str(settings.model))


def _shape(settings: Settings, vocabulary: int) -> ModelShape:
    return ModelShape(
        vocabulary=vocabulary,
        embedding=settings.embedding_size,
        state=settings.state_size,
        unroll=settings.unroll,
        input_scale=settings.input_scale,
    )


def _task(store: TokenStore, vocabulary: int, settings: Settings) -> NextWordTask:
    training, held_out = training_users(store, settings)
    users = UserSequences(store, training, settings.tokens_per_user, settings.unroll)
    # A small test set still draws on many users.
    each = min(_TEST_TOKENS_PER_USER, max(settings.eval_tokens // 40, 1))
    test_users = UserSequences(store, held_out, each, settings.unroll)
    test_set = gather_test_set(test_users, settings.eval_tokens)
    score = test_set and partial(evaluate, test_set=test_set, head_words=settings.head_words)
    if settings.model is not None:
        model = partial(CausalLM, settings.model, settings.lora_rank, settings.unroll)
        return NextWordTask(model, users, score)
    shape = _shape(settings, vocabulary)
    return LstmTask(shape, settings.initialization, users, score)
