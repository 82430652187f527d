"""A device's watch on the notice, and the turns that it takes when it is wanted."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import httpx

from fedpriv.deploy.fleet.connection import Connection, Session, Welcome
from fedpriv.deploy.fleet.instruction_files import read_files
from fedpriv.deploy.fleet.notice import RECEIVED, WANTED, Call, has_tag
from fedpriv.federation import wire
from fedpriv.federation.link.turn import NotAskedError, deliver

_LONGEST_SLEEP = 5  # polls; a round that was cut off may be followed by another before its end
_RETRY = 2.0  # seconds


class Participant(Protocol):
    """Whoever answers on a device."""

    def answer(self, content: wire.Plain, call: Call) -> wire.Reply:
        """Return the reply to an instruction, whatever goes wrong."""

    def uploaded(self, call: Call) -> None:
        """Note that the whole reply has reached the server."""

    def settle(self, call: str, *, accepted: bool) -> None:
        """Note whether the server counted any reply to a call that has closed."""


@dataclass
class _Turn:
    call: str
    reply: wire.Reply
    delivered_to: str | None = None  # the start of the server that has it


class Watch:
    """Two jobs, `say_hello` and `look`, each of which returns the seconds until it is due again.

    They are separate so that whether a device is online never depends on how long it trains.
    """

    def __init__(
        self, connection: Connection, participant: Participant, on_restart: Callable[[], None]
    ) -> None:
        """`on_restart` is called when the server has forgotten who is online, and needs a hello."""
        self._connection, self._participant, self._on_restart = connection, participant, on_restart
        self._welcome: Welcome | None = None
        self._start: str | None = None
        self._unknown_secret = ""
        self._turn: _Turn | None = None
        # This device's secret place in the next round, from 0 to 1. It decides when the device
        # looks, and if it is wanted, when it begins.
        self._random = random.SystemRandom()
        self._draw, self._drawn_after = self._random.random(), ""

    def say_hello(self) -> float:
        """Tell the server that this device is online. It raises as `Connection` does."""
        with self._connection.session() as session:
            self._welcome = session.hello()
        return self._welcome.again * self._random.uniform(0.8, 1)

    def look(self) -> float:
        """Read the notice, and take a turn if one is due."""
        if (welcome := self._welcome) is None:
            return _RETRY
        try:
            with self._connection.session() as session:
                return self._look(session, welcome)
        except (httpx.HTTPError, NotAskedError):
            return max(_RETRY, welcome.poll / 5) * self._random.uniform(0.5, 1.5)

    def _look(self, session: Session, welcome: Welcome) -> float:
        notice, start = session.notice()
        if self._start not in (None, start):
            self._on_restart()
        self._start = start
        for closed in notice.receipts:
            if closed.secret_name == welcome.secret_name:
                accepted = has_tag(closed.tags, welcome.secret, RECEIVED, closed.id)
                self._participant.settle(closed.id, accepted=accepted)
        call, now = notice.call, self._connection.now()
        if call is None or now >= call.closes:
            self._turn = None
            return welcome.poll * self._random.uniform(0.5, 1.5)
        if call.secret_name != welcome.secret_name:  # one of the two is from before a restart
            if call.secret_name != self._unknown_secret:
                self._on_restart()
            self._unknown_secret = call.secret_name
            return welcome.poll
        if has_tag(call.tags, welcome.secret, WANTED, call.id):
            begins = call.opens + self._draw * call.spread
            if self._drawn_after != call.id and now < begins:
                return min(begins - now, _LONGEST_SLEEP * welcome.poll)
            self._take_turn(session, call, start)
        if self._drawn_after != call.id:
            self._draw, self._drawn_after = self._random.random(), call.id
        if call.may_close_early:
            return welcome.poll
        until_next = call.closes + self._draw * call.spread - self._connection.now()
        return min(max(until_next, 0.1), _LONGEST_SLEEP * welcome.poll)

    def _take_turn(self, session: Session, call: Call, start: str) -> None:
        """Answer a call once. After a lost connection the same reply is sent again."""
        if self._turn is None or self._turn.call != call.id:
            content = read_files(call.instruction, session.download)
            self._turn = _Turn(call.id, self._participant.answer(content, call))
        if self._turn.delivered_to == start or self._connection.now() >= call.closes:
            return
        connection = self._connection
        deliver(session.post, connection.public_key, connection.now, call.id, self._turn.reply)
        self._turn.delivered_to = start
        self._participant.uploaded(call)
