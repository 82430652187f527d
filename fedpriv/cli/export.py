"""`fedpriv export`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fedpriv.accounting.accountants import Guarantee
from fedpriv.cli.options import Json, answer
from fedpriv.labelled_lines import Row, format_result
from fedpriv.runs.export.folder import export_model
from fedpriv.runs.output.progress import format_scores
from fedpriv.runs.store.folder import RunFolder


def export(
    run: Annotated[Path, Argument(help="A run folder.")],
    out: Annotated[Path, Option(help="A new folder for the model.")],
    measure: Annotated[
        bool, Option(help="Score each ONNX file on the run's test data, which are read again.")
    ] = True,
    json: Json = False,
) -> None:
    """Write a built-in network as ONNX, or a pretrained model as transformers and peft load it."""
    about = export_model(RunFolder(run), out, measure=measure)
    sizes = {path.name: path.stat().st_size for path in sorted(out.iterdir())}
    privacy, traced = about["privacy"], about["run"]
    rows = [
        ("Privacy", str(Guarantee(privacy["epsilon"], privacy["delta"], privacy["accountant"]))),
        *_score_rows(about["scores"]),
        ("Run", f"{traced['run_id']}, fedpriv {traced['version'] or 'of unknown version'}"),
        ("SHA-256", f"{traced['model_sha256']} (the run's model.safetensors)"),
    ]
    lines = [f"{size / 1000:>9,.0f} kB  {out / name}" for name, size in sizes.items()]
    facts = {"out": str(out.absolute()), "bytes": sizes, "privacy": privacy, **traced}
    text = "\n".join([*lines, format_result(rows, privacy["notes"])])
    answer(json, facts | {"scores": about["scores"]}, text)


def _score_rows(scores: dict[str, Any]) -> Iterator[Row]:
    if scores["run"]:
        yield "In the run", format_scores(scores["run"])
    for name, measured in scores["files"].items():
        yield name, format_scores(measured)
    if scores["not_measured"]:
        yield "Not measured", scores["not_measured"]
