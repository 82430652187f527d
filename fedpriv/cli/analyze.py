"""`fedpriv analyze`."""

import math
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from fedpriv.accounting.accountants import format_delta, format_epsilon
from fedpriv.cli.options import Json, answer, setting_flags
from fedpriv.errors import InputError
from fedpriv.labelled_lines import format_result
from fedpriv.runs.config.layers import gather
from fedpriv.runs.output.progress import Display
from fedpriv.runs.store.folder import RunFolder, new_folder_name

app = Typer(no_args_is_help=True, help="Choose a private run's settings from public data.")

Run = Annotated[Path, Argument(help="The folder of 'simulate' or 'pretrain'.")]
Data = Annotated[
    list[str] | None,
    Option(metavar="PATH", help="Public text; may be repeated. Default: the run's public data."),
]
Round = Annotated[
    int | None,
    Option(
        "--round",
        min=0,
        metavar="N",
        help="A snapshot's round, or 0 for the start. Default: the latest.",
    ),
]
Nonprivate = Annotated[
    bool, Option("--nonprivate", help="Allow private users, by default the run's. Voids ε.")
]
Seed = Annotated[int | None, Option(help="Makes the analysis reproducible.")]
_SHARED = {
    *("user_column", "text_column", "format", "encoding", "split", "dataset_config"),
    *("skip_broken", "task", "quiet"),
}
_PLANNING = {
    *("users", "users_per_round", "rounds", "epsilon", "noise_multiplier", "delta"),
    *("accountant", "clip_norm", "client_lr", "public_users_per_round"),
}
_ESTIMATES = {
    "gradient_square": "‖G‖²",
    "gradient_curvature": "GᵀHG",
    "hessian_trace": "tr(H)",
    "variance_curvature": "tr(HΣ)",
    "decelerator": "Decelerator",
    "clipping_factor": "Clip factor",
    "clipping_cosine": "Clip cosine",
}


@app.command()
@setting_flags(_SHARED | _PLANNING)
def curvature(
    run: Run,
    data: Data = None,
    number: Round = None,
    sample: Annotated[int, Option(min=8, metavar="N", help="The most users to measure on.")] = 200,
    nonprivate: Nonprivate = False,
    seed: Seed = None,
    json: Json = False,
    **flags: Any,
) -> None:
    """Measure the loss's curvature on public users, and advise on cohort and mixing.

    The advice is for a private run with RUN's settings, or with those given here.
    """
    given, folder = gather(None, flags | {"data": data or None, "seed": seed}), RunFolder(run)
    folder.read_manifest()  # before torch loads
    with redirect_stdout(sys.stderr), Display(given.get("quiet", False)) as display:
        from fedpriv.analysis.curvature import analyze_curvature
        from fedpriv.analysis.subject import open_subject

        subject = open_subject(folder, given, number, display, nonprivate=nonprivate)
        changes = {name: value for name, value in given.items() if name in _PLANNING}
        facts = analyze_curvature(subject, changes, sample, seed, display)
    answer(json, facts, _describe_curvature(facts))


@app.command()
@setting_flags(_SHARED | {"workers", "ray_address", "device", "backend"})
def spectrum(
    run: Run,
    data: Data = None,
    number: Round = None,
    updates: Annotated[
        int, Option(min=2, metavar="N", help="Rounds to train on, each an update.")
    ] = 200,
    users_per_round: Annotated[
        int | None, Option(min=1, metavar="N", help="In an update. Default: 30.")
    ] = None,
    components: Annotated[
        int | None,
        Option(min=2, metavar="N", help="Singular values to find. Default: half the updates."),
    ] = None,
    rank: Annotated[
        int, Option(min=1, metavar="N", help="The most directions to keep for --basis.")
    ] = 100,
    out: Annotated[Path | None, Option(help="A new or empty folder.")] = None,
    nonprivate: Nonprivate = False,
    seed: Seed = None,
    json: Json = False,
    **flags: Any,
) -> None:
    """Find in which directions public users' updates lie, and keep them for 'simulate --basis'."""
    own = {"data": data or None, "seed": seed, "users_per_round": users_per_round}
    given = gather(None, flags | own | {"out": out or new_folder_name()})
    components = components or max(updates // 2, 2)
    if components > updates:
        raise InputError(f"`components` is {components}; give at most the {updates} `updates`.")
    source, folder = RunFolder(run), RunFolder(given["out"])
    source.read_manifest()
    display = Display(given.get("quiet", False))
    with folder.all_or_nothing(), redirect_stdout(sys.stderr), display:
        from fedpriv.analysis.spectrum import Sizes, analyze_spectrum
        from fedpriv.analysis.subject import open_subject

        subject = open_subject(source, given, number, display, nonprivate=nonprivate)
        sizes = Sizes(updates, components, min(rank, components))
        facts = analyze_spectrum(subject, given, folder, sizes, display)
    answer(json, facts, _describe_spectrum(facts))


def _describe_curvature(facts: dict[str, Any]) -> str:
    plan, errors = facts["planned"], facts["standard_errors"]
    rows = [
        ("Measured on", f"{facts['sampled_users']:,} users; ± is one standard error"),
        *(
            (label, f"{facts[name]:.3g} ± {errors[name]:.2g}")
            for name, label in _ESTIMATES.items()
            if math.isfinite(errors[name])
        ),
        (
            "Planned run",
            f"{plan['rounds']:,} rounds, {plan['users_per_round']:,g} of {plan['users']:,} users, "
            f"noise multiplier {plan['noise_multiplier']:g}: projected "
            f"ε = {format_epsilon(plan['epsilon'])} at δ = {format_delta(plan['delta'])}",
        ),
    ]
    if facts["improvement"] is not None:
        gains = (facts["improvement"], facts["improvement_without_privacy"])
        rows.append(
            ("A round", "lowers the loss by {:.2g}, or without noise {:.2g}".format(*gains))
        )
    advice = ["", "Advice", *(f"- {line}" for line in facts["advice"])]
    return format_result(rows, facts["notes"], advice)


def _describe_spectrum(facts: dict[str, Any]) -> str:
    values = facts["singular_values"]
    rows = [
        (
            "Updates",
            f"{facts['updates']:,} of {facts['parameters']:,} parameters, each from "
            f"{facts['users_per_round']:,} users",
        ),
        ("Values", f"{len(values):,}, from {values[0]:.3g} down to {values[-1]:.3g}"),
    ]
    if facts["slope"] is not None:
        verdict = (
            "below -0.5, which suggests that more parameters add little harm from noise"
            if facts["slope"] < -0.5
            else "above -0.5, so the updates spread over many directions"
        )
        rows += [("Slope", f"{facts['slope']:.2f} (R² = {facts['r_squared']:.2f})"), ("", verdict)]
    rows += [
        ("Plot", str(Path(facts["out"], "spectrum.png"))),
        ("Basis", f"{facts['rank']} directions in {facts['out']}, for 'simulate --basis'"),
    ]
    return format_result(rows, facts["notes"])
