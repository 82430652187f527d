"""One Flower run on a SuperLink, which carries one round's messages and is then deleted."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.proto import runtime_pb2 as runtime
from flwr.proto.message_pb2 import ConfirmMessageReceivedRequest, ObjectTree, PullObjectRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.constant import TaskType
from flwr.supercore.runtime import RuntimeHttpClient

from fedpriv.federation import wire
from fedpriv.federation.link.message_internals import train_message
from fedpriv.federation.link.runtime_api import Endpoint, acquire, push
from fedpriv.federation.link.superlink import SuperLink, Unreachable

_HEARTBEAT, _LONGEST_PAUSE = 10.0, 20.0  # seconds
_SERVER = Node(node_id=SUPERLINK_NODE_ID)


@dataclass
class _Upload:
    tree: ObjectTree
    began: float
    next_look: float


class Exchange:
    """Sends instructions and fetches replies, without ever waiting for a device.

    Flower's own grid waits for a reply's upload and unpacks whatever it holds, so one device could
    stall or crash a round. Here a reply is some flat records, which are read once all have arrived.
    """

    def __init__(self, client: RuntimeHttpClient, run: int, most_pieces: int) -> None:
        self._client, self._run, self._most_pieces = client, run, most_pieces
        self._unanswered: set[str] = set()
        self._uploading: dict[str, _Upload] = {}  # by the instruction's id
        self._last_heartbeat = time.monotonic()

    def send(self, nodes: list[int], whole: Mapping[int, Message], call: str) -> list[str]:
        """Send each node a copy of its `whole` message, or else an empty one. Return their ids."""
        copies = [
            train_message(
                whole[node].content if node in whole else RecordDict(),
                run=self._run,
                sender=SUPERLINK_NODE_ID,
                node=node,
                group=whole[node].metadata.group_id if node in whole else call,
            )
            for node in nodes
        ]
        # Nobody reads more of an empty message than its head.
        ids = push(self._client, copies, heads_only=not whole) if copies else []
        self._unanswered.update(filter(None, ids))
        return ids

    def replies(self, *, look_at_all: bool) -> Iterator[tuple[str, RecordDict]]:
        """Yield each reply that is complete, with its instruction's id. A bad one is empty.

        The longer an upload has lasted, the more seldom it is looked at, unless `look_at_all`.
        """
        now = time.monotonic()
        if now > self._last_heartbeat + _HEARTBEAT:
            self._client.SendTaskHeartbeat(runtime.SendTaskHeartbeatRequest())
            self._last_heartbeat = now
        request = runtime.PullAppMessagesRequest(message_ids=self._unanswered)
        pulled = self._client.PullMessages(request)
        for head, tree in zip(pulled.messages_list, pulled.message_object_trees, strict=True):
            self._unanswered.discard(head.metadata.reply_to_message_id)
            # A reply from the SuperLink itself only reports that the node has left.
            if head.metadata.src_node_id != SUPERLINK_NODE_ID:
                self._uploading[head.metadata.reply_to_message_id] = _Upload(tree, now, now)
        for instruction_id, upload in list(self._uploading.items()):
            if upload.next_look > now and not look_at_all:
                continue
            upload.next_look = now + min((now - upload.began) / 3, _LONGEST_PAUSE)
            if (content := self._fetch(upload.tree)) is not None:
                del self._uploading[instruction_id]
                yield instruction_id, content

    def _fetch(self, tree: ObjectTree) -> RecordDict | None:
        """Return a reply, or None if it is not whole yet. Its pieces are uploaded in order."""
        try:
            (records,) = tree.children
            names = [leaf.object_id for leaf in records.children]
            # Reading many pieces, or one many times over, would hold up everyone else.
            if len(names) > self._most_pieces or len(set(names)) < len(names):
                raise ValueError("the reply has too many pieces")
            pieces = []
            for name in reversed(names):
                request = PullObjectRequest(node=_SERVER, run_id=self._run, object_id=name)
                found = self._client.PullObject(request)
                # One that is not found has expired, and its device may still send the reply anew.
                if not (found.object_found and found.object_available):
                    return None
                pieces.append(ConfigRecord.inflate(found.object_content))
            content = wire.from_pieces(pieces[::-1])
        except Unreachable:
            return None
        except Exception:
            content = RecordDict()
        with suppress(Unreachable):  # this frees the SuperLink's copy
            self._client.ConfirmMessageReceived(
                ConfirmMessageReceivedRequest(
                    node=_SERVER, run_id=self._run, message_object_id=tree.object_id
                )
            )
        return content


@contextmanager
def open_exchange(endpoint: Endpoint, link: SuperLink, most_pieces: int) -> Iterator[Exchange]:
    """Start a run for the block. Stopping it withdraws what no device has fetched."""
    run = link.start_run()
    try:
        with endpoint.dispatcher() as dispatcher:
            offers = iter(lambda: acquire(dispatcher, TaskType.SERVER_APP), None)
            token = next((token for offered, token in offers if offered == run), None)
        if token is None:
            raise Unreachable("the run's task was not offered")
        with endpoint.for_task(token) as client:
            client.PullTaskInput(runtime.PullTaskInputRequest())
            yield Exchange(client, run, most_pieces)
    finally:
        link.stop_run(run)
