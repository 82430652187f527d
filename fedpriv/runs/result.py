"""What a finished run returns, and what it must disclose."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from fedpriv.accounting.ledger import Ledger
from fedpriv.durable import replace_file
from fedpriv.privacy.release import Release
from fedpriv.runs.checkpoint import save_model
from fedpriv.runs.folder import to_json
from fedpriv.runs.opening import OpenRun
from fedpriv.runs.settings import Settings
from fedpriv.runs.state import State

_RELEASE_FACTS = (
    "sampling_rate",
    "noise_multiplier",
    "noise_std",
    "clip_norm",
    "clipping",
    "estimator",
)
_TEXT_SCORES = ("top1", "top3", "top5", "perplexity", "baseline_top1")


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


def finish(
    run: OpenRun,
    settings: Settings,
    state: State,
    release: Release,
    scores: dict[str, float],
    backend: str,
) -> Run:
    """Sum the run up, and write its last files. `settings` include the derived constants."""
    spent = state.ledger.guarantee(settings.delta or 0.0, settings.accountant)
    charged, cohort = state.charged_rounds(run.manifest.id), settings.users_per_round or 0.0
    summary: dict[str, Any] = {
        "algorithm": settings.algorithm,
        "users": settings.users,
        "users_per_round": int(cohort) if cohort.is_integer() else cohort,
        "rounds": state.checkpoint.round,
        "charged_rounds": charged,
        "imported_releases": sum(charge.run != run.manifest.id for charge in state.ledger),
        "private_vocabulary": any(charge.release.kind == "vocabulary" for charge in state.ledger),
        **{name: getattr(release, name) for name in _RELEASE_FACTS},
        "seeded": any(charge.release.seeded for charge in state.ledger),
        "parameters": sum(array.size for array in state.checkpoint.arrays.values()),
        **vars(spent),
        **{name: scores.get(name) for name in _TEXT_SCORES},
        "metrics": scores,
        "initial_metrics": run.manifest.initial_metrics,
        "backend": backend,
        "out": settings.out,
    }
    summary["notes"] = _disclosures(run, summary, evaluated=bool(scores))
    if run.folder is not None:
        from fedpriv.runs.plot import plot_run

        save_model(run.folder.model, state.model)
        replace_file(run.folder.summary, to_json(summary, indent=2).encode() + b"\n")
        replace_file(run.folder.plot, plot_run(state.history, summary))
    return Run(
        model=state.model.eval(),
        **vars(spent),
        metrics=scores,
        history=state.history,
        summary=summary,
        ledger=state.ledger,
        out=run.folder.path if run.folder else None,
    )


def _disclosures(run: OpenRun, summary: dict[str, Any], *, evaluated: bool) -> list[str]:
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
