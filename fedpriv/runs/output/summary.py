"""What a finished run returns, and what it must disclose."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from fedpriv.accounting.ledger import Ledger
from fedpriv.accounting.total import Total
from fedpriv.durable import replace_file
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.opening import OpenRun
from fedpriv.runs.output.disclosures import disclosures, privacy_facts
from fedpriv.runs.output.projected_epsilon import project
from fedpriv.runs.store.checkpoint import save_model
from fedpriv.runs.store.folder import to_json
from fedpriv.runs.store.restore import State

_RELEASE_FACTS = (
    "sampling_rate",
    "noise_multiplier",
    "noise_std",
    "clip_norm",
    "clipping",
    "estimator",
)
TEXT_SCORES = ("top1", "top3", "top5", "perplexity", "baseline_top1")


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
    scores: dict[str, float],
    backend: str,
) -> Run:
    """Sum the run up, and write its last files. `settings` include the derived constants."""
    spent = state.ledger.guarantee(settings.delta or 0.0, settings.accountant)
    charged, cohort = state.charged_rounds(run.manifest.id), settings.users_per_round or 0.0
    *_, release = (charge.release for charge in state.ledger if charge.run == run.manifest.id)
    shared = None
    if settings.ledger is not None:
        shared = Total.of(Ledger(settings.ledger), spent.delta, settings.accountant)
    summary: dict[str, Any] = {
        "algorithm": settings.algorithm,
        "users": settings.users,
        "users_per_round": int(cohort) if cohort.is_integer() else cohort,
        "rounds": state.checkpoint.round,
        "charged_rounds": charged,
        "imported_releases": sum(charge.run != run.manifest.id for charge in state.ledger),
        "private_vocabulary": any(charge.release.kind == "vocabulary" for charge in state.ledger),
        **{name: getattr(release, name) for name in _RELEASE_FACTS},
        "mechanism": settings.mechanism,
        **{
            name: value
            for name, value in (release.ftrl or {}).items()
            if name not in ("id", "step")
        },
        "parameters": sum(array.size for array in state.checkpoint.arrays.values()),
        **privacy_facts(run.manifest, state.ledger, run.folder, spent),
        **(_shared_facts(shared) if shared else {}),
        "projection": project(run.manifest, state.ledger),
        **{name: scores.get(name) for name in TEXT_SCORES},
        "metrics": scores,
        "initial_metrics": run.manifest.initial_metrics,
        "backend": backend,
        "out": settings.out,
    }
    notes = disclosures(
        run.manifest, state.ledger, run.folder, spent.epsilon, evaluated=bool(scores)
    )
    summary["notes"] = [*_remarks(settings, summary), *notes]
    if shared is not None:
        further = [note for note in shared.notes if note not in summary["notes"]]
        summary["notes"] += [f"Shared ledger. {n}" for n in (*further, shared.describe_cap())]
    if run.folder is not None:
        from fedpriv.runs.output.plot import plot_run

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


def _remarks(settings: Settings, summary: dict[str, Any]) -> Iterator[str]:
    if summary["rounds"] < settings.rounds:
        yield (
            f"Stopped after {summary['rounds']} of {settings.rounds} rounds: interrupted rounds "
            "stay charged, and another would exceed the budget."
        )
    before = (summary["initial_metrics"] or {}).get("perplexity")
    if before and (summary["perplexity"] or 0) > 1.02 * before:
        yield "The private rounds made the model worse; try a lower server_lr, or larger cohorts."
    is_lstm = settings.preset is not None and settings.model is None
    if is_lstm and settings.backend == "auto" and summary["backend"] == "pytorch":
        yield "The native kernel is not built, so this run used the slower PyTorch path."


def _shared_facts(shared: Total) -> dict[str, Any]:
    facts = {
        "ledger_epsilon": shared.epsilon,
        "ledger_neighbours": shared.neighbours,
        "ledger_caveats": shared.caveats,
    }
    if shared.cap is None:
        return facts
    return facts | {"ledger_left": shared.cap_left, "ledger_cap_holds": shared.cap_holds}
