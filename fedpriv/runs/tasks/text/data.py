"""A run's private, held-out and public users of text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fedpriv.data.holdout import is_public
from fedpriv.data.origin import ReadOptions
from fedpriv.data.prepare import prepare
from fedpriv.data.store import TokenStore
from fedpriv.data.vocabulary import Encoder
from fedpriv.errors import InputError
from fedpriv.nextword.metrics import count_top1, first_users
from fedpriv.nextword.sequences import UserSequences
from fedpriv.nextword.task import NextWordTask, Score
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.generated import read_batches
from fedpriv.runs.store.manifest import Manifest
from fedpriv.runs.store.public_ids import Keys
from fedpriv.runs.store.run_store import RunStore
from fedpriv.runs.tasks.family import OnRows, TaskData
from fedpriv.runs.tasks.public_users import PublicUsers
from fedpriv.runs.tasks.revisions import at_revisions, pinned
from fedpriv.runs.tasks.text.corpus import read_options, scored_users, training_users
from fedpriv.runs.tasks.text.models import TextModel
from fedpriv.runs.tasks.text.passages import PublicPassages, public_passages, scorer
from fedpriv.runs.tasks.text.soft_targets import with_soft_targets
from fedpriv.training.per_user import HeldOutUsers
from fedpriv.training.task import Task

_TEST_TOKENS_PER_USER = 1600  # fixed, so that runs with other limits are scored on the same words


def open_text(run: RunStore, model: TextModel, dataset: Any, on_rows: OnRows) -> "TextData":
    """Return the users of a run's data, or of the `dataset` that stands for them."""
    settings = run.settings
    sources = settings.reading.data if dataset is None else [dataset]
    sources = pinned(run, sources, settings.reading.dataset_config)
    public_sources = pinned(run, settings.public.public_data, None)
    encoder = model.settle_encoder(run, sources, on_rows)
    reader = TextReader(model, encoder, on_rows)
    if settings.teacher.teacher is not None and run.folder is not None:
        return _AllPublic(reader, reader.read_generated(run.folder))
    return reader.open(sources, public_sources, pretraining=run.manifest.pretraining)


@dataclass(frozen=True)
class TextReader:
    """Reads sources into the ids of one run's encoder."""

    model: TextModel
    encoder: Encoder
    on_rows: OnRows

    def read(self, sources: Sequence[Any], options: ReadOptions) -> TokenStore:
        """Return the words of each user of these sources."""
        return prepare(sources, options, self.encoder, self.on_rows)

    def read_public(
        self, sources: Sequence[Any], options: ReadOptions, score: Score | None = None
    ) -> PublicPassages:
        """Return all the text of these sources, which need no authors."""
        store = self.read(sources, replace(options, public=True))
        return public_passages(store, np.arange(len(store)), len(self.encoder), self.model, score)

    def read_generated(self, folder: RunFolder) -> PublicUsers:
        """Return the text that a run's teacher wrote, with each prompt as an author."""
        options = ReadOptions(user_column="user", text_column="text")
        batches = read_batches(folder.generated)
        plain = self.read_public([str(folder.generated)], options)
        return with_soft_targets(plain, batches, self.encoder)

    def open(
        self, sources: Sequence[Any], public_sources: Sequence[str], *, pretraining: bool
    ) -> "TextData":
        """Return a run's users. Pretraining takes `sources` as public, unless others are named."""
        settings = self.model.settings
        options = read_options(settings.reading)
        if pretraining and not settings.public.names_public:
            return _AllPublic(self, self.read_public(sources, options))
        return _Corpus(self, self.read(sources, options), public_sources)

    def protected_by(self, earlier: Manifest) -> Keys | None:
        """Return the private users of a simulation on text, by reading its data again."""
        if earlier.pretraining or earlier.on_devices or not earlier.uses("tokens_per_user"):
            return None
        settings = earlier.run_settings
        try:
            sources = at_revisions(settings.reading.data, earlier)
            store = prepare(sources, read_options(settings.reading), self.encoder)
            return np.union1d(store.keys[training_users(store, settings)], store.sources)
        except InputError:
            return None


