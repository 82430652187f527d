"""Finding the users that an analysis of a next-word run measures on."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedpriv.data.origin import ReadOptions
from fedpriv.errors import InputError
from fedpriv.runs.config.groups import ReadingSettings
from fedpriv.runs.store.ancestry import lineage
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.public_ids import NO_KEYS
from fedpriv.runs.tasks.family import AnalysisUsers, OnRows
from fedpriv.runs.tasks.public_users import Entries, PublicUsers
from fedpriv.runs.tasks.revisions import at_revisions
from fedpriv.runs.tasks.text.data import TextReader
from fedpriv.runs.tasks.text.models import TextModel
from fedpriv.training.task import Task

_COLUMNS = {"user_column", "text_column"}


def users_to_analyze(
    folder: RunFolder,
    model: TextModel,
    given: Mapping[str, Any],
    on_rows: OnRows,
    *,
    nonprivate: bool,
) -> AnalysisUsers:
    """Return the users of the `given` data, or else the run's own public or private ones."""
    settings, manifest = model.settings, folder.read_manifest()
    reader = TextReader(model, model.stored_encoder(folder), on_rows)
    sources = at_revisions(settings.reading.data, manifest)
    protected = {
        run.id: keys
        for run in lineage([folder.path])
        if (keys := reader.protected_by(run)) is not None
    }
    private = None
    if settings.public.names_public or manifest.id in protected:
        with suppress(InputError):  # a pretraining run may have left no user private
            private = reader.open(sources, [], pretraining=False).private_task()
    count = None if private is None else len(private.data)
    users: PublicUsers
    if "data" in given:
        reading = {name: given[name] for name in given.keys() & ReadingSettings.names() - {"data"}}
        if not reading.keys() & _COLUMNS:
            reading |= settings.flat(_COLUMNS) | {"hints": True}
        users = reader.read_public(given["data"], ReadOptions(**reading))
    elif nonprivate and private is not None:
        owners = np.arange(len(private.data))
        return AnalysisUsers(_Whole(owners=owners, keys=NO_KEYS, named=True, task=private), count)
    elif settings.teacher.teacher is not None:
        users = reader.read_generated(folder)
    elif settings.public.names_public or manifest.pretraining:
        public = at_revisions(settings.public.public_data, manifest)
        users = reader.open(sources, public, pretraining=manifest.pretraining).public_users()
    else:
        raise InputError("This run has no public data; name some public text with `data`.")
    overlaps = any(np.isin(keys, users.keys).any() for keys in protected.values())
    return AnalysisUsers(users, count, overlaps, manifest.pretraining or manifest.id in protected)


@dataclass(frozen=True, kw_only=True)
class _Whole(PublicUsers):
    """A run's private users. An analysis only ever selects all of them."""

    task: Task

    def select(self, entries: Entries) -> Task:
        return self.task
