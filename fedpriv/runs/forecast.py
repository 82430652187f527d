"""Forecasting a launch: a small simulated cohort gets the noise that the large one would.

McMahan et al. (2018) found that accuracy depends on the noise on the average update, and hardly on
the number of users behind that average. The small run's own ε is huge; the launch's is projected.
"""

from collections.abc import Mapping
from typing import Any

from fedpriv.accounting.options import Fleet, outlines
from fedpriv.accounting.planning import Plan, plan
from fedpriv.errors import InputError, require_count, require_number
from fedpriv.runs.config.fields import Trait
from fedpriv.runs.config.settings import NOISE_SETTINGS, TRANSIENT, names_with
from fedpriv.runs.opening import open_run
from fedpriv.runs.tasks.defaults import complete
from fedpriv.runs.tasks.family import Inputs
from fedpriv.runs.tasks.registry import family_for

SIMULATED_COHORT = 100
_OF_OPTION = ("mechanism", "users_per_round", "rounds")
_OF_LAUNCH = {"users", "epsilon", "delta", "accountant", "noise_multiplier", *_OF_OPTION}


def launch_plan(given: Mapping[str, Any], option: int | None) -> Plan:
    """Return the launch that some settings describe, with the number of one of plan's options."""
    launch = {name: given[name] for name in given.keys() & _OF_LAUNCH}
    launch |= {name: given[name] for name in given.keys() & names_with(Trait.OF_MECHANISM)}
    launch["helper"] = given.get("helper", False)
    if "users" not in launch or not launch.keys() & NOISE_SETTINGS:
        raise InputError("Give the launch's `users` and its `epsilon`, as for 'fedpriv plan'.")
    if option is None:
        if not {"users_per_round", "rounds"} <= launch.keys():
            raise InputError(
                "Give the number of an `option` that 'fedpriv plan' lists, or else the launch's "
                "`users_per_round` and `rounds`."
            )
        return plan(**launch)
    for name in sorted(launch.keys() & _OF_OPTION):
        raise InputError(f"An `option` has its own `{name}`; give one or the other.")
    listed = outlines(launch["users"], Fleet(dropout=given.get("dropout", 0.0)).dropout)
    require_count("option", option)
    require_number("option", option, most=len(listed))
    mechanism, size = listed[option - 1]
    return plan(
        **launch, mechanism=mechanism, users_per_round=size.users_per_round, rounds=size.rounds
    )


def forecast_settings(given: Mapping[str, Any], launch: Plan, cohort: int | None) -> dict[str, Any]:
    """Return the settings of the small run, given the launch's and the number of users a round."""
    if given.get("vocabulary") == "private":
        raise InputError("A forecast cannot scale a private `vocabulary` down; leave that out.")
    for name in sorted(given.keys() & {"schedule", "total_weight", "min_total_weight"}):
        raise InputError(f"A forecast cannot scale the launch's `{name}` down; leave it out.")
    if launch.noise_multiplier == 0:
        raise InputError("Without noise there is nothing to forecast; use 'fedpriv simulate'.")
    own = {name: value for name, value in given.items() if name not in _OF_LAUNCH | NOISE_SETTINGS}
    family = family_for(own)
    if family.presets and "init" not in own:  # so that every mechanism trains the same model
        own.setdefault("preset", family.default_preset(own))
    own |= {"mechanism": launch.mechanism, "rounds": launch.rounds}
    # A preset may choose the server's rate by the budget, which the small run does not have.
    by_budget = complete(own | {"epsilon": given.get("epsilon", launch.epsilon)}).training.server_lr
    if "init" not in own and by_budget != complete(own).training.server_lr:
        own["server_lr"] = by_budget
    if cohort is None:
        groups = launch.bands or 1
        cohort = max(min(SIMULATED_COHORT, _population(own) // groups), 1)
    require_count("simulated_cohort", cohort)
    small = min(cohort, launch.users_per_round)
    return {
        "eval_every": max(launch.rounds // 10, 1),
        **own,
        **({} if launch.bands is None else {"bands": launch.bands}),
        "users_per_round": small,
        "noise_multiplier": launch.noise_multiplier * small / launch.users_per_round,
        "projected_users": launch.users,
        "projected_users_per_round": launch.users_per_round,
        "delta": launch.delta,
        "accountant": given.get("accountant", "auto"),
    }


def _population(given: Mapping[str, Any]) -> int:
    """Count the training users of the data to simulate on."""
    unrecorded = TRANSIENT | {"ledger", "ledger_cap", "snapshot_every"}
    with open_run({name: given[name] for name in given.keys() - unrecorded}) as run:
        data = family_for(run.manifest.settings).open_data(run, Inputs(), lambda _: None)
        return len(data.private_task().data)
