"""A client of the SuperLink's Control API, which manages its nodes and its runs."""

import hashlib
import ssl
from contextlib import suppress
from functools import cache
from typing import Self

import httpx
from flwr.proto import control_pb2 as control
from flwr.proto.fab_pb2 import Fab
from flwr.proto.node_pb2 import NodeInfo
from flwr.supercore.control.control_http_client import ControlHttpClient

from fedpriv.federation.link.runtime_api import Endpoint, bypass_proxies
from fedpriv.federation.link.turn import TURN_HEARTBEAT

Unreachable = httpx.HTTPError
Busy = httpx.TimeoutException  # one way of being unreachable: it is there, but does not answer

# Flower needs a bundle for every run. Both sides use their installed fedpriv, so it has no code.
_BUNDLE = b"""
[project]
name = "fedpriv"
version = "1.0.0"

[tool.flwr.app]
publisher = "fedpriv"
components = { serverapp = "use_fedpriv_deploy:run", clientapp = "use_fedpriv_deploy:device" }
"""


class SuperLink:
    """A connection to the Control API. Its calls raise `Unreachable` if the server has gone."""

    def __init__(self, endpoint: Endpoint, timeout: float = 30.0) -> None:
        bypass_proxies()
        trust = ssl.create_default_context(cadata=(endpoint.authority or b"").decode())
        self._client = ControlHttpClient(
            f"https://{endpoint.address}", verify=trust, timeout=timeout
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def online(self) -> dict[bytes, NodeInfo]:
        """Return the nodes that have connected or sent a heartbeat in the last minute."""
        listed = self._client.ListNodes(control.ListNodesRequest()).nodes_info
        return {node.public_key: node for node in listed if node.status == "online"}

    def supernodes(self) -> list[bytes]:
        """Return the keys of those that stay connected, whether or not they are in a cohort."""
        return [key for key, node in self.online().items() if not takes_turns(node)]

    def start_run(self) -> int:
        """Return the id of a new run, whose task then waits to be taken."""
        return self._client.StartRun(control.StartRunRequest(fab=_bundle())).run_id

    def stop_run(self, run: int) -> None:
        """End a run, which deletes its messages."""
        with suppress(Unreachable):
            self._client.StopRun(control.StopRunRequest(run_id=run))

    def stop_all_runs(self) -> None:
        """End all unfinished runs, such as those that a killed process has left."""
        for run, info in self._client.ListRuns(control.ListRunsRequest()).run_dict.items():
            if info.status.status != "finished":
                self.stop_run(run)


def takes_turns(node: NodeInfo) -> bool:
    """Say whether a node connects only to upload a reply, rather than being a SuperNode."""
    return node.heartbeat_interval == TURN_HEARTBEAT


@cache
def _bundle() -> Fab:
    from flwr.cli.build import build_fab_from_files

    content, _ = build_fab_from_files({"pyproject.toml": _BUNDLE})
    return Fab(hash_str=hashlib.sha256(content).hexdigest(), content=content)
