"""`fedpriv plan`."""

from dataclasses import asdict
from typing import Annotated

from typer import Option

from fedpriv.accounting import planning
from fedpriv.accounting.accountants import Guarantee
from fedpriv.cli.options import Json
from fedpriv.runs.folder import to_json


def plan(
    users: Annotated[int, Option(help="The training population.")],
    users_per_round: Annotated[float | None, Option(help="The expected cohort.")] = None,
    noise_multiplier: Annotated[float | None, Option(help="Noise over sensitivity.")] = None,
    rounds: Annotated[int | None, Option(help="Rounds of training.")] = None,
    epsilon: Annotated[float | None, Option(help="The budget.")] = None,
    delta: Annotated[float | None, Option(help="Default: users ** -1.1, at most 0.001.")] = None,
    accountant: Annotated[str, Option(help="auto | moments | rdp | pld.")] = "auto",
    mechanism: Annotated[str, Option(help="poisson | ftrl, which needs no sampling.")] = "poisson",
    min_separation: Annotated[
        int | None, Option(help="ftrl: rounds between a user's turns.")
    ] = None,
    max_participations: Annotated[int | None, Option(help="ftrl: a user's most turns.")] = None,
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
    if json:
        print(to_json(asdict(found)))
        return
    guarantee = Guarantee(found.epsilon, found.delta, found.accountant)
    for label, value, given in [
        ("Users", f"{found.users:,}", users),
        ("Users a round", f"{found.users_per_round:,}", users_per_round),
        ("Noise multiplier", f"{found.noise_multiplier}", noise_multiplier),
        ("Rounds", f"{found.rounds:,}", rounds),
        ("Projected privacy", str(guarantee), epsilon),
    ]:
        print(f"{label:<19}{value}{'  <- solved' if given is None else ''}")
    if mechanism == "ftrl":
        turns, gap = found.max_participations, found.min_separation
        print(f"Each user takes part at most {turns:,} times, at least {gap:,} rounds apart.")
    if found.delta > 1 / users:
        print("Note: δ is above 1 / users, which allows a whole user's data to be exposed.")
