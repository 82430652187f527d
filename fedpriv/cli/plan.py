"""`fedpriv plan`."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated, Any

from typer import Option

from fedpriv.accounting import options, planning
from fedpriv.accounting.accountants import Guarantee, format_delta, format_epsilon, is_private
from fedpriv.cli.options import Json, answer, whole_number
from fedpriv.errors import InputError
from fedpriv.labelled_lines import Table, format_rows
from fedpriv.privacy.registry import MECHANISMS, mechanism_named, require_helper_mechanism
from fedpriv.privacy.release import ZERO_OUT
from fedpriv.runs.config.settings import FIELDS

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
        str | None, Option(help=f"{' | '.join(MECHANISMS)}. {_help('mechanism')}")
    ] = None,
    min_separation: Annotated[int | None, _count(_help("min_separation"))] = None,
    max_participations: Annotated[int | None, _count(_help("max_participations"))] = None,
    bands: Annotated[int | None, _count(_help("bands"))] = None,
    helper: Annotated[
        bool, Option("--helper", help="Plan DP-FTRL with a second server, which adds noise too.")
    ] = False,
    parameters: Annotated[
        int, _count("The model's size, for the bytes. The paper preset has 1,347,456.")
    ] = options.DEFAULT_PARAMETERS,
    round_minutes: Annotated[
        float, Option(help="How long a round lasts, for the days.")
    ] = options.DEFAULT_ROUND_MINUTES,
    dropout: Annotated[float, Option(help=_help("dropout"))] = 0.0,
    json: Json = False,
) -> None:
    """List options for --users and --epsilon alone. Needs no data.

    Or, given three of cohort, noise, rounds and ε, solve for the fourth.
    """
    fleet = options.Fleet(parameters=parameters, round_minutes=round_minutes, dropout=dropout)
    if helper and mechanism is not None:
        require_helper_mechanism(mechanism)
    own: dict[str, Any] = {
        "min_separation": min_separation,
        "max_participations": max_participations,
        "bands": bands,
    }
    if epsilon is not None and (users_per_round, noise_multiplier, rounds) == (None, None, None):
        for name in (name for name, value in own.items() if value is not None):
            raise InputError(f"`{name}` belongs to one run; give `users_per_round` and `rounds`.")
        shown = list(MECHANISMS) if mechanism is None else [mechanism_named(mechanism).name]
        listed = options.plan_options(users, epsilon, delta, accountant, fleet, helper)
        numbered = {n: one for n, one in enumerate(listed, start=1) if one.mechanism in shown}
        again = f"--users {users} --epsilon {epsilon:.12g}" + _flags(delta, accountant, dropout)
        rows = [{"option": number, **asdict(one)} for number, one in numbered.items()]
        facts = {"users": users, "delta": listed[0].delta, **asdict(fleet), "options": rows}
        answer(json, facts, _options_text(numbered, fleet, epsilon, again))
        return
    found = planning.plan(
        users=users,
        users_per_round=users_per_round,
        noise_multiplier=noise_multiplier,
        rounds=rounds,
        epsilon=epsilon,
        delta=delta,
        accountant=accountant,
        mechanism=mechanism,
        helper=helper,
        **own,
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
        lines.append((label, solved.format(value) if given is None else str(value)))
    option = options.as_option(found, fleet)
    lines += [
        ("Known cohorts", f"ε = {_known_cohorts(option)}"),
        ("For each user", f"{option.turns_per_user:.3g} turns, {_bytes(option)}"),
        ("Days", f"{option.days:.3g}, at {round_minutes:g} minutes a round"),
    ]
    answer(json, asdict(found), "\n".join([*format_rows(lines), *_notes(found)]))


def launch_command(found: planning.Plan, budget: float | None, preset: str | None) -> str:
    """Return the command that runs a plan on devices, within its budget if it was given one."""
    noise = {"noise-multiplier": found.noise_multiplier} if budget is None else {"epsilon": budget}
    settings = {
        "users": found.users,
        **noise,
        "delta": found.delta,
        "mechanism": found.mechanism,
        "users-per-round": found.users_per_round,
        "rounds": found.rounds,
        "bands": found.bands,
        "preset": preset,
    }
    flags = (f"--{name} {value}" for name, value in settings.items() if value is not None)
    return " ".join(["fedpriv deploy run SERVER", *flags, *(["--helper"] if found.helper else [])])


def _flags(delta: float | None, accountant: str, dropout: float) -> str:
    """Return the further flags that an option's number depends on, where they are not defaults."""
    given = {"delta": delta, "accountant": accountant != "auto" and accountant, "dropout": dropout}
    return "".join(f" --{name} {value}" for name, value in given.items() if value)


