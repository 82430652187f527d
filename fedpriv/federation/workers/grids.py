"""The base class of fedpriv's own Flower grids, and a grid of one node in this process."""

import uuid
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from flwr.app import Context, Error, Message, RecordDict
from flwr.serverapp import Grid

from fedpriv.federation.client import Relay, create_client_app
from fedpriv.federation.link.message_internals import set_message_id
from fedpriv.training.recipe import Trainer

_NODE_FAILED = 2  # Flower's code for an exception in a ClientApp


def error_reply(message: Message, reason: str) -> Message:
    """Return an error reply, as Flower sends when a ClientApp raises."""
    return Message(Error(_NODE_FAILED, reason), reply_to=message)


class Node:
    """The client app with its trainer and context."""

    def __init__(self, trainer: Trainer, node: int, relay: Relay | None = None) -> None:
        self._app = create_client_app(lambda *_: trainer, relay=relay)
        self._context = Context(0, node, {}, RecordDict(), {})

    def answer(self, message: Message) -> Message:
        """Run the client app on a message."""
        try:
            return self._app(message, self._context)
        except Exception as error:
            return error_reply(message, repr(error))


class OwnGrid(Grid):
    """A grid with only `send_and_receive`, which streams replies so that memory holds one."""

    @abstractmethod
    def _deliver(self, messages: list[Message]) -> Iterator[Message]: ...

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        """Yield a reply to every message. A simulation waits for all, so `timeout` is unused."""
        numbered = list(messages)
        for message in numbered:
            set_message_id(message, uuid.uuid4().hex)
        return self._deliver(numbered)

    def _unsupported(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("This grid belongs to no Flower run; use send_and_receive.")

    set_run = create_message = push_messages = pull_messages = _unsupported
    run = property(_unsupported)


class InProcessGrid(OwnGrid):
    """One node in the server's own process, for debugging and tests."""

    def __init__(self, trainer: Trainer) -> None:
        self._node = Node(trainer, 1)

    def get_node_ids(self) -> list[int]:
        """Return the one node."""
        return [1]

    def _deliver(self, messages: list[Message]) -> Iterator[Message]:
        return map(self._node.answer, messages)