class TextData(TaskData):
    """Users whose data are words."""

    def __init__(self, reader: TextReader) -> None:
        self._reader = reader

    def protected_by(self, earlier: Manifest) -> Keys | None:
        return self._reader.protected_by(earlier)

    def model_files(self) -> dict[str, bytes]:
        return self._reader.model.encoder_files(self._reader.encoder)


class _AllPublic(TextData):
    has_public_users = True

    def __init__(self, reader: TextReader, users: PublicUsers) -> None:
        super().__init__(reader)
        self._users = users

    def private_task(self) -> Task:
        raise InputError("All of this run's data are public, so it has no private users.")

    def public_users(self) -> PublicUsers:
        return self._users


class _Corpus(TextData):
    def __init__(
        self, reader: TextReader, store: TokenStore, public_sources: Sequence[str]
    ) -> None:
        super().__init__(reader)
        self._store, self._public_sources = store, public_sources
        self._model, self._vocabulary = reader.model, len(reader.encoder)
        public = reader.model.settings.public
        self._is_public = is_public(store, public.public_users)
        self.private_keys = np.concatenate([store.keys[~self._is_public], store.sources])
        self.has_public_users = public.names_public

    def private_task(self) -> Task:
        return private_text_task(self._store, self._vocabulary, self._model)

    def public_users(self) -> PublicUsers:
        if not self.has_public_users:
            raise InputError("There are no public data; give `public_data` or `public_users`.")
        settings = self._model.settings
        score = held_out_scorer(self._store, settings)
        if not self._public_sources:
            users = np.flatnonzero(self._is_public)
            return public_passages(self._store, users, self._vocabulary, self._model, score)
        reading = settings.reading
        options = ReadOptions(
            user_column=reading.user_column,
            text_column=reading.text_column,
            encoding=reading.encoding,
            skip_broken=reading.skip_broken,
            hints=True,
        )
        return self._reader.read_public(self._public_sources, options, score)

    def describe_for_nodes(self) -> Any:
        return {"store": str(self._store.folder), "vocabulary": self._vocabulary}

    def describe_for_devices(self) -> str:
        return self._model.describe_for_devices(self._reader.encoder)


def described_task(description: Mapping[str, Any], model: TextModel) -> NextWordTask:
    """Return the task that `describe_for_nodes` describes, from this machine's cache."""
    store = TokenStore(Path(description["store"]))
    return private_text_task(store, description["vocabulary"], model)


def private_text_task(store: TokenStore, vocabulary: int, model: TextModel) -> NextWordTask:
    """Return the task on a corpus's training users."""
    settings = model.settings
    lengths = (settings.text.tokens_per_user, settings.architecture.unroll)
    users = UserSequences(store, training_users(store, settings), *lengths)
    task = model.task(users, held_out_scorer(store, settings), vocabulary)
    task.held_out = held_out_users(store, settings)
    return task


def held_out_users(store: TokenStore, settings: Settings) -> HeldOutUsers:
    """Return the users of `held_out_scorer`'s test set, one by one."""
    sequences = scored_sequences(store, settings)
    scored = first_users(sequences, settings.text.eval_tokens)
    return HeldOutUsers(scored, count_top1, list(map(sequences.key, range(len(scored)))))


def held_out_scorer(store: TokenStore, settings: Settings) -> Score | None:
    """Return the evaluation on a corpus's held-out or validation users, if it has any."""
    return scorer(scored_sequences(store, settings), settings.text)


def scored_sequences(store: TokenStore, settings: Settings) -> UserSequences:
    # A small test set still draws on many users.
    each = min(_TEST_TOKENS_PER_USER, max(settings.text.eval_tokens // 40, 1))
    return UserSequences(store, scored_users(store, settings), each, settings.architecture.unroll)
