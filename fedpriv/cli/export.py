"""`fedpriv export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedpriv.accounting.accountants import Guarantee
from fedpriv.cli.options import Json, answer
from fedpriv.runs.output.export import describe_privacy, export_model
from fedpriv.runs.store.folder import RunFolder


def export(
    run: Annotated[Path, Argument(help="A run folder.")],
    out: Annotated[Path, Option(help="A new folder for the model.")],
    json: Json = False,
) -> None:
    """Write a built-in network as ONNX, or a pretrained model as transformers and peft load it."""
    folder = RunFolder(run)
    sizes = export_model(folder, out)
    privacy = describe_privacy(folder, folder.read_manifest())
    spent = Guarantee(privacy["epsilon"], privacy["delta"], privacy["accountant"])
    lines = [f"{size / 1000:>9,.0f} kB  {out / name}" for name, size in sizes.items()]
    lines += ["", f"Privacy: {spent}", *(f"- {note}" for note in privacy["notes"])]
    answer(json, {"out": str(out.absolute()), "bytes": sizes, "privacy": privacy}, "\n".join(lines))
