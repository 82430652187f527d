"""`fedpriv plan`."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated, Any

from typer import Option

from fedpriv.accounting import planning
from fedpriv.accounting.accountants import Guarantee
from fedpriv.cli.options import Json, answer, whole_number
from fedpriv.privacy.release import ZERO_OUT

_SEARCHED = "  <- the search stops here, with budget left"


def _count(text: str) -> Any:
    return Option(help=text, parser=whole_number, metavar="N")


def plan(
    users: Annotated[int, _count("The training population.")],
    users_per_round: Annotated[float | None, Option(help="The expected cohort.")] = None,
    noise_multiplier: Annotated[float | None, Option(help="Noise over sensitivity.")] = None,
    rounds: Annotated[int | None, _count("Rounds of training.")] = None,
    epsilon: Annotated[float | None, Option(help="The budget.")] = None,
    delta: Annotated[float | None, Option(help="Default: users ** -1.1, at most 0.001.")] = None,
    accountant: Annotated[str, Option(help="auto | moments | rdp | pld.")] = "auto",
    mechanism: Annotated[str, Option(help="poisson | ftrl, which needs no sampling.")] = "poisson",
    min_separation: Annotated[int | None, _count("ftrl: rounds between a user's turns.")] = None,
    max_participations: Annotated[int | None, _count("ftrl: a user's most turns.")] = None,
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
    )
    guarantee = Guarantee(found.epsilon, found.delta, found.accountant)
    lines = []
    for label, value, given, at_limit in [
        ("Users", f"{found.users:,}", users, ""),
        ("Users a round", f"{found.users_per_round:,}", users_per_round, "{}  <- all who can"),
        ("Noise multiplier", found.noise_multiplier, noise_multiplier, "at most {}" + _SEARCHED),
        ("Rounds", f"{found.rounds:,}", rounds, "at least {}" + _SEARCHED),
        ("Projected privacy", guarantee, epsilon, ""),
    ]:
        solved = at_limit if found.at_limit else "{}  <- solved"
        lines.append(f"{label:<19}{solved.format(value) if given is None else value}")
    answer(json, asdict(found), "\n".join([*lines, *_notes(found)]))


def _notes(found: planning.Plan) -> Iterator[str]:
    if found.neighbours == ZERO_OUT:
        turns, gap = found.max_participations, found.min_separation
        yield f"Each user takes part at most {turns:,} times, at least {gap:,} rounds apart."
        yield "This ε holds for replacing a user's updates by zeros, and not for removing them."
    if found.epsilon == 0 and found.rounds:
        yield "Note: with this much noise, δ alone covers all that the run could reveal."
    if found.delta > 1 / found.users:
        yield "Note: δ is above 1 / users, which allows a whole user's data to be exposed."
