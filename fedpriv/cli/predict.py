"""`fedpriv predict`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedpriv.cli.options import Json, answer
from fedpriv.errors import require_count
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.tasks.registry import family_of


def predict(
    run: Annotated[Path, Argument(help="A run folder.")],
    text: Annotated[str, Argument(help="The text so far, or the path of an image.")],
    top: Annotated[int, Option(help="How many answers to show.")] = 5,
    json: Json = False,
) -> None:
    """Suggest the next word or character, or an image's class, with a run's model."""
    require_count("top", top)
    folder = RunFolder(run)
    best = family_of(folder.read_manifest()).load_model(folder).suggest(text, top)
    words, chances = map(list, zip(*best, strict=True))
    lines = [f"{chance:6.1%}  {word if word.strip() else repr(word)}" for word, chance in best]
    answer(json, {"suggestions": words, "probabilities": chances}, "\n".join(lines))
