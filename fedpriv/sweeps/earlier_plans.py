"""Reading the plan of a comparison that began with version 1 or 2 of comparison.json.

Those left some of the plan to the defaults of the release, which are therefore kept here.
"""

from dataclasses import replace

from fedpriv.sweeps.default_variants import CHOOSING_SETTINGS, DEFAULT_VARIANTS
from fedpriv.sweeps.plan import ComparisonPlan, Pretuned

_TRIALS = 7
_PRETUNED = {
    "fedavg": Pretuned(
        private={"client_lr": 0.3, "server_lr": 0.02, "clip_norm": 0.25},
        noiseless={"client_lr": 0.3, "server_lr": 0.04, "clip_norm": 0.25},
    ),
    "fedsgd": Pretuned(
        private={"client_lr": 2.7, "server_lr": 0.02, "clip_norm": 0.0833},
        noiseless={"client_lr": 2.7, "server_lr": 0.04, "clip_norm": 0.25},
    ),
}


def migrated(plan: ComparisonPlan) -> ComparisonPlan:
    """Return an earlier release's plan with all that today's plans store."""
    if plan.own_variants:
        return replace(plan, began_in_version=2, pretuned={}, default_trials=0)
    first = next(plan.cells())
    was_pretuned = first.family.tuned_values(first.given, private=first.private) is not None
    pretuned = {
        name: _PRETUNED[changes["algorithm"]]
        for name, changes in (DEFAULT_VARIANTS | plan.variants).items()
    }
    is_tuned = not was_pretuned and len(plan.variants) > 1 and "init" not in plan.shared
    chosen = {name: plan.shared[name] for name in plan.shared.keys() & CHOOSING_SETTINGS}
    return replace(
        plan,
        began_in_version=2,
        shared={name: value for name, value in plan.shared.items() if name not in chosen},
        variants={name: chosen | changes for name, changes in plan.variants.items()},
        pretuned=pretuned if was_pretuned else {},
        default_trials=_TRIALS if is_tuned else 0,
    )
