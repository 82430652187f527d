"""`fedpriv data`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fedpriv.cli.options import Json, answer, setting_flags
from fedpriv.data.prepare import prepare
from fedpriv.labelled_lines import format_rows
from fedpriv.runs.config.layers import gather
from fedpriv.runs.config.settings import Settings, names_under
from fedpriv.runs.output.progress import Display
from fedpriv.runs.tasks.defaults import complete
from fedpriv.runs.tasks.text.corpus import listed_vocabulary, read_options, survey

_UNUSED = {"data", "eval_tokens", "head_words", "score_on", "validation", "vocabulary_epsilon"}
_FLAGS = (names_under("Data") | {"preset", "quiet"}) - _UNUSED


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
    settings = complete(gather(config, flags | {"data": paths or None}))
    vocabulary = listed_vocabulary(settings)
    with Display(settings.running.quiet) as display:
        display.stage("Preparing the data")
        store = prepare(
            settings.reading.data, read_options(settings.reading), vocabulary, display.rows_read
        )
    facts = survey(store, settings)
    answer(json, facts, _describe(facts, settings, len(vocabulary.words)))


def _describe(facts: dict[str, Any], settings: Settings, words: int) -> str:
    spread = facts["tokens_by_percentile"]
    names = {"0": "least", "50": "median", "100": "most"}
    rows = [
        *(("Read", f"{count:,} × {kind}") for kind, count in facts["detected"].items()),
        ("Rows", f"{facts['rows']:,}"),
        *(("  skipped", f"{count:,} {reason}") for reason, count in facts["skipped"].items()),
        ("Users", f"{facts['users']:,}"),
        ("Tokens", f"{facts['tokens']:,}"),
        ("  a user", ", ".join(f"{names.get(p, p + '%')} {n:,}" for p, n in spread.items())),
        ("  unknown", f"{facts['oov_rate']:.1%} are outside the vocabulary of {words:,} words"),
        (
            "Too small",
            f"{facts['dropped_users']:,} users with {facts['dropped_tokens']:,} tokens "
            f"(--min-tokens {settings.text.min_tokens})",
        ),
        (
            "Held out",
            f"{facts['held_out_users']:,} users (--held-out {settings.holdout.held_out:g})",
        ),
        (
            "Cut short",
            f"{facts['truncated_users']:,} users lose {facts['truncated_tokens']:,} tokens "
            f"(--tokens-per-user {settings.text.tokens_per_user})",
        ),
        ("Training", f"{facts['training_users']:,} users, {facts['training_tokens']:,} tokens"),
    ]
    lines = format_rows(rows)
    if facts["oov_rate"] > 0.5:
        lines.append("\nMost words are unknown: check --language and --text-column.")
    return "\n".join([*lines, "\nThese counts are exact, and so not private."])
