"""A grid of enrolled devices behind a SuperLink, whose rounds last a fixed time."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Protocol

from flwr.app import Message

from fedpriv.federation import wire
from fedpriv.federation.link.exchange import open_exchange
from fedpriv.federation.link.runtime_api import Endpoint
from fedpriv.federation.link.superlink import Busy, SuperLink, Unreachable, takes_turns
from fedpriv.federation.workers.grids import OwnGrid

_POLL, _TIME_TO_CONNECT = 0.5, 20.0  # seconds


class Board(Protocol):
    """Where devices that keep no connection find out that they are wanted."""

    def open(self, wanted: Collection[int], seconds: float, *, may_close_early: bool) -> str:
        """Call these devices for so many seconds, and return the call's id."""

    def renew(self) -> None:
        """Keep the open call readable after a restart of the server. It raises `Unreachable`."""

    def close(self, call: str, answered: Collection[int]) -> None:
        """End a call."""


@dataclass(kw_only=True)
class LinkGrid(OwnGrid):
    """Its node ids are the roster's keys. Devices and the SuperLink may come and go.

    A round lasts until its deadline unless `close_early`. If it ended with its last reply, its
    length would tell of its cohort, and would change who is online in later rounds.
    """

    endpoint: Callable[[], Endpoint | None]  # None while the server is down
    roster: Callable[[], Mapping[int, bytes]]  # each device's public key
    watching: Callable[[], Collection[bytes]]  # the keys of the online devices without a SuperNode
    board: Board
    deadline: float
    close_early: bool
    say: Callable[[str], None]
    _last_seen: Endpoint | None = None

    def get_node_ids(self) -> list[int]:
        """Return the devices that are online, waiting for as long as there is none.

        After such a wait, or a start of the server or of this run, others get a moment to connect.
        """
        last_notice, wait_until, wait = "", None, min(self.deadline, _TIME_TO_CONNECT)
        while True:
            try:
                with SuperLink(endpoint := self._require_endpoint()) as link:
                    roster, online = self.roster(), {*link.supernodes(), *self.watching()}
                    present = [key for key, public in roster.items() if public in online]
                    if endpoint != self._last_seen:
                        link.stop_all_runs()
                        self._last_seen, wait_until = endpoint, time.monotonic() + wait
                notice = "" if present else "No device is online. No round begins until one is."
            except Busy:
                notice = (
                    "The server is running, but too busy to answer. No round begins until it does."
                )
            except Unreachable:
                notice = "The server is down. No round begins until it is back."
            if notice:
                if notice != last_notice:
                    self.say(notice)
                last_notice, wait_until = notice, time.monotonic() + wait
            elif wait_until is None or len(present) == len(roster) or time.monotonic() > wait_until:
                return present
            time.sleep(_POLL)

    def for_greeting(self, longest_look: float) -> "LinkGrid":
        """Wait for a device, and return a grid that stops waiting once all have replied."""
        self.get_node_ids()
        return replace(self, deadline=_TIME_TO_CONNECT + longest_look, close_early=True)

    def _deliver(self, messages: list[Message]) -> Iterator[Message]:
        waiting = {message.metadata.dst_node_id: message for message in messages}
        wanted = set(waiting)
        call = self.board.open(wanted, self.deadline, may_close_early=self.close_early)
        closes = time.monotonic() + self.deadline
        # With nobody to ask, rounds that closed at once would spend the budget in a moment.
        early = self.close_early and bool(messages)
        try:
            while time.monotonic() < closes and (waiting or not early):
                try:
                    self.board.renew()
                    if waiting:
                        yield from self._gather(waiting, call, closes)
                    else:
                        time.sleep(min(_POLL, max(closes - time.monotonic(), 0)))
                except (Unreachable, ValueError):  # Flower raises ValueError for a broken response
                    time.sleep(_POLL)
        except BaseException:
            self.board.close(call, ())  # the round is lost, with whatever it had received
            raise
        self.board.close(call, wanted - waiting.keys())

    def _gather(self, waiting: dict[int, Message], call: str, closes: float) -> Iterator[Message]:
        """Ask each waiting device whenever it connects, and yield its first answer."""
        asked: dict[str, int] = {}  # devices, by the id of a message to them
        sessions: dict[int, str] = {}  # a device that has reconnected has lost its message
        endpoint = self._require_endpoint()
        most_pieces = wire.most_pieces(next(iter(waiting.values())).content)
        with SuperLink(endpoint) as link, open_exchange(endpoint, link, most_pieces) as exchange:
            self.board.renew()  # the server may have restarted a moment ago
            while waiting:
                is_last_poll = time.monotonic() >= closes
                roster, online = self.roster(), link.online()
                nodes = {key: online[roster[key]] for key in waiting if roster.get(key) in online}
                due = {k: n for k, n in nodes.items() if sessions.get(k) != n.last_activated_at}
                sessions |= {key: node.last_activated_at for key, node in due.items()}
                # A device that takes turns has fetched its instruction already.
                whole = {n.node_id: waiting[key] for key, n in due.items() if not takes_turns(n)}
                ids = exchange.send([node.node_id for node in due.values()], whole, call)
                asked.update(zip(ids, due, strict=True))
                for sent, content in exchange.replies(look_at_all=is_last_poll):
                    if asked.get(sent) in waiting:
                        yield Message(content, reply_to=waiting.pop(asked[sent]))
                if is_last_poll:
                    return
                time.sleep(min(_POLL, max(closes - time.monotonic(), 0)))

    def _require_endpoint(self) -> Endpoint:
        if (endpoint := self.endpoint()) is None:
            raise Unreachable("the server is not running")
        return endpoint