def _options_text(
    numbered: dict[int, options.Option], fleet: options.Fleet, budget: float, again: str
) -> str:
    first = next(iter(numbered.values()))
    header = ["", "Mechanism", "Cohort", "Rounds", "Multiplier", "Noise", "ε", "Known cohorts"]
    rows = [
        [
            *(
                str(number),
                one.mechanism + (" + helper" if one.helper else ""),
                f"{one.users_per_round:,}",
                f"{one.rounds:,}",
            ),
            f"{one.noise_multiplier:g}",
            f"{one.noise_in_model / first.noise_in_model:.2f}",
            format_epsilon(one.epsilon) + ("*" if one.neighbours == ZERO_OUT else ""),
            _known_cohorts(one),
            *(f"{one.turns_per_user:.3g}", _bytes(one), f"{one.days:.3g}"),
        ]
        for number, one in numbered.items()
    ]
    stronger = [n for n, one in numbered.items() if one.neighbours != ZERO_OUT] or list(numbered)
    kind = "" if len(stronger) == len(numbered) else " of those without a *"
    if helped := [number for number, one in numbered.items() if one.helper]:
        stronger, kind, again = helped, " of those with a helper", f"{again} --helper"
    best = min(stronger, key=lambda number: numbered[number].noise_in_model)
    return "\n".join(
        [
            f"Options for {first.users:,} users at ε = {budget:g} and δ = "
            f"{format_delta(first.delta)}. Every ε is projected: nothing has run.",
            "",
            Table([*header, "Turns", "Bytes", "Days"], rows).text(),
            "",
            *(f"- {note}" for note in _explanations(list(numbered.values()), fleet)),
            "",
            f"Option {best} has the least noise{kind}. Accuracy also depends on the",
            "optimiser, so project that of several options, such as with:",
            f"  fedpriv forecast {again} --option {best}",
        ]
    )


def _explanations(listed: list[options.Option], fleet: options.Fleet) -> Iterator[str]:
    yield "Noise is what remains in the model, relative to the first row. Less is better."
    yield "Known cohorts: ε against someone who sees who takes part, as the server does."
    if any(one.neighbours == ZERO_OUT for one in listed):
        yield "* hides a user's data, but not that they took part. So does ε for known cohorts."
    if any(one.helper for one in listed):
        yield "Only with a helper does the server see no update. Noise includes that of both."
    yield f"Turns and bytes are each user's average, for --parameters {fleet.parameters}."
    yield (
        f"Days are for --round-minutes {fleet.round_minutes:g} and --dropout {fleet.dropout:g}. "
        "Dropout adds rounds, which ε includes."
    )
    if not listed[0].private:
        yield "NOT PRIVATE: so large an ε promises nothing."
    if listed[0].delta > 1 / listed[0].users:
        yield "δ is above 1 / users, which allows a whole user's data to be exposed."


def _known_cohorts(option: options.Option) -> str:
    epsilon = option.known_cohorts_epsilon
    return format_epsilon(epsilon) + ("" if is_private(epsilon) else " (not private)")


def _bytes(option: options.Option) -> str:
    from rich.filesize import decimal

    return decimal(option.bytes_per_user)


def _notes(found: planning.Plan) -> Iterator[str]:
    mechanism = found.fitted_mechanism()
    if constants := mechanism.describe():
        yield f"{mechanism.title}: {constants}."
    if found.outsiders_epsilon is not None:
        yield (
            "Each of the two servers adds that noise, so the model gets √2 times as much. ε holds "
            f"against either; against others it is {format_epsilon(found.outsiders_epsilon)}."
        )
    if found.bands is not None:
        yield f"With this noise multiplier, give the run --bands {found.bands} too."
    if found.neighbours == ZERO_OUT:
        yield "This ε holds for replacing a user's updates by zeros, and not for removing them."
    if found.epsilon == 0 and found.rounds:
        yield "Note: with this much noise, δ alone covers all that the run could reveal."
    if found.delta > 1 / found.users:
        yield "Note: δ is above 1 / users, which allows a whole user's data to be exposed."
