"""What takes the place of the arguments of Flower's FedAvg that would break the guarantee."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec

from fedpriv.errors import InputError

Arguments = ParamSpec("Arguments")

_NO_EVALUATION = (
    "no node is asked to evaluate, since its scores would have no noise; give start() an "
    "`evaluate_fn` that uses public data"
)
_REPLACEMENTS = {
    "fraction_train": (
        "give `users`, the number of nodes, and `users_per_round`, that fraction of them"
    ),
    "min_train_nodes": (
        "give `users_per_round`, the expected cohort; a least size would break the accounting"
    ),
    "min_available_nodes": (
        "give `users`; the first round waits until so many are connected or no more arrive"
    ),
    "train_metrics_aggr_fn": (
        "nodes' metrics have no noise and are dropped; give start() an `evaluate_fn` that uses "
        "public data, or set `diagnostics` for counts that are not private"
    ),
    "fraction_evaluate": _NO_EVALUATION,
    "min_evaluate_nodes": _NO_EVALUATION,
    "evaluate_metrics_aggr_fn": _NO_EVALUATION,
}


def explaining_fedavg_arguments(init: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """Refuse FedAvg's own arguments, before Python complains of the missing ones."""

    @wraps(init)
    def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        if given := [name for name in kwargs if name in _REPLACEMENTS]:
            advice = "".join(f"\n- `{name}`: {_REPLACEMENTS[name]}." for name in given)
            raise InputError(
                "A private strategy needs `users`, `users_per_round`, `clip_norm` and "
                f"`noise_multiplier`. Remove these arguments of FedAvg:{advice}"
            )
        init(*args, **kwargs)

    return checked
