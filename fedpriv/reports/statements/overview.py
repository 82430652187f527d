"""What a report says of many runs together, in the place of a statement for each."""

from collections.abc import Iterable, Sequence

from fedpriv.accounting.accountants import format_delta, format_epsilon, is_private
from fedpriv.accounting.detection import FALSE_ALARMS, format_rate
from fedpriv.labelled_lines import Table
from fedpriv.reports.series import Series, epsilon_cell
from fedpriv.reports.statements.statement import Statement
from fedpriv.versions import package_version


def guarantee_table(series: Sequence[Series], statements: Sequence[Statement]) -> Table:
    """Return a row for each series, from the statement of its costliest run."""
    rows = []
    for one, statement in zip(series, statements, strict=True):
        run, known = one.costliest, statement.known_cohorts_epsilon
        rows.append(
            [
                one.label,
                epsilon_cell(run.privacy),
                format_delta(statement.delta),
                "" if statement.detection_rate is None else format_rate(statement.detection_rate),
                format_epsilon(known) + ("" if is_private(known) else " (not private)"),
                f"{run.constants.mechanism.title}, z = {run.constants.noise_multiplier:g}",
                f"{run.rounds:,} × {run.constants.users_per_round:,g}",
                " ".join(statement.caveats),
            ]
        )
    detection = f"Detected at {FALSE_ALARMS:.0%} false alarms, at most"
    header = ["Run", "True ε", "δ", detection, "ε if the cohorts are known"]
    return Table([*header, "Noise", "Rounds × cohort", "Caveats"], rows)


def common_sections(statements: Sequence[Statement]) -> dict[str, list[str]]:
    """Return each of the statements' conditions once, whichever of the runs it is true of."""
    return {
        "Unit": _once(f"The unit is {one.unit}." for one in statements),
        "Trust model": _once(one.trust_model for one in statements),
        "Assumptions": _once(line for one in statements for line in one.assumptions),
        "Not covered": _once(line for one in statements for line in one.not_covered),
    }


def facts_table(series: Sequence[Series], statements: Sequence[Statement]) -> Table:
    """Return the data, the size of the model and the versions behind the runs."""
    runs = [run for one in series for run in one.runs.values()]
    libraries = (run.identity.libraries.items() for run in runs)
    facts = {
        "Data": [one.data for one in statements],
        "Users scored": [_count(run.scored_users) for run in runs],
        "Trained parameters": [_count(run.identity.parameters) for run in runs],
        "Trained by": [run.identity.describe_software() for run in runs],
        "Libraries": [", ".join(map(" ".join, own)) or "not recorded" for own in libraries],
        "Reported by": [f"fedpriv {package_version()}"],
    }
    return Table(["Fact", "Value"], [[name, "; ".join(_once(own))] for name, own in facts.items()])


def identity_table(series: Sequence[Series]) -> Table:
    """Return each run's id and its model's hash."""
    rows = []
    for one in series:
        for run in one.runs.values():
            digest = run.identity.model_sha256 or "unknown"
            if run.identity.is_model_changed:
                digest += " (the file has been CHANGED since)"
            rows.append([run.folder.path.name, run.identity.run_id, digest])
    return Table(["Folder", "Run id", "SHA-256 of model.safetensors"], rows)


def _count(number: int | None) -> str:
    return "not recorded" if number is None else f"{number:,}"


def _once(lines: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(lines))
