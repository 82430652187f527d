"""What a device's owner sees and sets: `fedpriv deploy policy`, and a device's status."""

import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedpriv.cli.options import Json, answer
from fedpriv.deploy.device.folder import DeviceFolder
from fedpriv.deploy.device.journal import Policy, Sent
from fedpriv.labelled_lines import Row, Table, format_rows

_LATEST = 10  # updates that the status lists; --json has all
_OUTCOMES = {True: "accepted", False: "too late", None: "not known"}


def policy(
    folder: Annotated[Path, Argument(help="The device's folder.")],
    largest_clip_norm: Annotated[
        float | None, Option(help="Send no update that is clipped to more than this.")
    ] = None,
    least_noise_multiplier: Annotated[
        float | None, Option(help="Send none unless the server declares at least this much noise.")
    ] = None,
    most_turns_a_day: Annotated[int | None, Option(help="Updates in any 24 hours.")] = None,
    most_turns: Annotated[int | None, Option(help="Updates in all, over every run.")] = None,
    clear: Annotated[bool, Option("--clear", help="First remove all limits.")] = False,
    json: Json = False,
) -> None:
    """On a device: show or set limits that no message from the server can loosen."""
    home = DeviceFolder(folder)
    home.read()
    given = Policy(
        largest_clip_norm=largest_clip_norm,
        least_noise_multiplier=least_noise_multiplier,
        most_turns_a_day=most_turns_a_day,
        most_turns=most_turns,
    )
    changes = {name: value for name, value in asdict(given).items() if value is not None}
    limits = replace(Policy() if clear else home.journal.policy(), **changes)
    if changes or clear:
        home.journal.set_policy(limits)
    answer(json, asdict(limits), "\n".join(format_rows(_policy_rows(limits))))


def device_status(home: DeviceFolder, json: bool) -> None:
    """Print whether a device is connected, its policy, and what it has sent."""
    state, address = home.device.state(), home.read().address
    connected, limits, sent = (
        bool(state and state.get("connected")),
        home.journal.policy(),
        home.journal.sent(),
    )
    how = "stopped" if state is None else "connected" if connected else "waiting"
    helper = home.helper()
    masking = f"{helper}; updates are masked" if helper else "none, so the server sees each update"
    rows = [("Device", f"{how}; its server is {address}"), ("Helper", masking)]
    rows += _policy_rows(limits)
    lines = format_rows([*rows, ("Updates sent", f"{len(sent):,}; no text or image ever is")])
    if sent:
        header = ["When", "Round", "Numbers", "Clip norm", "Declared noise", "Outcome"]
        lines += ["", Table(header, list(map(_sent_row, sent[-_LATEST:]))).text()]
    facts = {"running": state is not None, "connected": connected, "address": address}
    updates = [{"time": one.time, **asdict(one.turn), "accepted": one.accepted} for one in sent]
    own = {"policy": asdict(limits), "sent": updates, "helper": helper and asdict(helper.facts())}
    answer(json, facts | own, "\n".join(lines))


def _policy_rows(limits: Policy) -> list[Row]:
    return [
        (name.replace("_", " ").capitalize(), "no limit" if value is None else f"{value:,g}")
        for name, value in asdict(limits).items()
    ]


def _sent_row(sent: Sent) -> list[str]:
    turn = sent.turn
    return [
        time.strftime("%F %T", time.localtime(sent.time)),
        turn.round,
        f"{turn.values:,}",
        "NOT CLIPPED" if turn.clip_norm is None else f"{turn.clip_norm:g}",
        "none" if turn.noise_multiplier is None else f"{turn.noise_multiplier:g}",
        _OUTCOMES[sent.accepted],
    ]
