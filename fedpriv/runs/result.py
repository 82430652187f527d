"""What a finished run returns, and what it must disclose."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from fedpriv.accounting.ledger import Ledger
from fedpriv.runs.opening import OpenRun


@dataclass(frozen=True, kw_only=True, repr=False)
class Run:
    """A finished run. `epsilon` is that of everything in `ledger`, and infinite without noise."""

    model: nn.Module
    epsilon: float
    delta: float
    accountant: str
    metrics: dict[str, float]  # the final evaluation
    history: list[dict[str, Any]]  # the lines of metrics.jsonl
    summary: dict[str, Any]  # what `fedpriv simulate --json` prints
    ledger: Ledger
    out: Path | None

    def __repr__(self) -> str:
        return f"Run(epsilon={self.epsilon}, delta={self.delta:g}, metrics={self.metrics})"


def disclosures(run: OpenRun, summary: dict[str, Any], *, evaluated: bool) -> list[str]:
    """Return what a reader of the run's ε also needs to know."""
    settings, notes = run.settings, []
    if summary["epsilon"] == float("inf"):
        notes.append("NOT PRIVATE: at least one release behind this model has no bound at this δ.")
    if summary["seeded"]:
        notes.append("Seeded: the noise can be reproduced, so this is unfit for real private data.")
    if summary["rounds"] < settings.rounds:
        notes.append(
            f"Stopped after {summary['rounds']} of {settings.rounds} rounds: interrupted rounds "
            "stay charged, and another would exceed the budget."
        )
    if summary["imported_releases"]:
        notes.append(f"ε includes {summary['imported_releases']} releases from earlier runs.")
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
        notes.append("The users held out for evaluation are not protected.")
    elif settings.preset is not None:
        notes.append("No user is held out, so nothing was evaluated.")
    if run.folder is not None and run.folder.diagnostics.exists():
        notes.append("Diagnostics are exact and NOT PRIVATE; do not share them.")
    is_lstm = settings.preset is not None and settings.model is None
    if is_lstm and settings.backend == "auto" and summary["backend"] == "pytorch":
        notes.append("The native kernel is not built, so this run used the slower PyTorch path.")
    notes.append("ε covers this run alone; tuning and other runs on these users are not counted.")
    return notes
