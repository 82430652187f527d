"""The mechanisms, by name. A new one needs its file and its entry here."""

from collections.abc import Mapping
from typing import Any

from fedpriv.errors import InputError, require_choice
from fedpriv.privacy.banded import BandedNoise
from fedpriv.privacy.blt import DpFtrl
from fedpriv.privacy.mechanism import Mechanism
from fedpriv.privacy.poisson import PoissonSampling

MECHANISMS: dict[str, type[Mechanism]] = {
    PoissonSampling.name: PoissonSampling,
    BandedNoise.name: BandedNoise,
    DpFtrl.name: DpFtrl,
}
# Both servers see who takes part, so sampling would earn nothing against them.
WITH_HELPER = DpFtrl.name


def mechanism_named(name: str) -> type[Mechanism]:
    """Return a mechanism, refusing a name that none has."""
    require_choice("mechanism", name, MECHANISMS)
    return MECHANISMS[name]


def require_helper_mechanism(name: str) -> None:
    """Refuse a mechanism that cannot be aggregated with a helper."""
    if name != WITH_HELPER:
        raise InputError(
            f"A `helper` needs `mechanism` {WITH_HELPER}, since both servers see who takes part. "
            "Give that, or leave `mechanism` out."
        )


def given_options(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that are not None, refusing any that belong to another mechanism."""
    given = {option: value for option, value in options.items() if value is not None}
    for option in sorted(given.keys() - mechanism_named(name).field_names()):
        owners = [other for other in MECHANISMS if option in MECHANISMS[other].field_names()]
        raise InputError(f"`{option}` needs `mechanism` {' or '.join(owners)}.")
    return given
