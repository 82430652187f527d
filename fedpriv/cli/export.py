"""`fedpriv export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedpriv.cli.options import Json, answer
from fedpriv.runs.export import export_model
from fedpriv.runs.folder import RunFolder


def export(
    run: Annotated[Path, Argument(help="A run folder.")],
    out: Annotated[Path, Option(help="A new folder for the model.")],
    json: Json = False,
) -> None:
    """Write a run's LSTM as ONNX, or its pretrained model as transformers and peft load it."""
    sizes = export_model(RunFolder(run), out)
    lines = [f"{size / 1000:>9,.0f} kB  {out / name}" for name, size in sizes.items()]
    answer(json, {"out": str(out.absolute()), "bytes": sizes}, "\n".join(lines))
