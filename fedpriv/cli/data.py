"""`fedpriv data`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fedpriv.cli.options import Json, answer, setting_flags
from fedpriv.runs.config.layers import gather
from fedpriv.runs.config.settings import names_under
from fedpriv.runs.output.progress import Display
from fedpriv.runs.tasks.defaults import complete
from fedpriv.runs.tasks.registry import family_for

_UNUSED = {"data", "eval_tokens", "head_words", "score_on", "validation", "vocabulary_epsilon"}
_UNUSED |= {"test_data", "test_split", "allow_test_overlap", "pixel_mean", "pixel_std"}
_FLAGS = (names_under("Data", "Images") | {"preset", "alphabet", "quiet"}) - _UNUSED


@setting_flags(_FLAGS)
def data(
    paths: Annotated[
        list[str] | None, Argument(help="Files, folders, globs or Hugging Face data sets.")
    ] = None,
    config: Annotated[Path | None, Option(help="A TOML file of settings.")] = None,
    json: Json = False,
    **flags: Any,
) -> None:
    """Show what is read from the data, and what a run would use of it. This is not private."""
    given = gather(config, flags | {"data": paths or None})
    settings = complete(given)
    with Display(settings.running.quiet) as display:
        display.stage("Preparing the data")
        facts, lines = family_for(given).survey(settings, display.rows_read)
    answer(json, facts, "\n".join([*lines, "\nThese counts are exact, and so not private."]))
