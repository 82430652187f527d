"""A grid of enrolled devices behind a SuperLink, whose rounds last a fixed time."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from flwr.app import Message

from fedpriv.federation.link.exchange import open_exchange
from fedpriv.federation.link.runtime_api import Endpoint
from fedpriv.federation.link.superlink import SuperLink, Unreachable
from fedpriv.federation.workers.grids import OwnGrid

_POLL, _TIME_TO_CONNECT = 0.5, 20.0  # seconds


@dataclass(kw_only=True)
class LinkGrid(OwnGrid):
    """Its node ids are the roster's keys. Devices and the SuperLink may come and go.

    A round lasts until its deadline unless `close_early`. If it ended with its last reply, its
    length would tell of its cohort, and would change who is online in later rounds.
    """

    endpoint: Callable[[], Endpoint | None]  # None while the server is down
    roster: Callable[[], Mapping[int, bytes]]  # each device's public key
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
                    roster, online = self.roster(), link.online()
                    present = [key for key, public in roster.items() if public in online]
                    if endpoint != self._last_seen:
                        link.stop_all_runs()
                        self._last_seen, wait_until = endpoint, time.monotonic() + wait
                notice = "" if present else "No device is online. No round begins until one is."
            except Unreachable:
                notice = "The server is down. No round begins until it is back."
            if notice:
                if notice != last_notice:
                    self.say(notice)
                last_notice, wait_until = notice, time.monotonic() + wait
            elif wait_until is None or len(present) == len(roster) or time.monotonic() > wait_until:
                return present
            time.sleep(_POLL)

    def for_greeting(self) -> "LinkGrid":
        """Wait for a device, and return a grid that stops waiting once all have replied."""
        self.get_node_ids()
        return replace(self, deadline=_TIME_TO_CONNECT, close_early=True)

    def _deliver(self, messages: list[Message]) -> Iterator[Message]:
        closes = time.monotonic() + self.deadline
        waiting = {message.metadata.dst_node_id: message for message in messages}
        # With nobody to ask, rounds that closed at once would spend the budget in a moment.
        early = self.close_early and bool(messages)
        while time.monotonic() < closes and (waiting or not early):
            try:
                if waiting:
                    yield from self._gather(waiting, closes)
                else:
                    time.sleep(max(closes - time.monotonic(), 0))
            except (Unreachable, ValueError):  # Flower raises ValueError for a broken response
                time.sleep(_POLL)

    def _gather(self, waiting: dict[int, Message], closes: float) -> Iterator[Message]:
        """Ask each waiting device whenever it connects, and yield its first answer."""
        asked: dict[str, int] = {}  # devices, by the id of a message to them
        sessions: dict[int, str] = {}  # a device that has reconnected has lost its message
        endpoint = self._require_endpoint()
        with SuperLink(endpoint) as link, open_exchange(endpoint, link) as exchange:
            while waiting:
                is_last_poll = time.monotonic() >= closes
                roster, online = self.roster(), link.online()
                nodes = {key: online[roster[key]] for key in waiting if roster.get(key) in online}
                due = {k: n for k, n in nodes.items() if sessions.get(k) != n.last_activated_at}
                sessions |= {key: node.last_activated_at for key, node in due.items()}
                ids = exchange.send({node.node_id: waiting[key] for key, node in due.items()})
                asked.update(zip(ids, due, strict=True))
                for sent, content in exchange.replies():
                    if asked.get(sent) in waiting:
                        yield Message(content, reply_to=waiting.pop(asked[sent]))
                if is_last_poll:
                    return
                time.sleep(min(_POLL, max(closes - time.monotonic(), 0)))

    def _require_endpoint(self) -> Endpoint:
        if (endpoint := self.endpoint()) is None:
            raise Unreachable("the server is not running")
        return endpoint
