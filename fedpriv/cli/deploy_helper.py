"""`fedpriv deploy helper`: the second server, for a second operator."""

from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from fedpriv.accounting.cap import Cap
from fedpriv.cli.deploy_processes import Detach, detach_service, server_or_device
from fedpriv.cli.options import Json, answer
from fedpriv.deploy.addresses import Deployment
from fedpriv.deploy.device.folder import DeviceFolder
from fedpriv.deploy.helper.card import read_card
from fedpriv.deploy.helper.folder import HelperFolder, HelperPolicy
from fedpriv.deploy.server.folder import read_invitation
from fedpriv.errors import InputError, require_number, warn
from fedpriv.labelled_lines import Row, format_rows
from fedpriv.runs.store.documents import write_document

HelperPath = Annotated[Path, Argument(help="The helper's folder.")]


def init(
    folder: HelperPath,
    host: Annotated[str, Option(help="The name or address at which the server reaches it.")],
    server: Annotated[Path, Option(help="The invitation.json of the one server that it answers.")],
    epsilon: Annotated[float, Option(help="The cap on ε over all runs. It can never change.")],
    delta: Annotated[float, Option(help="The cap's δ, well below one in the number of users.")],
    port: Annotated[int, Option(help="The one port to open to the server.")] = 8444,
    listen: Annotated[
        str | None, Option(help="The address to listen on. Default: all, unless --host is local.")
    ] = None,
    json: Json = False,
) -> None:
    """On the helper: create FOLDER, with its keys and its capped ledger."""
    require_number("epsilon", epsilon, most=1e6)
    try:
        cap = Cap(epsilon, delta)
    except InputError as error:
        raise InputError(str(error).replace("`ledger_cap`", "`epsilon`")) from None
    home = HelperFolder(folder)
    home.create(Deployment.as_given(host, port, listen), read_invitation(server), cap)
    fingerprint = home.card().fingerprint
    said = (
        f"Send {home.card_file} to the server's operator, and directly to each device's owner.\n"
        f"Its fingerprint is {fingerprint}. Never back this folder up.\n"
        f"The cap has room for {cap.room_in_words({})}, or for several smaller ones."
    )
    facts = {"out": str(home.path), "card": str(home.card_file), "fingerprint": fingerprint}
    answer(json, facts, said)


def use(
    folder: Annotated[Path, Argument(help="The server's folder, or a device's.")],
    card: Annotated[Path, Argument(help="The helper.json from the helper's operator.")],
    json: Json = False,
) -> None:
    """On the server and each device, in FOLDER: use the helper whose helper.json is CARD.

    A device then never again sends an update without a mask.
    Get its CARD from the helper's operator, since the server's could swap it.
    """
    home, helper = server_or_device(folder), read_card(card)
    if isinstance(home, DeviceFolder) and home.device.state() is not None:
        raise InputError("Stop this device with 'fedpriv deploy stop', and try again.")
    earlier = home.helper()
    home.use_helper(helper)
    if earlier is not None and earlier.fingerprint != helper.fingerprint:
        warn(f"This replaces the helper {earlier}. The two caps add up.")
    if isinstance(home, DeviceFolder):
        said = "This device now sends only masked updates. Check the fingerprint with the helper."
    else:
        said = (
            "Every new run now uses DP-FTRL and this helper. Restart the server if it is running."
        )
    answer(json, asdict(helper.facts()), f"The helper is {helper}.\n{said}")


def policy(
    folder: HelperPath,
    largest_epsilon: Annotated[
        float | None, Option(help="Begin no run whose own ε, at the cap's δ, is above this.")
    ] = None,
    most_parameters: Annotated[
        int | None, Option(help="Begin none for a larger model, whose noise takes memory and disk.")
    ] = None,
    clear: Annotated[bool, Option("--clear", help="First go back to the defaults.")] = False,
    json: Json = False,
) -> None:
    """On the helper: show or set what it asks of each new run, besides the cap."""
    home = HelperFolder(folder)
    home.read()
    given: dict[str, Any] = {"largest_epsilon": largest_epsilon, "most_parameters": most_parameters}
    changes = {name: value for name, value in given.items() if value is not None}
    limits = replace(HelperPolicy() if clear else home.policy(), **changes)
    if changes or clear:
        write_document(home.policy_file, limits)
    answer(json, asdict(limits), "\n".join(format_rows(_policy_rows(limits))))


