"""`fedpriv simulate`."""

import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from fedpriv.cli.options import Json, setting_flags
from fedpriv.runs import simulation
from fedpriv.runs.config import gather
from fedpriv.runs.folder import RunFolder, new_folder_name, to_json


@setting_flags()
def simulate(
    config: Annotated[Path | None, Argument(help="A TOML file of settings.")] = None,
    json: Json = False,
    **flags: Any,
) -> None:
    """Train a next-word model, or your own, in a simulated federation, with user-level privacy.

    Flags override CONFIG, a TOML file of settings, which overrides the preset.
    """
    given = gather(config, flags)
    if not given.get("resume"):
        given.setdefault("out", new_folder_name())
    try:
        with redirect_stdout(sys.stderr):
            run = simulation.simulate(**given)
    except KeyboardInterrupt:
        if RunFolder(given["out"]).manifest.exists():
            command = shlex.join(["fedpriv", "simulate", "--resume", "--out", given["out"]])
            print(f"\nInterrupted. Continue with: {command}", file=sys.stderr)
        raise
    if json:
        print(to_json(run.summary))
        return
    from fedpriv.runs.closing import closing_summary

    print(closing_summary(run))
