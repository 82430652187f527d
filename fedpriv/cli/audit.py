"""`fedpriv audit`."""

import statistics
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from fedpriv.accounting.accountants import MOST_PRIVATE_EPSILON, Guarantee
from fedpriv.api import auditing
from fedpriv.cli.options import Json, answer, setting_flags
from fedpriv.cli.simulate import given_settings
from fedpriv.labelled_lines import format_rows
from fedpriv.runs.config.settings import FIELDS

_VERDICTS = {
    "consistent": "Consistent: the audit found nothing that the claim does not allow.",
    "refuted": "REFUTED: {faults}. Please report this.",
    "not private": f"NOT PRIVATE: an ε above {MOST_PRIVATE_EPSILON:g} promises nothing.",
}
# Each check's label, and what its failure means.
_CHECKS = {
    "noise": ("Noise", "there is too little noise"),
    "noise_in_one_round": ("  in the weakest round", "a round has too little noise"),
    "noise_on_one_tensor": ("  on the weakest tensor", "a tensor has too little noise"),
    "noise_on_one_coordinate": ("  on the weakest coordinate", "a coordinate has too little noise"),
    "reuse_within_a_round": ("Noise reused within a round", "coordinates share their noise"),
    "reuse_between_rounds": ("Noise reused between rounds", "rounds share their noise"),
    "shift": ("One user's shift", "one user moves the model too far"),
    "clipping": ("  in the clipped sum", "updates are clipped too weakly"),
    "sampling": ("Sampling rate", "users are sampled too often"),
    "separation": ("Rounds between turns", "a user's turns are too close together"),
}
_FAULTS = {name: meaning for name, (_, meaning) in _CHECKS.items()} | {
    "attack": "the attack found more than the claim allows",
    "charges": "the ledger's charges are not those of the rounds that ran",
}


@setting_flags(FIELDS.keys() - auditing.NEED_A_RUN_FOLDER)
def audit(
    config: Annotated[Path | None, Argument(help="A TOML file of settings.")] = None,
    json: Json = False,
    **flags: Any,
) -> None:
    """Test a simulated run's ε: measure its noise, and attack it with canaries and phrases.

    It also trains without noise, so give it data that need no protection.
    """
    with redirect_stdout(sys.stderr):
        facts = auditing.audit(**given_settings(config, flags))
    answer(json, facts, _describe(facts))
    if facts["verdict"] == "refuted":
        raise SystemExit(1)


def _describe(facts: dict[str, Any]) -> str:
    guesses = f"{facts['correct_guesses']} of {facts['guesses']} guesses right"
    faults = "; ".join(_FAULTS[name] for name in facts["faults"])
    rows = [
        ("Claimed", str(Guarantee(facts["epsilon"], facts["delta"], facts["accountant"]))),
        ("Estimate", f"ε ≈ {facts['epsilon_estimate']:.2f}, from one run; not a bound"),
        (
            "Lower bound",
            f"ε ≥ {facts['epsilon_lower_bound']:.2f} with {facts['confidence']:.0%} confidence "
            f"({guesses}; all would give {facts['highest_possible_bound']:.2f})",
        ),
        ("Verdict", _VERDICTS[facts["verdict"]].format(faults=faults)),
    ]
    lines = ["", *format_rows(rows)]
    if facts["checks"]:
        lines += ["", *_describe_checks(facts)]
    if runs := facts["exposure"]:
        lines += ["", "Median exposure of planted phrases in bits; chance is 1"]
        lines.append("".join(f"{cell:>13}" for cell in ("holders", "repetitions", *runs)))
        for kinds in zip(*runs.values(), strict=True):
            medians = (f"{statistics.median(kind['exposures']):.1f}" for kind in kinds)
            cells = (kinds[0]["holders"], kinds[0]["repetitions"], *medians)
            lines.append("".join(f"{cell:>13}" for cell in cells))
    return "\n".join([*lines, "", f"Saved in {facts['out']}", *(f"- {n}" for n in facts["notes"])])


def _describe_checks(facts: dict[str, Any]) -> list[str]:
    row = "{:<29}{:>8}{:>10}{:>16}  {}".format
    lines = [row("Against the ledger", "Due", "Measured", "Smallest fault", "")]
    for name, check in facts["checks"].items():
        smallest = "none" if check["smallest_fault"] is None else f"{check['smallest_fault']:.3f}"
        due, mark = 0 if name.startswith("reuse") else 1, "" if check["passed"] else "FAILED"
        lines.append(row(_CHECKS[name][0], due, f"{check['measured']:.3f}", smallest, mark))
    return [
        *map(str.rstrip, lines),
        f"The smallest fault is the nearest value that would have been caught {facts['power']:.0%} "
        "of the time.",
        f"False alarms: at most about 1 audit in {1 / facts['false_alarm_rate']:,.0f}.",
    ]
