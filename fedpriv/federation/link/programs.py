"""Runs Flower's SuperLink or SuperNode, patched so that it reveals nothing about cohorts.

Usage: python -m fedpriv.federation.link.programs flower-superlink|flower-supernode ARGUMENTS
"""

import logging
import os
import sys
import traceback
from unittest.mock import patch


def _superlink() -> None:
    from flwr.server.superlink.linkstate import InMemoryLinkState
    from flwr.superlink.cli import flower_superlink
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
    flower_superlink()


def _supernode() -> None:
    from flwr.supernode.cli import flower_supernode
    from flwr.supernode.nodestate.in_memory_nodestate import InMemoryNodeState

    # Flower would send the training time along with each reply.
    patch.object(InMemoryNodeState, "get_message_processing_duration", lambda *_, **__: 0.0).start()
    flower_supernode()


if __name__ == "__main__":
    del sys.argv[0]
    try:
        {"flower-superlink": _superlink, "flower-supernode": _supernode}[sys.argv[0]]()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)  # after an error, a SuperNode's web server would keep it alive and idle
