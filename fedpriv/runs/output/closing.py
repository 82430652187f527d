"""The text that ends a run."""

from typing import Any

from fedpriv.accounting.accountants import Guarantee, format_epsilon, is_private
from fedpriv.accounting.caveats import is_void, protected_unit
from fedpriv.labelled_lines import format_result
from fedpriv.privacy.registry import mechanism_named
from fedpriv.runs.output.per_user import per_user_rows
from fedpriv.runs.output.progress import format_scores
from fedpriv.runs.output.projected_epsilon import describe_projected_epsilon
from fedpriv.runs.output.summary import Run
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.tasks.registry import family_of


def closing_summary(run: Run) -> str:
    """Return what was trained, at what privacy, how well it does, and the small print."""
    facts = run.summary
    unit = protected_unit(facts["caveats"])
    if is_void(facts["caveats"]):
        unit += ", but VOID: test users also trained"
    rows = [
        ("Privacy", f"{Guarantee(run.epsilon, run.delta, run.accountant)} for {unit}"),
        (
            "Training",
            f"{facts['algorithm']}, {facts['rounds']:,} rounds ({facts['charged_rounds']:,} "
            f"charged), {facts['users_per_round']:,} of {facts['users']:,} users expected a round",
        ),
        (
            "Noise",
            f"multiplier {facts['noise_multiplier']:g}, clip norm {facts['clip_norm']:g}, "
            f"standard deviation {facts['noise_std']:.3g}",
        ),
        ("Model", f"{facts['parameters']:,} parameters, {facts['backend']} backend"),
    ]
    if facts.get("helper"):
        rows.insert(3, ("", "from each of two servers, so √2 times that in all"))
    mechanism = mechanism_named(facts["mechanism"]).from_constants(facts)
    if constants := mechanism.describe():
        rows.insert(2, ("", f"{mechanism.title}: {constants}"))
    if "ledger_epsilon" in facts:
        rows.insert(1, ("", _shared_total(facts)))
    if facts["projection"]:
        rows.insert(1, ("", f"not a guarantee: {describe_projected_epsilon(facts['projection'])}"))
    if facts["initial_metrics"]:
        rows.append(("Before", format_scores(facts["initial_metrics"])))
    if run.metrics:
        rows.append(("Projected" if facts["projection"] else "Scores", format_scores(run.metrics)))
    if run.out is not None:
        folder = RunFolder(run.out)
        rows += family_of(folder.read_manifest()).closing_rows(facts, folder)
    rows += per_user_rows(facts.get("per_user"))
    rows.append(("Run", f"{facts['run_id']}, fedpriv {facts['version'] or 'of unknown version'}"))
    if run.out is not None:
        rows.append(("SHA-256", f"{facts['model_sha256']} (model.safetensors)"))
        rows += [("Saved in", str(run.out)), ("Plot", str(RunFolder(run.out).plot))]
    return format_result(rows, facts["notes"])


def _shared_total(facts: dict[str, Any]) -> str:
    text = f"ε = {format_epsilon(facts['ledger_epsilon'])} in the shared ledger"
    if not is_private(facts["ledger_epsilon"]):
        text += " (not private)"
    if "ledger_left" in facts:
        text += f", with {facts['ledger_left']:.1%} of its cap left (ε does not add up linearly)"
    if facts["ledger_caveats"]:
        text += f"; see its caveats below ({', '.join(facts['ledger_caveats'])})"
    return text
