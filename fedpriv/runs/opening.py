"""Opening a run: settling its settings and claiming its folder, before anything heavy loads."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedpriv.errors import InputError
from fedpriv.runs.config.fields import Trait
from fedpriv.runs.config.groups import PrivacySettings
from fedpriv.runs.config.settings import STORED, TRANSIENT, Settings, names_with
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.manifest import Distillation, Manifest
from fedpriv.runs.store.moves import is_plainly_moved, moved_paths
from fedpriv.runs.store.public_start import keep_public_start, read_public_start
from fedpriv.runs.store.run_store import FolderStore, RunStore, Status
from fedpriv.runs.tasks.defaults import complete
from fedpriv.runs.tasks.registry import family_for, family_of, manifest_fields, require_family


@contextmanager
def open_run(
    given: Mapping[str, Any], *, own_task: bool = False, pretraining: bool = False
) -> Iterator[RunStore]:
    """Hold the run's folder for the block. A new run that fails before it starts leaves none.

    `own_task` says that the caller has a Task object.
    """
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
            run.save_manifest()
            if run.settings.start.public_start:
                keep_public_start(folder)
            yield run
        except Exception as error:
            has_trained = run is not None and (
                run.status is not Status.NEW
                or folder.public_phase.exists()
                or folder.generated.exists()
            )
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
) -> RunStore:
    parent = None
    if "init" in given:
        parent = RunFolder(given["init"]).read_manifest()
        given = _starting_from(parent, given, own_task, pretraining)
    caveats = [] if parent is None else parent.caveats
    settings = complete(
        given, own_task=own_task, after_public="public" in caveats, pretraining=pretraining
    )
    distillations = _distillations(settings)
    if distillations:  # nobody can check whose text a teacher has read
        caveats = sorted({*caveats, "generated", "public", "unnamed-public"})
    if folder is None and settings.training.snapshot_every is not None:
        raise InputError("`snapshot_every` writes into the run folder; give `out`.")
    counted = set([] if parent is None else parent.counted)
    if not pretraining:
        counted |= _counted_in_data(settings.privacy)
    manifest = Manifest(
        settings=settings.flat(STORED),
        **manifest_fields(family_for(given, own_task=own_task)),
        counted=sorted(counted),
        pretraining=pretraining,
        caveats=caveats,
        distillations=distillations if parent is None else parent.distillations + distillations,
    )
    run = (
        RunStore(settings, manifest) if folder is None else FolderStore(settings, manifest, folder)
    )
    if parent is not None and not parent.pretraining:
        open_ones = parent.settings.keys() - given.keys() - names_with(Trait.NOT_CARRIED_OVER)
        run.reverted_settings = [
            name
            for name, value in manifest.settings.items()
            if name in open_ones and parent.settings[name] != value
        ]
    return run


def _distillations(settings: Settings) -> list[Distillation]:
    """Return the generated text that a run's own settings bring into its model."""
    found = [read_public_start().source] if settings.start.public_start else []
    if (teacher := settings.teacher.teacher) is not None:
        found.append(Distillation(teacher=teacher, prompts=settings.teacher.teacher_prompts))
    return found


def _counted_in_data(privacy: PrivacySettings) -> set[str]:
    """Return the constants that the run will count, since the user has not declared them."""
    counted = set()
    if privacy.users is None:
        counted.add("users")
    if privacy.weight_cap is not None and privacy.total_weight is None:
        counted.add("total_weight")
    return counted


def _starting_from(
    parent: Manifest, given: Mapping[str, Any], own_task: bool, pretraining: bool
) -> dict[str, Any]:
    """Return the given settings with those that a run takes over from the one that `init` names."""
    if given.get("public_start"):
        if not parent.settings.get("public_start"):
            raise InputError("Give `init` or `public_start`, not both: each is a first model.")
        given = {**given, "public_start": False}  # as that run's own config.toml has it
    inherited = _inherited(parent, given)
    wanted = family_for({**given, **inherited}, own_task=own_task)
    require_family(RunFolder(given["init"]), family_of(parent), wanted)
    if name := _first_change(given, inherited):
        raise InputError(
            f"`{name}` is {inherited[name]!r} in the run that `init` names; leave it out."
        )
    given = {**given, **inherited}
    # The model has already been pretrained on its public users, unless new ones can be named.
    has_same_public_users = not parent.uses("public_data") or (
        bool(inherited.get("public_users")) and "public_data" not in given
    )
    if has_same_public_users and not pretraining and "public_patience" not in given:
        return {"public_rounds": 0, **given}
    return given


def _inherited(parent: Manifest, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that a run must share with the one that it starts from."""
    paths = {name: given[name] for name in ("data", "vocabulary", "model") if name in given}
    moved = moved_paths(parent.settings, paths, is_plainly_moved)
    earlier = Settings.from_flat(parent.settings | moved)
    names, data = set(names_with(Trait.INHERITED)), given.get("data", [])
    all_public = parent.pretraining and not earlier.public.names_public
    if all_public and earlier.start.init is None:  # no private user has trained, or been scored on
        names -= {"held_out", "validation"}
    is_same_data = data == earlier.reading.data or set(data) & set(earlier.reading.data)
    if is_same_data and not all_public:
        # These say who is one user, and who is protected.
        names |= {"user_column", "partition", "partitions", "public_users"}
    # Even a run without a pretrained `model` rules out starting from it with one.
    return earlier.flat({"model", *filter(parent.uses, names)})


def _resumed_run(
    given: Mapping[str, Any], own_task: bool, pretraining: bool, folder: RunFolder
) -> RunStore:
    manifest = folder.read_manifest()
    require_family(folder, family_of(manifest), family_for(manifest.settings, own_task=own_task))
    if manifest.pretraining != pretraining:
        command = "pretrain" if manifest.pretraining else "simulate"
        raise InputError(f"{folder.path} is a run of 'fedpriv {command}'; continue it with that.")
    manifest = replace(manifest, settings=manifest.settings | moved_paths(manifest.settings, given))
    fixed = manifest.run_settings.flat(STORED) | (manifest.resolved or {})
    if name := _first_change(given, fixed):
        was = "not set" if fixed[name] is None else repr(fixed[name])
        raise InputError(
            f"`{name}` was {was} in this run, and cannot change on `resume`. Leave it out, or "
            "start a new run from this model with `init`."
        )
    transient = {name: value for name, value in given.items() if name in TRANSIENT}
    return FolderStore(manifest.run_settings.changed(**transient), manifest, folder)


def _first_change(given: Mapping[str, Any], fixed: Mapping[str, Any]) -> str | None:
    return next((name for name in given if name in fixed and fixed[name] != given[name]), None)
