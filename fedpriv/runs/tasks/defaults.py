"""Completing what the user gave with their task family's defaults."""

from collections.abc import Mapping
from typing import Any

from fedpriv.errors import InputError, warn
from fedpriv.privacy.registry import WITH_HELPER
from fedpriv.runs.config.algorithm import unused_constants
from fedpriv.runs.config.conflicts import refuse_conflicts
from fedpriv.runs.config.fields import Trait
from fedpriv.runs.config.layers import overlay
from fedpriv.runs.config.settings import FIELDS, PRETRAINING_ONLY, Settings, names_with
from fedpriv.runs.tasks.family import TaskFamily
from fedpriv.runs.tasks.registry import FAMILIES, family_for

_DEFAULT_EPSILON = 8.0
_ADAM_CLIENT_LR = 0.01


def complete(
    given: Mapping[str, Any],
    *,
    own_task: bool = False,
    after_public: bool = False,
    pretraining: bool = False,
) -> Settings:
    """Return the settings of a new run, refusing any that it would not use.

    `own_task` says that a Task object was given, and `after_public` that `init` names a model that
    has learnt from public data.
    """
    if given.get("helper"):
        given = {"mechanism": WITH_HELPER, **given}
    family = family_for(given, own_task=own_task)
    _refuse_unused(given, family)
    if not pretraining and any(map(given.get, PRETRAINING_ONLY)):
        raise InputError(
            "Only 'fedpriv pretrain' takes a teacher and its settings. Run that first, leave them "
            "out here, and give its folder as `init`."
        )
    base: dict[str, Any] = {"epsilon": _DEFAULT_EPSILON}
    if given.get("clipping") in ("adaptive", "none"):
        base["clip_every_batch"] = False
    base = overlay(base, family.defaults(given, after_public=after_public))
    # A preset's server rates suit only its own optimiser.
    if "server_optimizer" in given and given["server_optimizer"] != base.get("server_optimizer"):
        base.pop("server_lr", None)
        base.pop("public_server_lr", None)
    if given.get("client_optimizer") == "adam":
        base["client_lr"] = _ADAM_CLIENT_LR
    settings = refuse_conflicts(Settings.from_flat(overlay(base, given)))
    lacks_validation_users = "validation" in family.settings and not settings.holdout.validation
    if settings.holdout.score_on == "validation" and lacks_validation_users:
        raise InputError("`score_on` validation needs such users; give `validation`, such as 0.1.")
    family.check(settings)
    for name, cause in unused_constants(settings.training).items():
        if name in given and given[name] != base.get(name, FIELDS[name].default):
            warn(f"`{name}` has no effect with this `{cause}`.")
    if given.get("clip_every_batch") and "local_update" in given:
        warn("`clip_every_batch` has no effect with a `local_update`.")
    return settings


def _refuse_unused(given: Mapping[str, Any], family: TaskFamily) -> None:
    for name in sorted(given.keys() & names_with(Trait.OF_TASK) - family.settings):
        if given[name] != FIELDS[name].default:
            owners = " and ".join(other.title for other in FAMILIES if name in other.settings)
            raise InputError(f"`{name}` belongs to {owners}; leave it out with {family.title}.")
