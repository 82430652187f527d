"""A device's side of Flower: checking in with the server, and answering its own SuperNode."""

import time
from collections.abc import Callable
from contextlib import suppress
from threading import Event, Thread

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import HEARTBEAT_DEFAULT_INTERVAL, SubStatus
from flwr.proto import runtime_pb2 as runtime
from flwr.proto.fleet_pb2 import ActivateNodeRequest, DeactivateNodeRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.constant import TaskType
from flwr.supercore.inflatable.inflatable_protobuf_utils import (
    make_confirm_message_received_fn_protobuf,
    make_pull_object_fn_protobuf,
)
from flwr.supercore.inflatable.inflatable_utils import pull_and_inflate_object_from_tree
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedpriv.errors import InputError
from fedpriv.federation.link.message_internals import set_message_id
from fedpriv.federation.link.runtime_api import Endpoint, acquire, bypass_proxies, push

_POLL, _HEARTBEAT = 0.5, 10.0  # seconds


def check_in(
    address: str, authority: bytes, key: EllipticCurvePrivateKey, last_node: int | None
) -> int | None:
    """Return this key's node id, or None if the server cannot be reached; raise if it refuses.

    Flower keeps a killed node out for a minute, so its last connection is closed first.
    """
    bypass_proxies()
    signer = NodeAuthHttpInterceptor(key, key.public_key())
    request = ActivateNodeRequest(
        public_key=public_key_to_bytes(key.public_key()),
        heartbeat_interval=HEARTBEAT_DEFAULT_INTERVAL,
    )
    with FleetHttpClient.from_server_address(address, False, authority, [signer]) as fleet:
        try:
            if last_node is not None:
                with suppress(httpx.HTTPStatusError):
                    fleet.DeactivateNode(DeactivateNodeRequest(node_id=last_node))
            node = fleet.ActivateNode(request).node_id
        except httpx.HTTPStatusError as error:
            if error.response.is_server_error or error.response.status_code in (408, 429):
                return None  # such as a proxy whose SuperLink is down
            raise InputError(
                f"The server at {address} refuses this device. Its key is not enrolled, has been "
                "revoked or is in use elsewhere, or this machine's clock is wrong."
            ) from None
        except httpx.TransportError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise InputError(
                    f"{address} is not the server that invited this device ({error}). Join again "
                    "with its current invitation."
                ) from None
            return None
        with suppress(httpx.HTTPError):
            fleet.DeactivateNode(DeactivateNodeRequest(node_id=node))
    return node


def answer_tasks(
    endpoint: Endpoint, app: ClientApp, alive: Callable[[], bool], tell: Callable[[str], None]
) -> None:
    """Run the app on each message that the SuperNode has fetched, until the SuperNode ends."""
    with endpoint.dispatcher() as dispatcher:
        while alive():
            try:
                offer = acquire(dispatcher, TaskType.CLIENT_APP)
            except httpx.HTTPError:  # it is starting or stopping
                offer = None
            if offer is None:
                time.sleep(_POLL)
                continue
            done = Event()
            with endpoint.for_task(offer[1]) as client:
                Thread(target=_keep_alive, args=(client, done), daemon=True).start()
                try:
                    _answer(client, app)
                except Exception as error:
                    tell(f"A message was lost ({error!r}).")
                    return  # the SuperNode would wait for its answer for ever
                finally:
                    done.set()


def _answer(client: RuntimeHttpClient, app: ClientApp) -> None:
    task = client.PullTaskInput(runtime.PullTaskInputRequest())
    run, node = task.run.run_id, Node(node_id=task.context.node_id)
    (tree,) = client.PullMessages(runtime.PullAppMessagesRequest()).message_object_trees
    message = pull_and_inflate_object_from_tree(
        tree,
        make_pull_object_fn_protobuf(client.PullObject, node, run),
        make_confirm_message_received_fn_protobuf(client.ConfirmMessageReceived, node, run),
        return_type=Message,
        initial_backoff=0.2,
        backoff_cap=1,
        max_tries_per_object=None,
    )
    set_message_id(message, tree.object_id)
    push(client, [app(message, Context(run, node.node_id, {}, RecordDict(), {}))])
    client.PushTaskOutput(runtime.PushTaskOutputRequest(sub_status=SubStatus.COMPLETED))


def _keep_alive(client: RuntimeHttpClient, done: Event) -> None:
    while not done.wait(_HEARTBEAT):
        with suppress(httpx.HTTPError, RuntimeError):
            client.SendTaskHeartbeat(runtime.SendTaskHeartbeatRequest())
