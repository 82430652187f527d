"""Keeping a run on the commits at which it first read its data sets from the Hub."""

from collections.abc import Sequence
from typing import Any

from fedpriv.data.hub import is_remote
from fedpriv.data.prepare import pin
from fedpriv.runs.store.manifest import Manifest
from fedpriv.runs.store.run_store import RunStore


def pinned(run: RunStore, sources: Sequence[Any], config: str | None) -> list[Any]:
    """Return the sources with the Hub's at fixed commits, which the run records and resumes on."""
    for name in filter(is_remote, sources):
        if name not in run.manifest.revisions:
            run.record(revisions=run.manifest.revisions | {name: pin(name, config)})
    return at_revisions(sources, run.manifest)


def at_revisions(sources: Sequence[Any], manifest: Manifest) -> list[Any]:
    """Return the sources with the Hub's at the commits that a run has recorded."""
    return [manifest.revisions.get(item, item) if is_remote(item) else item for item in sources]
