"""A device: it stays online, watches the server's notice, and trains when it is wanted."""

import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import httpx

from fedpriv.deploy.device.folder import DeviceFolder
from fedpriv.deploy.device.journal import Journal
from fedpriv.deploy.device.local_data import LocalData, LocalTask
from fedpriv.deploy.device.supernode import answer_through_supernode
from fedpriv.deploy.fleet.connection import Connection, EarlierServerError
from fedpriv.deploy.fleet.notice import Call
from fedpriv.deploy.fleet.watch import Watch
from fedpriv.deploy.services import tell
from fedpriv.federation import wire
from fedpriv.federation.client import answer_plain, create_client_app
from fedpriv.federation.masked_turns import MaskedTurns
from fedpriv.training.hooks.spec import Hooks

if TYPE_CHECKING:
    from flwr.clientapp import ClientApp

_RETRY = 2.0  # seconds between the first looks for a server that is away
_LONGEST_RETRY = 15.0


@dataclass(frozen=True)
class _Owner:
    sizes: Callable[[str], list[int]]
    admit: Callable[[dict[str, Any], str], None]
    tell: Callable[[str], None]


@dataclass(frozen=True)
class _Participant:
    app: "ClientApp"
    journal: Journal
    settled: set[str] = field(default_factory=set)

    def answer(self, content: wire.Plain, call: Call) -> wire.Reply:
        return answer_plain(self.app, content, call.round, call.id)

    def uploaded(self, call: Call) -> None:
        tell(f"Round {call.round}: the upload is complete.")

    def settle(self, call: str, *, accepted: bool) -> None:
        if call in self.settled:
            return
        self.settled.add(call)
        if turn := self.journal.settle(call, accepted=accepted):
            outcome = "accepted the update" if accepted else "did NOT accept the update in time"
            tell(f"Round {turn.round}: the server {outcome}.")


def client_app(folder: DeviceFolder, data: LocalData | LocalTask, hooks: Hooks) -> "ClientApp":
    """Return what answers the server for a device, by whichever way a message comes."""
    owner, journal, masked = _Owner(data.sizes, folder.admit, tell), folder.journal, None
    journal.policy()  # a damaged one is refused now, and not in every round
    if (helper := folder.helper()) is not None:
        tell(f"This device sends only masked updates. Its helper is {helper}.")
        key = folder.private_key()
        masked = MaskedTurns(helper=helper.key, device=key, owner=owner, limits=journal)
    return create_client_app(data, owner, hooks, limits=journal, masked=masked)


def take_part(folder: DeviceFolder, data: LocalData | LocalTask, hooks: Hooks) -> None:
    """Answer the server until interrupted or refused, and reconnect whenever it is back."""
    invitation, app = folder.read(), client_app(folder, data, hooks)
    trust = ssl.create_default_context(cadata=invitation.authority)
    connection = Connection(invitation.address, trust, folder.private_key())
    hello_is_due, is_watching = threading.Event(), threading.Event()
    watch = Watch(connection, _Participant(app, folder.journal), hello_is_due.set)
    threading.Thread(target=_keep_looking, args=(watch, is_watching), daemon=True).start()
    try:
        while True:
            with suppress(EarlierServerError):
                _stay_online(folder, watch, hello_is_due, is_watching)
            is_watching.clear()
            answer_through_supernode(folder, app)
    except KeyboardInterrupt:
        if is_watching.is_set():
            with suppress(httpx.HTTPError), connection.session(timeout=3) as session:
                session.post("/v1/goodbye")
        raise


def _stay_online(
    folder: DeviceFolder, watch: Watch, is_due: threading.Event, is_watching: threading.Event
) -> None:
    address, was_connected, retry = folder.read().address, None, _RETRY
    while True:
        is_due.clear()
        try:
            seconds, connected, retry = watch.say_hello(), True, _RETRY
            is_watching.set()
        except httpx.HTTPError:
            seconds, connected, retry = retry, False, min(1.2 * retry, _LONGEST_RETRY)
        if connected != was_connected:
            folder.device.publish(ready=True, connected=connected)
            tell(
                f"Connected to {address}." if connected else f"Waiting for the server at {address}."
            )
        was_connected = connected
        is_due.wait(seconds)


def _keep_looking(watch: Watch, is_watching: threading.Event) -> None:
    last_problem = ""
    while is_watching.wait():
        try:
            time.sleep(watch.look())
        except Exception as error:  # the next notice may be sound again
            if (problem := str(error) or repr(error)) != last_problem:
                tell(f"This device cannot follow the server's notice. {problem}")
            last_problem = problem
            time.sleep(_LONGEST_RETRY)
