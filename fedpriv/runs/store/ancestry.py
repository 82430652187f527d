"""The earlier runs that a model builds on, through `init` or a basis."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fedpriv.errors import InputError
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.store.basis import read_provenance
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.manifest import Manifest


def origins(settings: Settings) -> list[Path]:
    """Return the folders of the runs that these settings build on directly."""
    folders = [] if settings.start.init is None else [Path(settings.start.init)]
    if settings.public.basis is not None:
        with suppress(InputError):
            folders.append(Path(read_provenance(Path(settings.public.basis)).run))
    return folders


def lineage(folders: Iterable[Path]) -> list[Manifest]:
    """Return these runs and all those before them, as far as their folders can still be read."""
    found, waiting, seen = [], list(folders), set()
    while waiting:
        path = waiting.pop()
        if path in seen:
            continue
        seen.add(path)
        with suppress(InputError):
            manifest = RunFolder(path).read_manifest()
            waiting += origins(manifest.run_settings)
            found.append(manifest)
    return found
