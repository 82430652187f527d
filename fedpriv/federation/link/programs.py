"""Runs Flower's SuperLink or SuperNode, patched to reveal nothing about cohorts and to scale.

Usage for a SuperNode: python -m fedpriv.federation.link.programs ARGUMENTS
"""

import logging
import os
import traceback
from collections.abc import Callable
from typing import Any, NoReturn
from unittest.mock import patch


def superlink(is_enrolled: Callable[[bytes], bool]) -> None:
    """Run a SuperLink that admits just the public keys of which `is_enrolled` is true."""
    from flwr.superlink.cli import flower_superlink

    _hide_cohorts()
    _admit_on_demand(is_enrolled)
    _allow_turns()
    flower_superlink()


def _hide_cohorts() -> None:
    from flwr.server.superlink.linkstate import InMemoryLinkState
    from uvicorn import Server

    # Any device can read a run's totals of traffic and time, which would tell it the cohort's size.
    for method in ("store_traffic", "add_clientapp_runtime"):
        patch.object(InMemoryLinkState, method, lambda *_, **__: None).start()
    serve = Server.main_loop

    async def serve_without_logs(server: Server) -> None:
        # Flower logs each failed request, such as a late reply, with its device and its round.
        logging.disable()
        await serve(server)

    patch.object(Server, "main_loop", serve_without_logs).start()


def _admit_on_demand(is_enrolled: Callable[[bytes], bool]) -> None:
    """Register a key when it is first used, and list only the nodes that are online.

    Registering a whole roster through the Control API would take a request for each device.
    """
    from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID
    from flwr.proto.control_pb2 import ListNodesResponse
    from flwr.server.superlink.linkstate import InMemoryLinkState
    from flwr.superlink.servicer.control import control_handlers

    registered = InMemoryLinkState.get_node_id_by_public_key

    def node_of(state: InMemoryLinkState, public_key: bytes) -> int | None:
        if not is_enrolled(public_key):
            return None
        with state.lock:
            known = registered(state, public_key)
            return known or state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, public_key, 0)

    def online_nodes(request: Any, account: Any, state: InMemoryLinkState) -> ListNodesResponse:
        return ListNodesResponse(nodes_info=state.get_node_info(statuses=["online"]))

    patch.object(InMemoryLinkState, "get_node_id_by_public_key", node_of).start()
    patch.object(control_handlers, "list_nodes", online_nodes).start()


def _allow_turns() -> None:
    """Let a device connect again at any time, and sleep as soon as it has uploaded."""
    from flwr.server.superlink.linkstate import InMemoryLinkState, in_memory_linkstate

    from fedpriv.federation.link.turn import TURN_HEARTBEAT

    activate = InMemoryLinkState.activate_node

    def activate_anew(state: InMemoryLinkState, node_id: int, heartbeat_interval: float) -> bool:
        with state.lock:
            if heartbeat_interval == TURN_HEARTBEAT:
                state.deactivate_node(node_id)
            return activate(state, node_id, heartbeat_interval)

    patch.object(InMemoryLinkState, "activate_node", activate_anew).start()
    # Flower answers for a node that has gone offline, even if the node's own reply is there.
    availability = "check_node_availability_for_in_message"
    patch.object(in_memory_linkstate, availability, lambda **_: {}).start()


def supernode() -> None:
    """Run a SuperNode."""
    from flwr.supernode.cli import flower_supernode
    from flwr.supernode.nodestate.in_memory_nodestate import InMemoryNodeState

    # Flower would send the training time along with each reply.
    patch.object(InMemoryNodeState, "get_message_processing_duration", lambda *_, **__: 0.0).start()
    flower_supernode()


def run(program: Callable[[], None]) -> NoReturn:
    """Run one of the two as this process."""
    try:
        program()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)  # after an error, a SuperNode's web server would keep it alive and idle


if __name__ == "__main__":
    run(supernode)
