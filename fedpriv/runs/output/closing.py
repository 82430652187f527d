"""The text that ends a run."""

from typing import Any

from fedpriv.accounting.accountants import Guarantee, format_epsilon, is_private
from fedpriv.nextword.predict import suggest
from fedpriv.runs.output.progress import format_scores
from fedpriv.runs.output.projected_epsilon import describe_projection
from fedpriv.runs.output.summary import Run
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.tasks.text.task import load_text_model

_PROMPTS = ("how are", "i want to", "what do")  # fixed, since users' own words are private


def closing_summary(run: Run) -> str:
    """Return what was trained, at what privacy, how well it does, and the small print."""
    facts = run.summary
    unit = (
        "each training user's updates" if "zero_out" in facts["caveats"] else "each training user"
    )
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
    if facts["mechanism"] == "ftrl":
        turns, gap = facts["max_participations"], facts["min_separation"]
        rows.insert(2, ("", f"DP-FTRL: at most {turns} turns a user, {gap} or more rounds apart"))
    if "ledger_epsilon" in facts:
        rows.insert(1, ("", _shared_total(facts)))
    if facts["projection"]:
        rows.insert(1, ("", f"not a guarantee: {describe_projection(facts['projection'])}"))
    if facts["initial_metrics"]:
        rows.append(("Before", format_scores(facts["initial_metrics"])))
    if run.metrics:
        rows.append(("Scores", format_scores(run.metrics)))
    if facts["baseline_top1"] is not None:
        rows.append(("", f"guessing the most frequent word: top-1 {facts['baseline_top1']:.1%}"))
    if run.out is not None:
        folder = RunFolder(run.out)
        if not folder.read_manifest().own_task:
            loaded = load_text_model(folder)
            for index, prompt in enumerate(_PROMPTS):
                words = ", ".join(word for word, _ in suggest(*loaded, prompt, 3))
                rows.append(("" if index else "Samples", f"{prompt} → {words}"))
        rows += [("Saved in", str(folder.path)), ("Plot", str(folder.plot))]
    lines = [f"{label:<10}{text}" for label, text in rows]
    return "\n".join(["", *lines, "", *(f"- {note}" for note in facts["notes"])])


def _shared_total(facts: dict[str, Any]) -> str:
    text = f"ε = {format_epsilon(facts['ledger_epsilon'])} in the shared ledger"
    if not is_private(facts["ledger_epsilon"]):
        text += " (not private)"
    if "ledger_left" in facts:
        text += f", with {facts['ledger_left']:.1%} of its cap left"
    if facts["ledger_caveats"]:
        text += f"; caveats below: {', '.join(facts['ledger_caveats'])}"
    return text
