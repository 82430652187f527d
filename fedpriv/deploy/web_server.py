"""Serving a small web application from a thread. It logs nothing."""

import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.applications import Starlette

from fedpriv.errors import InputError


@contextmanager
def serving(
    app: Starlette, listen: str, port: int, tls: ssl.SSLContext | None = None
) -> Iterator[int]:
    """Serve during the block, and yield the port. For port 0 a free one is chosen."""
    config = uvicorn.Config(
        app, log_config=None, log_level="critical", ws="none", timeout_graceful_shutdown=1
    )
    config.load()
    config.ssl = tls
    server, family = uvicorn.Server(config), socket.AF_INET6 if ":" in listen else socket.AF_INET
    try:
        listening = socket.create_server((listen, port), family=family, backlog=4096)
    except OSError as error:
        raise InputError(
            f"Cannot listen on port {port} of {listen}: {error.strerror}. Stop what does, or "
            "choose another."
        ) from None
    with listening:
        # A request's small writes would otherwise wait 40 ms for each other.
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listening],), daemon=True)
        thread.start()
        try:
            yield listening.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()
