"""Flower's Runtime API, through which an app talks to its own SuperLink or SuperNode.

Flower would start a process for each task and run the code in the server's bundle. Here a
long-lived process takes the tasks itself, so nothing is loaded twice and no code travels.
"""

import os
from contextlib import suppress
from dataclasses import dataclass

from flwr.app import Message
from flwr.app.message import remove_content_from_message
from flwr.common.serde import message_to_proto
from flwr.proto.node_pb2 import Node
from flwr.proto.runtime_pb2 import AcquireTaskRequest, PushAppMessagesRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.inflatable.inflatable_protobuf_utils import make_push_object_fn_protobuf
from flwr.supercore.inflatable.inflatable_utils import ObjectPushError, push_objects
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.protobuf.client import ProtobufClientInterceptor
from flwr.supercore.runtime import RuntimeHttpClient

from fedpriv.federation.link.message_internals import set_message_id

_AUTHENTICATED_METHODS = frozenset({"/flwr.proto.Runtime/AcquireTask"})


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    """A SuperLink or SuperNode on this machine's loopback."""

    port: int
    secret: bytes  # without it, another local user could take its tasks
    authority: bytes | None = None  # the CA's certificate, or None without TLS

    @property
    def address(self) -> str:
        """Its host and port."""
        return f"127.0.0.1:{self.port}"

    def dispatcher(self) -> RuntimeHttpClient:
        """Return a client that may take tasks."""
        return self._client(
            SuperExecAuthHttpInterceptor(
                master_secret=self.secret, protected_methods=_AUTHENTICATED_METHODS
            )
        )

    def for_task(self, token: str) -> RuntimeHttpClient:
        """Return the client of one task."""
        return self._client(RuntimeTokenHttpInterceptor(token))

    def _client(self, credentials: ProtobufClientInterceptor) -> RuntimeHttpClient:
        bypass_proxies()
        plain = self.authority is None
        return RuntimeHttpClient.from_server_address(
            self.address, plain, self.authority, [credentials]
        )


def bypass_proxies() -> None:
    """Keep loopback requests away from any web proxy that the environment names."""
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if listed != "*" and "127.0.0.1" not in listed.split(","):
        os.environ["no_proxy"] = f"{listed},127.0.0.1".lstrip(",")


def acquire(dispatcher: RuntimeHttpClient, kind: TaskType) -> tuple[int, str] | None:
    """Return the run and the token of a waiting task, if there is one."""
    offer = dispatcher.AcquireTask(AcquireTaskRequest(supported_task_types=[kind]))
    return (offer.task.run_id, offer.token) if offer.token else None


def push(
    client: RuntimeHttpClient, messages: list[Message], *, heads_only: bool = False
) -> list[str]:
    """Send messages from one node, and return their ids. A refused message gets ""."""
    objects = {}
    with no_object_id_recompute():
        for message in messages:
            set_message_id(message, message.object_id)
            objects.update(get_all_nested_objects(message))
        accepted = client.PushMessages(
            PushAppMessagesRequest(
                messages_list=[message_to_proto(remove_content_from_message(m)) for m in messages],
                message_object_trees=[get_object_tree(message) for message in messages],
            )
        )
        if heads_only:
            return list(accepted.message_ids)
        sender = messages[0].metadata
        upload = make_push_object_fn_protobuf(
            client.PushObject, Node(node_id=sender.src_node_id), sender.run_id, accepted.session_id
        )

        def offer(name: str, content: bytes) -> None:
            with suppress(ObjectPushError):  # a device can delete its own message meanwhile
                upload(name, content)

        push_objects(objects, offer, object_ids_to_push=set(accepted.objects_to_push))
    return list(accepted.message_ids)
