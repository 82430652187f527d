"""Uploading one reply over Flower's Fleet API, for a device that keeps no SuperNode running.

The device already has its instruction, from static files. It connects, waits for the empty message
that the server then sends it, and answers that. clients/web/src/flower.ts does the same.
"""

import hashlib
import os
import time
from collections.abc import Callable

import httpx
from flwr.app import ConfigRecord, MessageType
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.proto import fleet_pb2 as fleet
from flwr.proto.message_pb2 import (
    Message,
    Metadata,
    ObjectTree,
    PushObjectRequest,
    PushObjectResponse,
)
from flwr.proto.node_pb2 import Node
from flwr.proto.recorddict_pb2 import RecordDict

from fedpriv.federation import wire

# A SuperNode states 30 seconds. This other value tells the server what kind of device it has.
TURN_HEARTBEAT = 31.0
_WAITS = (0.6, 0.6, 1, 1, 2, 2, 4, 4)  # seconds before each look for the message
_TRIES_A_PIECE = 4

Post = Callable[[str, bytes], bytes]  # sends a signed body to a path, and returns the answer


class NotAskedError(Exception):
    """The server has not asked this device, or no longer does."""


def deliver(
    post: Post, public_key: bytes, now: Callable[[], float], call: str, reply: wire.Reply
) -> None:
    """Return once the SuperLink has the whole reply. Nothing more is needed of the device then."""
    hello = fleet.ActivateNodeRequest(public_key=public_key, heartbeat_interval=TURN_HEARTBEAT)
    activated = post("/v1/fleet/activate-node", hello.SerializeToString())
    node = Node(node_id=fleet.ActivateNodeResponse.FromString(activated).node_id)
    asked = _await_message(post, node, call)
    objects = (ConfigRecord(piece).deflate() for piece in wire.in_pieces(reply))
    pieces = {hashlib.sha256(content).hexdigest(): content for content in objects}
    # The server reads only the pieces, so the two objects above them need just their names.
    records = ObjectTree(object_id=_name(), children=[ObjectTree(object_id=n) for n in pieces])
    tree, created = ObjectTree(object_id=_name(), children=[records]), now()
    head = Metadata(
        run_id=asked.run_id,
        message_id=tree.object_id,
        src_node_id=node.node_id,
        dst_node_id=SUPERLINK_NODE_ID,
        reply_to_message_id=asked.message_id,
        group_id=call,
        message_type=MessageType.TRAIN,
        created_at=created,
        ttl=asked.created_at + asked.ttl - created - 1,
    )
    request = fleet.PushMessagesRequest(
        node=node,
        messages_list=[Message(metadata=head, content=RecordDict())],
        message_object_trees=[tree],
    )
    accepted = fleet.PushMessagesResponse.FromString(
        post("/v1/fleet/push-messages", request.SerializeToString())
    )
    if not accepted.objects_to_push:
        raise NotAskedError
    for name, content in pieces.items():
        upload = PushObjectRequest(
            node=node,
            run_id=asked.run_id,
            object_id=name,
            object_content=content,
            session_id=accepted.session_id,
        )
        _push_piece(post, upload)


def _await_message(post: Post, node: Node, call: str) -> Metadata:
    request = fleet.PullMessagesRequest(node=node).SerializeToString()
    for seconds in _WAITS:
        time.sleep(seconds)
        pulled = fleet.PullMessagesResponse.FromString(post("/v1/fleet/pull-messages", request))
        for message in pulled.messages_list:
            head: Metadata = message.metadata
            if head.group_id == call:
                return head
    raise NotAskedError


def _push_piece(post: Post, upload: PushObjectRequest) -> None:
    """Send one piece. A lost connection costs only this piece, and not those before it."""
    for tries in range(1, _TRIES_A_PIECE + 1):
        try:
            answer = post("/v1/fleet/push-object", upload.SerializeToString())
        except httpx.TransportError:
            if tries == _TRIES_A_PIECE:
                raise
            time.sleep(tries)
            continue
        # A later try is refused too if an earlier one arrived, and only its answer was lost.
        if tries == 1 and not PushObjectResponse.FromString(answer).stored:
            raise NotAskedError
        return


def _name() -> str:
    return os.urandom(32).hex()
