"""One Flower run on a SuperLink, which carries one round's messages and is then deleted."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.proto import runtime_pb2 as runtime
from flwr.proto.message_pb2 import ConfirmMessageReceivedRequest, ObjectTree, PullObjectRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.constant import TaskType
from flwr.supercore.runtime import RuntimeHttpClient

from fedpriv.federation.link.message_internals import train_message
from fedpriv.federation.link.runtime_api import Endpoint, acquire, push
from fedpriv.federation.link.superlink import SuperLink, Unreachable

_HEARTBEAT = 10.0  # seconds
_SERVER = Node(node_id=SUPERLINK_NODE_ID)


class Exchange:
    """Sends instructions and fetches replies, without ever waiting for a device.

    Flower's own grid waits for a reply's upload and unpacks whatever it holds, so one device could
    stall or crash a round. Here a reply is one flat record, and is read only once it has arrived.
    """

    def __init__(self, client: RuntimeHttpClient, run: int) -> None:
        self._client, self._run = client, run
        self._unanswered: set[str] = set()
        self._uploading: dict[str, ObjectTree] = {}  # by the instruction's id
        self._last_heartbeat = time.monotonic()

    def send(self, instructions: dict[int, Message]) -> list[str]:
        """Send a copy of each message to its SuperNode, and return the copies' ids."""
        copies = [
            train_message(
                message.content,
                run=self._run,
                sender=SUPERLINK_NODE_ID,
                node=node,
                group=message.metadata.group_id,
            )
            for node, message in instructions.items()
        ]
        ids = push(self._client, copies) if copies else []
        self._unanswered.update(filter(None, ids))
        return ids

    def replies(self) -> Iterator[tuple[str, RecordDict]]:
        """Yield each reply that is complete, with its instruction's id. A bad one is empty."""
        if time.monotonic() > self._last_heartbeat + _HEARTBEAT:
            self._client.SendTaskHeartbeat(runtime.SendTaskHeartbeatRequest())
            self._last_heartbeat = time.monotonic()
        request = runtime.PullAppMessagesRequest(message_ids=self._unanswered)
        pulled = self._client.PullMessages(request)
        for head, tree in zip(pulled.messages_list, pulled.message_object_trees, strict=True):
            self._unanswered.discard(head.metadata.reply_to_message_id)
            # A reply from the SuperLink itself only reports that the node has left.
            if head.metadata.src_node_id != SUPERLINK_NODE_ID:
                self._uploading[head.metadata.reply_to_message_id] = tree
        for instruction_id, tree in list(self._uploading.items()):
            if (content := self._fetch(tree)) is not None:
                del self._uploading[instruction_id]
                yield instruction_id, content

    def _fetch(self, tree: ObjectTree) -> RecordDict | None:
        try:
            (records,) = tree.children
            (leaf,) = records.children
            request = PullObjectRequest(node=_SERVER, run_id=self._run, object_id=leaf.object_id)
            found = self._client.PullObject(request)
            if found.object_found and not found.object_available:
                return None
            content = RecordDict({"reply": ConfigRecord.inflate(found.object_content)})
        except Exception:
            return RecordDict()
        with suppress(Unreachable):  # this frees the SuperLink's copy
            self._client.ConfirmMessageReceived(
                ConfirmMessageReceivedRequest(
                    node=_SERVER, run_id=self._run, message_object_id=tree.object_id
                )
            )
        return content


@contextmanager
def open_exchange(endpoint: Endpoint, link: SuperLink) -> Iterator[Exchange]:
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
            yield Exchange(client, run)
    finally:
        link.stop_run(run)
