"""The next-word task and model that a run's settings describe."""

import json
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from torch import nn

from fedpriv.accounting.charge import Charge
from fedpriv.accounting.ledger import Ledger
from fedpriv.data.store import TokenStore
from fedpriv.data.vocabulary import Encoder, Vocabulary
from fedpriv.data.word_lists import load_words, save_words
from fedpriv.durable import reserved_space
from fedpriv.errors import InputError
from fedpriv.nextword.metrics import evaluate, gather_test_set
from fedpriv.nextword.model import WordLSTM
from fedpriv.nextword.pretrained import CausalLM, Subwords
from fedpriv.nextword.sequences import UserSequences
from fedpriv.nextword.shape import ModelShape
from fedpriv.nextword.task import LstmTask, NextWordTask, Score
from fedpriv.runs.config.layers import validate
from fedpriv.runs.config.settings import Settings, group
from fedpriv.runs.opening import OpenRun
from fedpriv.runs.store.checkpoint import load_model
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.scope import charges_to_import, scope_of
from fedpriv.runs.tasks.text.corpus import listed_vocabulary, scored_users, training_users
from fedpriv.runs.tasks.text.private_vocabulary import find_vocabulary
from fedpriv.training.recipe import Trainer

_TEST_TOKENS_PER_USER = 1600  # fixed, so that runs with other limits are scored on the same words
_VOCABULARY_BYTES = 2**19  # room for 50,000 words
_NODE_SETTINGS = {
    *group("Model"),
    *("held_out", "validation", "public_users", "min_tokens", "tokens_per_user"),
    *("backend", "device"),
}


def settle_encoder(
    run: OpenRun, data: Sequence[Any], ledger: Ledger, on_rows: Callable[[int], None]
) -> Encoder:
    """Return the run's vocabulary or tokeniser, finding and paying for a private one."""
    settings, folder = run.settings, run.folder
    encoder: Encoder
    if settings.model is not None or (folder and (run.started or folder.vocabulary.exists())):
        encoder = stored_encoder(settings, folder)
        if folder is not None and settings.init is None:
            _vocabulary_charges(folder, ledger)
    else:
        encoder = _new_vocabulary(run, data, ledger, on_rows)
        if folder is not None:
            save_words(folder.vocabulary, encoder)  # at once, since it may have been paid for
    return encoder


def describe_task(task: NextWordTask, encoder: Encoder, settings: Settings) -> str:
    """Return what `described_trainer` needs on this machine. It includes no secret."""
    needed = settings.model_dump(include=_NODE_SETTINGS)
    return json.dumps([str(task.users.store.folder), len(encoder), needed])


@lru_cache(maxsize=1)
def described_trainer(description: str) -> Trainer:
    """Return the trainer for a node that Flower started."""
    folder, vocabulary, needed = json.loads(description)
    settings = validate(needed)
    task = private_task(TokenStore(Path(folder)), vocabulary, settings)
    return task.trainer(task.model(), settings.backend, settings.device)


def load_text_model(folder: RunFolder) -> tuple[nn.Module, Encoder, int]:
    """Return the next-word model that a run last saved, its encoder and its context length."""
    manifest = folder.read_manifest()
    if manifest.own_task:
        raise InputError(f"{folder.path} trained your own Task; give a next-word model's run.")
    if manifest.resolved is None:
        raise InputError(f"{folder.path} has no model yet; continue the run with `resume`.")
    settings = validate(manifest.settings)
    encoder = stored_encoder(settings, folder)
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
        scope = scope_of(run.manifest, diagnostics=False)
        charge = partial(ledger.charge, run=run.manifest.id, scope=scope)
        with reserved_space(run.folder.path if run.folder else None, _VOCABULARY_BYTES):
            return find_vocabulary(settings, data, charge, on_rows)
    vocabulary = listed_vocabulary(settings)
    path = Path(settings.vocabulary).resolve()
    if (source := RunFolder(path.parent)).vocabulary == path and source.manifest.exists():
        # Another run's words bring along what was paid to find them.
        paid = charges_to_import(source, source.known_charges())
        ledger.include(_vocabulary_charges(source, paid))
    return vocabulary


def _vocabulary_charges(folder: RunFolder, ledger: Iterable[Charge]) -> list[Charge]:
    """Return what was paid for a run's words, refusing a ledger that has lost it."""
    charges = [charge for charge in ledger if charge.release.kind == "vocabulary"]
    if not charges and folder.read_manifest().settings["vocabulary"] == "private":
        raise InputError(f"{folder.ledger} lacks the private vocabulary's charge; restore a copy.")
    return charges


def stored_encoder(settings: Settings, folder: RunFolder | None) -> Encoder:
    """Return the vocabulary in a run's folder, or its pretrained model's tokeniser."""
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


def private_task(store: TokenStore, vocabulary: int, settings: Settings) -> NextWordTask:
    """Return the task on a corpus's training users."""
    training = training_users(store, settings)
    users = UserSequences(store, training, settings.tokens_per_user, settings.unroll)
    return next_word_task(users, held_out_scorer(store, settings), vocabulary, settings)


def held_out_scorer(store: TokenStore, settings: Settings) -> Score | None:
    """Return the evaluation on a corpus's held-out or validation users, if it has any."""
    # A small test set still draws on many users.
    each = min(_TEST_TOKENS_PER_USER, max(settings.eval_tokens // 40, 1))
    users = UserSequences(store, scored_users(store, settings), each, settings.unroll)
    return scorer(users, settings)


def scorer(users: UserSequences, settings: Settings) -> Score | None:
    """Return the evaluation on the first of these users."""
    test_set = gather_test_set(users, settings.eval_tokens)
    return test_set and partial(evaluate, test_set=test_set, head_words=settings.head_words)


def next_word_task(
    users: UserSequences, score: Score | None, vocabulary: int, settings: Settings
) -> NextWordTask:
    """Return the settings' model on these users."""
    if settings.model is not None:
        model = partial(CausalLM, settings.model, settings.lora_rank, settings.unroll)
        return NextWordTask(model, users, score)
    return LstmTask(_shape(settings, vocabulary), settings.initialization, users, score)
