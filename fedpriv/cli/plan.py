"""`fedpriv plan`."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated, Any

from typer import Option

from fedpriv.accounting import planning
from fedpriv.accounting.accountants import Guarantee
from fedpriv.cli.options import Json, answer, whole_number
from fedpriv.labelled_lines import format_rows
from fedpriv.privacy.mechanism import RunSize
from fedpriv.privacy.registry import MECHANISMS, given_options, mechanism_named
from fedpriv.privacy.release import ZERO_OUT
from fedpriv.runs.config.fields import Trait
from fedpriv.runs.config.settings import FIELDS, names_with

_SEARCHED = "  <- the search stops here, with budget left"


def _help(setting: str) -> str:
    return FIELDS[setting].description or ""


def _count(text: str) -> Any:
    return Option(help=text, parser=whole_number, metavar="N")


def plan(
    users: Annotated[int, _count("The number of training users.")],
    users_per_round: Annotated[
        float | None, Option(help="The expected number of users in a round.")
    ] = None,
    noise_multiplier: Annotated[float | None, Option(help=_help("noise_multiplier"))] = None,
    rounds: Annotated[int | None, _count("Rounds of training.")] = None,
    epsilon: Annotated[float | None, Option(help="The privacy budget ε.")] = None,
    delta: Annotated[float | None, Option(help=_help("delta"))] = None,
    accountant: Annotated[str, Option(help="auto | moments | rdp | pld.")] = "auto",
    mechanism: Annotated[
        str, Option(help=f"{' | '.join(MECHANISMS)}. {_help('mechanism')}")
    ] = "poisson",
    min_separation: Annotated[int | None, _count(_help("min_separation"))] = None,
    max_participations: Annotated[int | None, _count(_help("max_participations"))] = None,
    bands: Annotated[int | None, _count(_help("bands"))] = None,
    json: Json = False,
) -> None:
    """Given three of cohort, noise, rounds and ε, solve for the fourth. Needs no data."""
    found = planning.plan(
        users=users,
        users_per_round=users_per_round,
        noise_multiplier=noise_multiplier,
        rounds=rounds,
        epsilon=epsilon,
        delta=delta,
        accountant=accountant,
        mechanism=mechanism,
        min_separation=min_separation,
        max_participations=max_participations,
        bands=bands,
    )
    guarantee = Guarantee(found.epsilon, found.delta, found.accountant)
    rows = []
    for label, value, given, at_limit in [
        ("Users", f"{found.users:,}", users, ""),
        ("Users a round", f"{found.users_per_round:,}", users_per_round, "{}  <- all who can"),
        ("Noise multiplier", found.noise_multiplier, noise_multiplier, "at most {}" + _SEARCHED),
        ("Rounds", f"{found.rounds:,}", rounds, "at least {}" + _SEARCHED),
        ("Projected privacy", guarantee, epsilon, ""),
    ]:
        solved = at_limit if found.at_limit else "{}  <- solved"
        rows.append((label, solved.format(value) if given is None else str(value)))
    answer(json, asdict(found), "\n".join([*format_rows(rows), *_notes(found)]))


def _notes(found: planning.Plan) -> Iterator[str]:
    size = RunSize(found.users, found.users_per_round, found.rounds)
    options = {name: getattr(found, name) for name in names_with(Trait.OF_MECHANISM)}
    mechanism = mechanism_named(found.mechanism).for_run(
        size, given_options(found.mechanism, options)
    )
    if constants := mechanism.describe():
        yield f"{mechanism.title}: {constants}."
    if found.bands is not None:
        yield f"With this noise multiplier, give the run --bands {found.bands} too."
    if found.neighbours == ZERO_OUT:
        yield "This ε holds for replacing a user's updates by zeros, and not for removing them."
    if found.epsilon == 0 and found.rounds:
        yield "Note: with this much noise, δ alone covers all that the run could reveal."
    if found.delta > 1 / found.users:
        yield "Note: δ is above 1 / users, which allows a whole user's data to be exposed."
