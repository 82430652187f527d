"""Two operations on messages that Flower's public API lacks.

Simulation workers import this module, so it must not import Flower's network code.
"""

import time

from flwr.app import DEFAULT_TTL, Message, MessageType, Metadata, RecordDict
from flwr.app.message import make_message


def train_message(content: RecordDict, *, run: int, sender: int, node: int, group: str) -> Message:
    """Return a train message to `node`. Unlike `Message(...)`, this needs no Flower runtime."""
    metadata = Metadata(
        run_id=run,
        message_id="",
        src_node_id=sender,
        dst_node_id=node,
        reply_to_message_id="",
        group_id=group,
        created_at=time.time(),
        ttl=DEFAULT_TTL,
        message_type=MessageType.TRAIN,
    )
    return make_message(metadata, content)


def set_message_id(message: Message, message_id: str) -> None:
    """Set the id that replies will refer to, as Flower's own grids do; it has no setter."""
    message.metadata.__dict__["_message_id"] = message_id
