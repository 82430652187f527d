"""Finding the users that an analysis of a run measures on."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedpriv.data.origin import ReadOptions
from fedpriv.data.prepare import prepare
from fedpriv.errors import InputError
from fedpriv.nextword.task import NextWordTask
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.output.progress import Display
from fedpriv.runs.public.earlier_runs import protected_users
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.public_ids import NO_KEYS
from fedpriv.runs.tasks.own_task import load_task
from fedpriv.runs.tasks.public_users import PublicUsers, task_users
from fedpriv.runs.tasks.text.corpus import read_options
from fedpriv.runs.tasks.text.data import read_public, task_sides, text_sides
from fedpriv.runs.tasks.text.task import private_task, stored_encoder

_COLUMNS = {"user_column", "text_column"}
_READING = {"data", *_COLUMNS, "format", "encoding", "skip_broken", "split", "dataset_config"}


@dataclass(frozen=True)
class Found:
    """The users, and how they relate to the run's private ones."""

    users: PublicUsers
    private_users: int | None
    overlaps: bool = False
    checked: bool = True  # against the run's own private users


def of_task(
    folder: RunFolder, settings: Settings, given: Mapping[str, Any], *, nonprivate: bool
) -> Found:
    """Return the public users of the run's task, or with `nonprivate` its private ones."""
    if given.keys() & _READING:
        raise InputError("This run trained your own Task; give it Task(public=...), not `data`.")
    if (reference := given.get("task", settings.task)) is None:
        raise InputError(f"{folder.path} trained a Task from Python; name it with `task`.")
    task = load_task(reference)
    users = task_users(task, task.data) if nonprivate else task_sides(task).require_public()
    return Found(users, len(task.data), checked=reference == settings.task)


def of_text(
    folder: RunFolder,
    settings: Settings,
    given: Mapping[str, Any],
    display: Display,
    *,
    nonprivate: bool,
) -> Found:
    """Return the users of the `given` data, or else the run's own public or private ones."""
    if "task" in given:
        raise InputError(f"{folder.path} trained a next-word model; leave out `task`.")
    encoder, manifest = stored_encoder(settings, folder), folder.read_manifest()
    pretraining = manifest.pretraining
    protected, private = protected_users([folder.path], encoder), None
    if settings.names_public or manifest.id in protected:
        with suppress(InputError):  # a pretraining run may have left no user private
            store = prepare(settings.data, read_options(settings), encoder, display.rows_read)
            private = private_task(store, len(encoder), settings)
    count = None if private is None else len(private.data)
    if "data" in given:
        reading = {name: given[name] for name in (given.keys() & _READING) - {"data"}}
        if not reading.keys() & _COLUMNS:
            reading |= settings.model_dump(include=_COLUMNS) | {"hints": True}
        users = read_public(given["data"], ReadOptions(**reading), encoder, settings, display)
    elif nonprivate and private is not None:
        return Found(_own_users(private), count)
    elif settings.names_public or pretraining:
        sides = text_sides(settings, settings.data, encoder, display, pretraining=pretraining)
        users = sides.require_public()
    else:
        raise InputError("This run has no public data; name some public text with `data`.")
    overlaps = any(np.isin(keys, users.keys).any() for keys in protected.values())
    return Found(users, count, overlaps, checked=pretraining or manifest.id in protected)


def _own_users(task: NextWordTask) -> PublicUsers:
    return PublicUsers(
        owners=np.arange(len(task.data)), keys=NO_KEYS, named=True, select=lambda _: task
    )
