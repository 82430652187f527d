"""The small print of a run."""

from typing import Any

from fedpriv.runs.opening import OpenRun


def disclosures(run: OpenRun, summary: dict[str, Any], *, evaluated: bool) -> list[str]:
    """Return what a reader of the run's ε also needs to know."""
    settings, notes = run.settings, []
    if summary["epsilon"] == float("inf"):
        notes.append("NOT PRIVATE: a release behind this model had no noise, or δ is too small.")
    if summary["seeded"]:
        notes.append("Seeded: the noise can be reproduced, so this is unfit for real private data.")
    if summary["rounds"] < settings.rounds:
        notes.append(
            f"Stopped after {summary['rounds']} of {settings.rounds} rounds: interrupted rounds "
            "stay charged, and another would exceed the budget."
        )
    if summary["imported_releases"]:
        notes.append(f"ε includes {summary['imported_releases']} releases from earlier runs.")
    if settings.schedule or settings.clipping == "adaptive":
        notes.append("The clip norm and noise are the last round's; the ledger has every round's.")
    if settings.init_round is not None and settings.ledger is None:
        notes.append(
            "Other forks of the same run are not counted; one shared ledger would add them."
        )
    if summary["private_vocabulary"]:
        notes.append("ε and δ include the private vocabulary.")
    if summary["delta"] > 1 / summary["users"]:
        notes.append("δ is above 1 / users, which allows a whole user's data to be exposed.")
    names = {"users": "number", "total_weight": "total weight"}
    if counted := [word for name, word in names.items() if name in run.manifest.counted]:
        notes.append(
            f"The training users' {' and '.join(counted)} came from the data: assumed public."
        )
    if evaluated:
        scored = "validation" if settings.validation else "evaluation"
        notes.append(f"The users held out for {scored} are not protected.")
    elif settings.preset is not None:
        notes.append("No user is held out, so nothing was evaluated.")
    if run.folder is not None and run.folder.diagnostics.exists():
        notes.append("Diagnostics are exact and NOT PRIVATE; do not share them.")
    is_lstm = settings.preset is not None and settings.model is None
    if is_lstm and settings.backend == "auto" and summary["backend"] == "pytorch":
        notes.append("The native kernel is not built, so this run used the slower PyTorch path.")
    notes.append("ε covers this run alone; tuning and other runs on these users are not counted.")
    return notes
