"""`fedpriv audit`."""

import statistics
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from fedpriv.accounting.accountants import Guarantee
from fedpriv.cli.options import Json, answer, setting_flags
from fedpriv.cli.simulate import given_settings
from fedpriv.errors import InputError
from fedpriv.runs.folder import RunFolder
from fedpriv.runs.settings import Settings

_NEED_A_RUN_FOLDER = {"resume", "snapshot_every", "tensorboard", "diagnostics"}
_VERDICTS = {
    "consistent": "Consistent: the attack found no more than the claim allows.",
    "refuted": "REFUTED: the attack found more than the claim allows. Please report this.",
    "not private": "NOT PRIVATE: the run has no noise.",
}


@setting_flags(Settings.model_fields.keys() - _NEED_A_RUN_FOLDER)
def audit(
    config: Annotated[Path | None, Argument(help="A TOML file of settings.")] = None,
    json: Json = False,
    **flags: Any,
) -> None:
    """Attack a simulated run with canary users and secret phrases, to test its ε.

    It also trains without noise, so give it data that need no protection.
    """
    given = {k: v for k, v in given_settings(config, flags).items() if k not in _NEED_A_RUN_FOLDER}
    if "ledger" in given:
        raise InputError("An audit is not private, so no `ledger` can pay for it; leave that out.")
    with RunFolder(given["out"]).all_or_nothing(), redirect_stdout(sys.stderr):
        from fedpriv.analysis.audit import audit as attack

        facts = attack(given)
    answer(json, facts, _describe(facts))
    if facts["verdict"] == "refuted":
        raise SystemExit(1)


def _describe(facts: dict[str, Any]) -> str:
    guesses = f"{facts['correct_guesses']} of {facts['guesses']} guesses right"
    rows = [
        ("Claimed", str(Guarantee(facts["epsilon"], facts["delta"], facts["accountant"]))),
        ("Estimate", f"ε ≈ {facts['epsilon_estimate']:.2f}, from one run; not a bound"),
        (
            "Lower bound",
            f"ε ≥ {facts['epsilon_lower_bound']:.2f} with {facts['confidence']:.0%} confidence "
            f"({guesses}; all would give {facts['highest_possible_bound']:.2f})",
        ),
        ("Verdict", _VERDICTS[facts["verdict"]]),
    ]
    lines = ["", *(f"{label:<13}{text}" for label, text in rows)]
    if runs := facts["exposure"]:
        lines += ["", "Median exposure of planted phrases in bits; chance is 1"]
        lines.append("".join(f"{cell:>13}" for cell in ("holders", "repetitions", *runs)))
        for kinds in zip(*runs.values(), strict=True):
            medians = (f"{statistics.median(kind['exposures']):.1f}" for kind in kinds)
            cells = (kinds[0]["holders"], kinds[0]["repetitions"], *medians)
            lines.append("".join(f"{cell:>13}" for cell in cells))
    return "\n".join([*lines, "", f"Saved in {facts['out']}", *(f"- {n}" for n in facts["notes"])])
