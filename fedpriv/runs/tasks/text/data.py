"""A run's private and public users."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedpriv.accounting.ledger import Ledger
from fedpriv.data.holdout import is_public
from fedpriv.data.hub import is_remote
from fedpriv.data.origin import ReadOptions
from fedpriv.data.prepare import pin, prepare
from fedpriv.data.vocabulary import Encoder
from fedpriv.errors import InputError
from fedpriv.nextword.task import Score
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.opening import OpenRun
from fedpriv.runs.output.progress import Display
from fedpriv.runs.store.public_ids import NO_KEYS, Keys, id_keys
from fedpriv.runs.tasks.own_task import load_task
from fedpriv.runs.tasks.public_users import PublicUsers, public_passages, task_users
from fedpriv.runs.tasks.text.corpus import read_options
from fedpriv.runs.tasks.text.task import held_out_scorer, private_task, settle_encoder
from fedpriv.training.task import Task


@dataclass(frozen=True, kw_only=True)
class Sides:
    """Each side is built only when it is asked for."""

    private: Callable[[], Task]
    private_keys: Keys  # of everyone who is not public, whether they train or are scored on
    public: Callable[[], PublicUsers] | None
    encoder: Encoder | None = None

    def require_public(self) -> PublicUsers:
        """Return the public users, or say how to give some."""
        if self.public is not None:
            return self.public()
        if self.encoder is None:
            raise InputError("The task has no public users; give it some with Task(public=...).")
        raise InputError("There are no public data; give `public_data` or `public_users`.")


def open_sides(
    run: OpenRun, task: Task | None, data: Sequence[Any], ledger: Ledger, display: Display
) -> Sides:
    """Return the users of `task`, of the task that the settings name, or of the text in `data`."""
    settings = run.settings
    if task is None and settings.task is not None:
        task = load_task(settings.task)
    if task is not None:
        return task_sides(task)
    display.stage("Preparing the data")
    data = _pinned(run, data, settings.dataset_config)
    settings = settings.model_copy(update={"public_data": _pinned(run, settings.public_data)})
    encoder = settle_encoder(run, data, ledger, display.rows_read)
    return text_sides(settings, data, encoder, display, pretraining=run.manifest.pretraining)


def _pinned(run: OpenRun, data: Sequence[Any], config: str | None = None) -> list[Any]:
    """Return the sources with the Hub's at fixed commits, which the run records and resumes on."""
    revisions = run.manifest.revisions
    for name in filter(is_remote, data):
        revisions[name] = revisions.get(name) or pin(name, config)
    return [revisions[item] if is_remote(item) else item for item in data]


def task_sides(task: Task) -> Sides:
    """Return the users of someone's own task."""
    if not isinstance(task, Task):
        raise InputError(f"The task is a {type(task).__name__}; build a fedpriv.Task.")
    public = task.public
    return Sides(
        private=lambda: task,
        private_keys=id_keys(task.data),
        public=None if public is None else lambda: task_users(task, public),
    )


def text_sides(
    settings: Settings,
    data: Sequence[Any],
    encoder: Encoder,
    display: Display,
    *,
    pretraining: bool,
) -> Sides:
    """Return the users of text. Pretraining takes `data` as public, unless others are named so."""
    if pretraining and not settings.names_public:
        public = read_public(data, read_options(settings), encoder, settings, display)
        return Sides(
            private=public.everyone, private_keys=NO_KEYS, public=lambda: public, encoder=encoder
        )
    store = prepare(data, read_options(settings), encoder, display.rows_read)
    share = is_public(store, settings.public_users)

    def public_side() -> PublicUsers:
        score = held_out_scorer(store, settings)
        if not settings.public_data:
            return public_passages(store, np.flatnonzero(share), len(encoder), settings, score)
        shared = {"user_column", "text_column", "encoding", "skip_broken"}
        options = ReadOptions(**settings.model_dump(include=shared), hints=True)
        return read_public(settings.public_data, options, encoder, settings, display, score)

    return Sides(
        private=lambda: private_task(store, len(encoder), settings),
        private_keys=np.concatenate([store.keys[~share], store.sources]),
        public=public_side if settings.names_public else None,
        encoder=encoder,
    )


def read_public(
    paths: Sequence[str],
    options: ReadOptions,
    encoder: Encoder,
    settings: Settings,
    display: Display,
    score: Score | None = None,
) -> PublicUsers:
    """Return all the text of these sources, which need no authors."""
    store = prepare(paths, replace(options, public=True), encoder, display.rows_read)
    return public_passages(store, np.arange(len(store)), len(encoder), settings, score)
