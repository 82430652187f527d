"""Opening a run: settling its settings and claiming its folder, before anything heavy loads."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedpriv.errors import InputError
from fedpriv.runs.config.layers import complete, validate
from fedpriv.runs.config.settings import INHERITED, NOISE_SETTINGS, TRANSIENT, Settings
from fedpriv.runs.store.folder import Manifest, RunFolder
from fedpriv.runs.store.moves import is_plainly_moved, moved_paths

# Nobody expects these to carry over to a run that starts from another.
_OF_ONE_RUN = {
    *NOISE_SETTINGS,
    *("init_round", "rounds", "schedule", "seed", "snapshot_every", "ledger_cap"),
    *("public_rounds", "public_patience", "initialization"),
}


@dataclass(frozen=True)
class OpenRun:
    """A run's settings and description, with its folder unless it writes no files."""

    settings: Settings
    manifest: Manifest
    folder: RunFolder | None
    reverted: tuple[str, ...] = ()  # settings of the run that `init` names, now back at a default
    moved: bool = False  # its settings have new paths, which the folder does not have yet

    @property
    def started(self) -> RunFolder | None:
        """The folder, if it holds a state to continue from."""
        return None if self.manifest.resolved is None else self.folder

    @property
    def finished(self) -> bool:
        """Whether its summary is written."""
        return self.folder is not None and self.folder.summary.exists()

    def store_new_paths(self) -> None:
        """Keep the paths of a run that has moved. Call this once they have proved right."""
        if self.moved and self.folder is not None:
            self.folder.write_manifest(self.manifest)


@contextmanager
def open_run(
    given: Mapping[str, Any], *, own_task: bool, pretraining: bool = False
) -> Iterator[OpenRun]:
    """Hold the run's folder for the block. A new run that fails before it starts leaves none."""
    out, resume = given.get("out"), given.get("resume", False)
    if resume and (out is None or not Path(out).is_dir()):
        where = "" if out is None else f": {out} is not a folder"
        raise InputError(f"`resume` needs the run's folder as `out`{where}.")
    if out is None:
        yield _new_run(given, own_task, pretraining, None)
        return
    folder = RunFolder(out)
    existed = folder.path.exists()
    if not resume:
        folder.require_unused()  # before claiming, which would leave a lock file in it
    elif folder.is_empty() and not own_task and is_bare(given):
        raise InputError(
            f"Nothing to resume: {out} is empty. Give the folder of an earlier run as `out`, or "
            "the settings of a new one."
        )
    with folder.claimed():
        if resume and not folder.is_empty():
            yield _resumed_run(given, own_task, pretraining, folder)
            return
        folder.require_unused()
        run = None
        try:
            run = _new_run(given, own_task, pretraining, folder)
            folder.write_manifest(run.manifest)
            yield run
        except Exception as error:
            has_trained = run is not None and (run.started or folder.public_phase.exists())
            if run is None or not (has_trained or folder.has_charged(run.manifest.id)):
                folder.discard(keep_folder=existed)
            elif isinstance(error, InputError) and not has_trained and folder.vocabulary.exists():
                raise InputError(
                    f"{error} The private vocabulary stays charged; to reuse it for free, give "
                    f"{folder.vocabulary} as `vocabulary`."
                ) from None
            raise


def is_bare(given: Mapping[str, Any]) -> bool:
    """Say whether the settings say only how to run, and nothing of what."""
    return given.keys() <= TRANSIENT


def _new_run(
    given: Mapping[str, Any], own_task: bool, pretraining: bool, folder: RunFolder | None
) -> OpenRun:
    own_task, counted = own_task or "task" in given, set()
    caveats, after_public, earlier = [], False, {}
    if "init" in given:
        parent = _manifest(RunFolder(given["init"]), own_task)
        counted.update(parent.counted)
        caveats, after_public = parent.caveats, "public" in parent.caveats
        earlier = {} if parent.pretraining else parent.settings
        has_used_them = own_task  # its public users, as against new ones
        if not own_task:
            inherited = _inherited(parent, given)
            has_used_them = bool(inherited.get("public_users")) and "public_data" not in given
            if name := _first_change(given, inherited):
                raise InputError(
                    f"`{name}` is {inherited[name]!r} in the run that `init` names; leave it out."
                )
            given = {**given, **inherited}
        if has_used_them and not pretraining and "public_patience" not in given:
            given = {"public_rounds": 0, **given}
    settings = complete(given, own_task=own_task, after_public=after_public)
    if folder is None and settings.snapshot_every is not None:
        raise InputError("`snapshot_every` writes into the run folder; give `out`.")
    if settings.users is None and not pretraining:
        counted.add("users")
    if settings.weight_cap is not None and settings.total_weight is None and not pretraining:
        counted.add("total_weight")
    manifest = Manifest(
        settings.model_dump(exclude=TRANSIENT),
        own_task,
        counted=sorted(counted),
        pretraining=pretraining,
        caveats=caveats,
    )
    reverted = tuple(
        name
        for name in Settings.model_fields
        if name in earlier.keys() - given.keys() - _OF_ONE_RUN
        and earlier[name] != manifest.settings[name]
    )
    return OpenRun(settings, manifest, folder, reverted)


def _inherited(parent: Manifest, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that a run must share with the one that it starts from."""
    paths = {name: given[name] for name in ("data", "vocabulary", "model") if name in given}
    settings = validate(parent.settings | moved_paths(parent.settings, paths, is_plainly_moved))
    names, data = set(INHERITED), given.get("data", [])
    all_public = parent.pretraining and not settings.names_public
    if all_public and settings.init is None:  # no private user has trained, or been scored on
        names -= {"held_out", "validation"}
    if not all_public and (data == settings.data or set(data) & set(settings.data)):
        names |= {"user_column", "public_users"}  # who is one user, and who is protected
    return settings.model_dump(include=names)


def _resumed_run(
    given: Mapping[str, Any], own_task: bool, pretraining: bool, folder: RunFolder
) -> OpenRun:
    manifest = _manifest(folder, own_task or folder.read_manifest().settings["task"] is not None)
    if manifest.pretraining != pretraining:
        command = "pretrain" if manifest.pretraining else "simulate"
        raise InputError(f"{folder.path} is a run of 'fedpriv {command}'; continue it with that.")
    moved = moved_paths(manifest.settings, given)
    manifest.settings |= moved
    stored = validate(manifest.settings).model_dump(exclude=TRANSIENT)
    resolved = manifest.resolved or {}
    if name := _first_change(given, stored | resolved):
        was = (stored | resolved)[name]
        raise InputError(
            f"`{name}` was {'not set' if was is None else repr(was)} in this run, and cannot "
            "change on `resume`. Leave it out, or start a new run from this model with `init`."
        )
    transient = {name: value for name, value in given.items() if name in TRANSIENT}
    return OpenRun(validate(stored | transient), manifest, folder, moved=bool(moved))


def _manifest(folder: RunFolder, own_task: bool) -> Manifest:
    manifest = folder.read_manifest()
    if manifest.own_task != own_task:
        kind = (
            "your own Task; pass it again"
            if manifest.own_task
            else "a next-word model; pass no Task"
        )
        raise InputError(f"{folder.path} trained {kind}.")
    return manifest


def _first_change(given: Mapping[str, Any], fixed: Mapping[str, Any]) -> str | None:
    return next((name for name in given if fixed.get(name, given[name]) != given[name]), None)
