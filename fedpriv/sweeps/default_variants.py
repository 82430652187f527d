"""The variants of a comparison that names none of its own: FedAvg, and two kinds of FedSGD."""

from typing import Any

from fedpriv.errors import InputError
from fedpriv.runs.config.layers import overlay
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.tasks.family import TaskFamily

DEFAULT_VARIANTS: dict[str, dict[str, Any]] = {
    "FedAvg": {"algorithm": "fedavg"},
    "FedSGD (one batch)": {"algorithm": "fedsgd", "fedsgd_data": "batch"},  # the paper's
    "FedSGD (all data)": {"algorithm": "fedsgd", "fedsgd_data": "all"},
}
CHOOSING_SETTINGS = frozenset({"algorithm", "fedsgd_data"})  # which pick among those variants


def default_variants(
    given: dict[str, Any], family: TaskFamily, *, all_variants: bool | None
) -> dict[str, dict[str, Any]]:
    """Return the default variants that some settings leave to compare.

    There is one kind of FedSGD, that of a single run with these settings, if they name an
    algorithm or a kind, if the kinds would not differ, or if a shared ledger would pay for both.
    """
    named = sorted(given.keys() & CHOOSING_SETTINGS)
    if all_variants and named:
        raise InputError(f"Give `all_variants` or `{named[0]}`, not both.")
    if all_variants:
        return dict(DEFAULT_VARIANTS)
    settings = _with_preset(given, family)
    kinds_differ = not (family.fits_one_batch(settings) or "local_update" in given)
    if all_variants is None and kinds_differ and not named and "ledger" not in given:
        return dict(DEFAULT_VARIANTS)
    wanted = {"fedsgd_data": settings.training.fedsgd_data} | {name: given[name] for name in named}
    return {
        name: changes
        for name, changes in DEFAULT_VARIANTS.items()
        if all(wanted.get(setting, value) == value for setting, value in changes.items())
    }


def default_name(given: dict[str, Any], family: TaskFamily) -> str:
    """Return the name of the default variant that trains as these settings do."""
    chosen = _with_preset(given, family).flat(CHOOSING_SETTINGS).items()
    return next(name for name, changes in DEFAULT_VARIANTS.items() if changes.items() <= chosen)


def _with_preset(given: dict[str, Any], family: TaskFamily) -> Settings:
    return Settings.from_flat(overlay(family.defaults(given, after_public=False), given))
