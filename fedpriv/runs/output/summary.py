"""What a finished run returns, and what it must disclose."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from fedpriv.accounting.ledger import Ledger
from fedpriv.accounting.total import Total
from fedpriv.durable import replace_file
from fedpriv.runs.output.disclosures import disclosures, privacy_facts
from fedpriv.runs.output.projected_epsilon import projected_epsilon
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.model_file import save_model
from fedpriv.runs.store.records import write_records
from fedpriv.runs.store.run_store import RunStore
from fedpriv.runs.tasks.registry import family_of, summary_scores
from fedpriv.training.parameters import load_arrays


@dataclass(frozen=True, kw_only=True, repr=False)
class Run:
    """What training returns, which `fedpriv.Run` presents.

    `epsilon` is that of everything in `ledger`, and infinite without noise.
    """

    model: nn.Module
    epsilon: float
    delta: float
    accountant: str
    metrics: dict[str, float]  # the final evaluation
    history: list[dict[str, Any]]  # the lines of metrics.jsonl
    summary: dict[str, Any]  # what `fedpriv simulate --json` prints
    ledger: Ledger
    out: Path | None
    save: Callable[[RunFolder], None]  # writes its results into an empty folder


def finish(
    run: RunStore,
    model: nn.Module,
    scores: dict[str, float],
    per_user: dict[str, Any] | None,
    backend: str,
    model_files: Mapping[str, bytes],
) -> Run:
    """Sum the run up, and write its last files. `TaskData.model_files` gives those of its model."""
    settings, manifest, ledger = run.settings, run.manifest, run.ledger
    privacy, constants = settings.privacy, manifest.constants
    spent = ledger.guarantee(constants.delta, privacy.accountant)
    last = [charge.release for charge in ledger if charge.run == manifest.id][-1]
    cohort = float(constants.users_per_round)
    shared = None
    if privacy.ledger is not None:
        shared = Total.of(Ledger(privacy.ledger), spent.delta, privacy.accountant)
    summary: dict[str, Any] = {
        **run.identity(model).facts(),
        "algorithm": settings.training.algorithm,
        "users": constants.users,
        "users_per_round": int(cohort) if cohort.is_integer() else cohort,
        "rounds": run.checkpoint.round,
        "charged_rounds": run.charged_rounds(),
        "imported_releases": sum(charge.run != manifest.id for charge in ledger),
        "private_vocabulary": any(charge.release.kind == "vocabulary" for charge in ledger),
        "sampling_rate": last.sampling_rate,
        "noise_multiplier": last.noise_multiplier,
        "noise_std": last.noise_std,
        "clip_norm": last.clip_norm,
        "clipping": last.clipping,
        "estimator": last.estimator,
        "mechanism": last.mechanism,
        **last.constants,
        "helper": privacy.helper,
        "parameters": run.checkpoint.coordinates,
        **privacy_facts(manifest, ledger, run.folder, spent),
        **(_shared_facts(shared) if shared else {}),
        "projection": projected_epsilon(manifest, ledger),
        **summary_scores(scores),
        "metrics": scores,
        "per_user": per_user,
        "initial_metrics": manifest.initial_metrics,
        "backend": backend,
        "out": settings.running.out,
    }
    summary["notes"] = _notes(run, summary, shared)
    if per_user is not None and run.folder is not None:
        from fedpriv.runs.output.per_user_plot import plot_per_user  # matplotlib is slow to load

        replace_file(run.folder.per_user_plot, plot_per_user(per_user))
    run.finish(model, summary, partial(_plot, run.history, summary))
    return Run(
        model=model.eval(),
        **vars(spent),
        metrics=scores,
        history=run.history,
        summary=summary,
        ledger=ledger,
        out=run.folder.path if run.folder else None,
        save=partial(_save, run, model, model_files),
    )


def _save(
    run: RunStore, model: nn.Module, model_files: Mapping[str, bytes], folder: RunFolder
) -> None:
    """Write what statements, plots and exports read, for a run that has no folder of its own."""
    released = copy.deepcopy(model)
    load_arrays(released, run.checkpoint.arrays)  # the caller may have trained the model further
    save_model(folder.model, released)
    for name, content in model_files.items():
        replace_file(folder.path / name, content)
    Ledger(folder.ledger).include(run.ledger)
    write_records(folder.metrics, run.history)
    folder.write_manifest(run.manifest)


def _notes(run: RunStore, summary: Mapping[str, Any], shared: Total | None) -> list[str]:
    notes, planned = [], run.settings.training.rounds
    if summary["rounds"] < planned:
        notes.append(
            f"Stopped after {summary['rounds']} of {planned} rounds: interrupted rounds stay "
            "charged, and another would exceed the budget."
        )
    if spoilt := sum(bool(line.get("spoilt")) for line in run.history):
        notes.append(
            f"{spoilt:,} of the rounds were SPOILT by a false upload or a false answer from the "
            "helper. They were charged, and taught the model nothing."
        )
    family = family_of(run.manifest)
    notes += family.remarks(run.settings, summary) + family.scoring_notes(run.settings)
    notes += disclosures(
        run.manifest, run.ledger, run.folder, summary["epsilon"], evaluated=bool(summary["metrics"])
    )
    if shared is not None:
        further = [note for note in shared.notes if note not in notes]
        notes += [f"Shared ledger. {note}" for note in (*further, shared.describe_cap())]
    return notes


def _plot(history: Sequence[Mapping[str, Any]], summary: Mapping[str, Any]) -> bytes:
    from fedpriv.runs.output.plot import plot_run  # matplotlib is slow to load

    return plot_run(history, summary)


def _shared_facts(shared: Total) -> dict[str, Any]:
    facts = {
        "ledger_epsilon": shared.epsilon,
        "ledger_neighbours": shared.neighbours,
        "ledger_caveats": shared.caveats,
    }
    if shared.cap is None:
        return facts
    return facts | {"ledger_left": shared.cap_left, "ledger_cap_holds": shared.cap_holds}