def page(
    folder: HelperPath,
    server: Annotated[str, Option(help="The address that the server's 'deploy page' printed.")],
    certificate: Annotated[
        Path | None, Option(help="One that browsers trust, in PEM, with its chain.")
    ] = None,
    key: Annotated[Path | None, Option(help="The certificate's private key.")] = None,
    host: Annotated[str | None, Option(help="The page's name. Default: the helper's.")] = None,
    port: Annotated[int, Option(help="A second port to open, for browsers.")] = 443,
    json: Json = False,
) -> None:
    """On the helper: host the page, so that browsers get its code and the key from here."""
    from fedpriv.deploy.browsers import new_page
    from fedpriv.deploy.page_files import require_page

    home = HelperFolder(folder)
    place = home.read().place
    require_page()
    write_document(home.page_file, made := new_page(place, host, port, certificate, key, server))
    said = (
        f"From the helper's next start on, the page is at {made.address}\n"
        "The server's operator gives that to 'fedpriv deploy page' as --hosted-at."
    )
    answer(json, {"address": made.address}, said)


def run(folder: HelperPath, detach: Detach = False, json: Json = False) -> None:
    """On the helper: answer the server until stopped."""
    home = HelperFolder(folder)
    home.read()
    if detach:
        detach_service(home.helper, json)
        return
    from fedpriv.deploy.helper.service import serve

    with suppress(KeyboardInterrupt):
        serve(home)
    answer(json, {"running": False}, "Stopped.")


def status(folder: HelperPath, json: Json = False) -> None:
    """On the helper: show whether it runs, its policy, and how much of its cap is left."""
    from fedpriv.accounting.total import Total

    home = HelperFolder(folder)
    server, card, limits, ledger = home.read().server, home.card(), home.policy(), home.ledger()
    total, mechanisms = Total.of(ledger, card.delta), len({charge.run for charge in ledger})
    is_running = home.helper.state() is not None
    state = "running" if is_running else "stopped" if home.has_key() else "destroyed"
    rows = [
        ("Helper", f"{state}; its address is {card.address}"),
        ("Server", server.address),
        ("Fingerprint", card.fingerprint),
        ("Answered", f"{total.releases:,} rounds of {mechanisms:,} mechanisms: {total.guarantee}"),
        ("Cap", f"{card.cap}, of which {total.cap_left:.1%} is left"),
        ("Room for", card.cap.room_in_words(ledger.costs())),
        *_policy_rows(limits),
    ]
    facts = {"running": is_running, "state": state, "address": card.address}
    facts |= {"fingerprint": card.fingerprint, "server": server.address, "policy": asdict(limits)}
    spent = {name: getattr(total, name) for name in ("releases", "epsilon", "delta", "cap")}
    facts |= {"mechanisms": mechanisms, **spent, "cap_left": total.cap_left}
    answer(json, facts, "\n".join(format_rows(rows)))


def statement(folder: HelperPath, json: Json = False) -> None:
    """On the helper: print its own privacy statement, from its own ledger."""
    from fedpriv.reports.statements.ledger_statement import helper_statement
    from fedpriv.reports.statements.statement_text import statement_text

    home = HelperFolder(folder)
    home.read()
    made, name = helper_statement(home.ledger(), home.ledger_file), home.card().fingerprint
    answer(json, asdict(made), statement_text(made, f"Privacy statement of the helper {name}"))


def stop(folder: HelperPath, json: Json = False) -> None:
    """On the helper: stop it. The server's run waits until it is back."""
    home = HelperFolder(folder)
    home.read()
    was_running = home.helper.stop()
    said = "Stopped the helper." if was_running else "Nothing was running."
    answer(json, {"stopped": ["helper"] if was_running else []}, said)


def destroy(
    folder: HelperPath,
    yes: Annotated[bool, Option("--yes", help="Confirm it; it cannot be undone.")] = False,
    json: Json = False,
) -> None:
    """On the helper: delete its key for good, as it must once its ledger is lost or restored."""
    home = HelperFolder(folder)
    home.read()
    if not yes:
        raise InputError(
            "This ends every run with this helper, and each device will need a new helper's key. "
            "Give `yes` to go ahead."
        )
    home.helper.stop()
    home.destroy()
    said = (
        "The keys are deleted; delete any copies too. To start over, move this folder away,\n"
        "run 'fedpriv deploy helper init', and send out the new helper.json."
    )
    answer(json, {"destroyed": True}, said)


def _policy_rows(limits: HelperPolicy) -> list[Row]:
    largest = "no limit" if limits.largest_epsilon is None else f"{limits.largest_epsilon:g}"
    return [("Largest ε of a run", largest), ("Most parameters", f"{limits.most_parameters:,}")]


app = typer.Typer(
    help="Secure aggregation: a second server, with which neither sees an update.",
    no_args_is_help=True,
)
for command in (init, use, policy, page, run, status, statement, stop, destroy):
    app.command()(command)
