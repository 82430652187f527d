"""`fedpriv pretrain`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fedpriv.cli.options import Json, answer, resumable, setting_flags
from fedpriv.cli.simulate import given_settings
from fedpriv.errors import InputError
from fedpriv.labelled_lines import format_result
from fedpriv.runs.config.groups import BenchmarkSettings
from fedpriv.runs.config.layers import gather, overlay
from fedpriv.runs.config.settings import NOISE_SETTINGS, names_under
from fedpriv.runs.opening import is_bare, open_run
from fedpriv.runs.output.cautions import protect_shared_ledger
from fedpriv.runs.output.progress import format_scores
from fedpriv.runs.store.folder import RunFolder

_RENAMED = ("rounds", "users_per_round", "server_lr")  # here they stand for their public_ twins
_FLAGS = {
    *names_under("Data", "Model", "Training", "Distillation", "Running"),
    *("public_users", "public_patience", "clip_norm", "clipping", "weight_cap"),
} - {*_RENAMED, "data", "vocabulary_epsilon", "diagnostics", "tensorboard"}
_FLAGS -= {"personalize_epochs", "personalize_lr"}
_FLAGS -= BenchmarkSettings.names() | {"network", "alphabet"}  # of families without public users
_NOT_HERE = ("ledger", "ledger_cap", "basis", "basis_rank", "basis_noise")


@setting_flags(_FLAGS, pretraining=True)
def pretrain(
    config: Annotated[Path | None, Argument(help="A TOML file of settings.")] = None,
    data: Annotated[
        list[str] | None, Option(metavar="PATH", help="Public text; it needs no authors.")
    ] = None,
    rounds: Annotated[
        int | None,
        Option(
            min=1,
            metavar="N",
            help="Default: until the validation loss stops improving; with a teacher, one pass.",
        ),
    ] = None,
    users_per_round: Annotated[
        int | None, Option(min=1, metavar="N", help="Default: 30, or 8 with a teacher.")
    ] = None,
    server_lr: Annotated[float | None, Option(help="The server's learning rate.")] = None,
    json: Json = False,
    **flags: Any,
) -> None:
    """Train on public text, without noise or cost; then go on with 'simulate --init'.

    Everyone in --data is taken as public, or with --public-users that share of them. With
    --teacher, a language model generates the text instead.
    """
    if flags["public_users"] == 0:
        raise InputError("`public_users` 0 leaves nobody to train on; give a share, such as 0.1.")
    own = zip(_RENAMED, (rounds, users_per_round, server_lr), strict=True)
    flags |= {"data": data or None, **{f"public_{name}": value for name, value in own}}
    given = given_settings(config, flags)
    shared_ledger, given = given.get("ledger"), _public_settings(given, named=bool(data))
    folder = RunFolder(given["out"])
    with (
        resumable(folder.manifest, "pretrain"),
        open_run(given, pretraining=True) as run,
    ):
        if shared_ledger is not None:
            protect_shared_ledger(run, shared_ledger, gather(config, {}).get("data", []))
        from fedpriv.runs.public import pretraining

        summary = pretraining.pretrain(run)
    answer(json, summary, _describe(summary))


def _public_settings(given: dict[str, Any], *, named: bool) -> dict[str, Any]:
    """Let a file's `rounds` and the like mean what the flags do, unless it has the twins too."""
    twins = {f"public_{name}": given[name] for name in _RENAMED if name in given}
    if "public_users_per_round" in twins:
        twins["public_users_per_round"] = max(round(twins["public_users_per_round"]), 1)
    unused = set(_NOT_HERE)
    if named:
        unused.add("public_data")  # which the flag overrides
    given = gather(None, twins) | {n: v for n, v in given.items() if n not in unused}
    if given.get("resume") and (RunFolder(given["out"]).manifest.exists() or is_bare(given)):
        return given
    if not any(map(given.get, ("data", "public_data", "public_users", "task", "teacher"))):
        raise InputError(
            "Name the public text with `data`, have a `teacher` generate some, or take a share of "
            "the default corpus with `public_users`."
        )
    is_private = any(map(given.get, NOISE_SETTINGS)) and given.get("data")
    if is_private and not (named or given.get("public_data") or given.get("public_users")):
        raise InputError(
            "The configuration has a privacy budget, so its data are not taken as public. Name the "
            "public text with `data`, or a share with `public_users`."
        )
    if given.get("vocabulary") == "private" and "init" not in given:
        raise InputError("Pretraining spends no budget; give a public `vocabulary`, or a file.")
    if given.get("public_rounds") == 0:
        raise InputError("The configuration's public_rounds is 0; give `rounds`.")
    return overlay(given, {"noise_multiplier": 0.0} if given.get("clipping") == "none" else {})


def _describe(facts: dict[str, Any]) -> str:
    until = " until the validation loss stopped improving" if facts["plateau"] else ""
    rows = [
        ("Training", f"{facts['rounds']:,} rounds{until}"),
        (
            "",
            f"{facts['users_per_round']:,} of {facts['public_users']:,} public users or passages "
            "a round",
        ),
        ("Model", f"{facts['parameters']:,} parameters, {facts['backend']} backend"),
        ("Scores", format_scores(facts["metrics"]) or "nothing was evaluated"),
        ("Saved in", facts["out"]),
        ("Next", "give that folder to 'fedpriv simulate --init'"),
    ]
    if facts["generated_words"] is not None:
        rows.insert(0, ("Text", f"{facts['generated_words']:,} generated words"))
    return format_result(rows, facts["notes"])
