"""The private users of the earlier runs that a model builds on.

No folder lists them, so they are read from those runs' data, which works for simulations on text.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from fedpriv.accounting.ledger import Ledger
from fedpriv.data.prepare import prepare
from fedpriv.data.vocabulary import Encoder
from fedpriv.errors import InputError
from fedpriv.runs.config.layers import validate
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.opening import OpenRun
from fedpriv.runs.public.basis import read_provenance
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.public_ids import Keys, require_apart
from fedpriv.runs.tasks.text.corpus import read_options, training_users


def protected_users(folders: Iterable[Path], encoder: Encoder) -> dict[str, Keys]:
    """Return the keys of each of these runs and of those before them, by id, where they can be."""
    found, waiting, seen = {}, list(folders), set()
    while waiting:
        if (path := waiting.pop()) in seen:
            continue
        seen.add(path)
        with suppress(InputError):
            manifest = RunFolder(path).read_manifest()
            settings = validate(manifest.settings)
            waiting += _origins(settings)
            if not (manifest.pretraining or manifest.on_devices or manifest.own_task):
                store = prepare(settings.data, read_options(settings), encoder)
                users = store.keys[training_users(store, settings)]
                found[manifest.id] = np.union1d(users, store.sources)
    return found


def check_earlier_runs(
    run: OpenRun, charged: Iterable[Ledger], encoder: Encoder | None, public: Keys
) -> set[str]:
    """Refuse public users whom these charges protect, and return a caveat if some are unknown."""
    earlier = {charge.run for ledger in charged for charge in ledger} - {run.manifest.id}
    if earlier and encoder is not None:
        found = protected_users(_origins(run.settings), encoder)
        for name in earlier & found.keys():
            require_apart(found[name], public)
        earlier -= found.keys()
    return {"unnamed-public"} if earlier else set()


def _origins(settings: Settings) -> list[Path]:
    origins = [] if settings.init is None else [Path(settings.init)]
    if settings.basis is not None:
        with suppress(InputError):
            origins.append(Path(read_provenance(Path(settings.basis)).run))
    return origins
