"""The server's front desk: the few requests that are neither a static file nor Flower's.

It knows who is enrolled and who is online, and never who is in a cohort. It logs nothing. The
secret behind the notice is new at each start and never stored, or a backup would decode old ones.
"""

import hmac
import json
import os
import time
from contextlib import AbstractContextManager, suppress

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from fedpriv.deploy.certificates import from_pem
from fedpriv.deploy.fleet import pacing
from fedpriv.deploy.fleet.admission import Admission
from fedpriv.deploy.fleet.notice import device_secret, secret_name
from fedpriv.deploy.server import invitations
from fedpriv.deploy.server.folder import ServerFolder
from fedpriv.deploy.web_server import serving
from fedpriv.errors import InputError
from fedpriv.federation.link.signatures import signer_of

_PATIENCE = 2.5  # hellos, after which a silent device is offline


class Desk:
    """Answers devices behind nginx, and the operator's own commands on loopback."""

    def __init__(self, folder: ServerFolder, operator_secret: bytes) -> None:
        self._folder, self._operator_secret = folder, operator_secret
        self._admission, self._notice_secret = Admission(folder), os.urandom(32)
        self._online_until: dict[bytes, float] = {}
        self.app = Starlette(
            routes=[
                Route("/v1/hello", self._hello, methods=["POST"]),
                Route("/v1/goodbye", self._goodbye, methods=["POST"]),
                Route("/v1/join", self._join, methods=["POST"]),
                Route("/v1/leave", self._leave, methods=["POST"]),
                Route("/admitted", self._admitted),  # nginx asks this before it serves a file
                Route("/online", self._online),
                Route("/notice-secret", self._tell_notice_secret),
            ]
        )

    async def _hello(self, request: Request) -> Response:
        key, enrolled = self._enrolled_key(request), len(self._admission)
        again = pacing.hello_seconds(enrolled)
        self._online_until[key] = time.monotonic() + _PATIENCE * again
        secret = device_secret(self._notice_secret, key).hex()
        name, poll = secret_name(self._notice_secret), pacing.poll_seconds(enrolled)
        return JSONResponse({"secret": secret, "secret_name": name, "again": again, "poll": poll})

    async def _goodbye(self, request: Request) -> Response:
        self._online_until.pop(self._enrolled_key(request), None)
        return JSONResponse({})

    async def _join(self, request: Request) -> Response:
        key = from_pem(_signer(request))
        try:
            token = json.loads(await request.body())["token"]
        except (ValueError, KeyError, TypeError, RecursionError):
            token = None
        if key is None or not isinstance(token, str):
            raise HTTPException(400)
        try:
            await run_in_threadpool(invitations.redeem, self._folder, token, key)
        except InputError as refusal:
            return JSONResponse({"refusal": str(refusal)}, 403)
        return JSONResponse({})

    async def _leave(self, request: Request) -> Response:
        name = self._admission.name_of(self._enrolled_key(request)) or ""
        with suppress(InputError):  # it has just been revoked
            await run_in_threadpool(invitations.withdraw, self._folder, name)
        return JSONResponse({})

    async def _admitted(self, request: Request) -> Response:
        self._enrolled_key(request)
        return Response()

    async def _online(self, request: Request) -> Response:
        self._require_operator(request)
        now = time.monotonic()
        return JSONResponse([key.decode() for key, end in self._online_until.items() if end > now])

    async def _tell_notice_secret(self, request: Request) -> Response:
        self._require_operator(request)
        return Response(self._notice_secret)

    def _require_operator(self, request: Request) -> None:
        given = request.headers.get("fedpriv-operator", "").encode()
        if not hmac.compare_digest(given, self._operator_secret.hex().encode()):
            raise HTTPException(403)

    def _enrolled_key(self, request: Request) -> bytes:
        if self._admission.name_of(key := _signer(request)) is None:
            raise HTTPException(403)
        return key


def _signer(request: Request) -> bytes:
    if (key := signer_of(request.headers)) is None:
        raise HTTPException(401)
    return key


def open_desk(folder: ServerFolder, operator_secret: bytes) -> AbstractContextManager[int]:
    """Serve on loopback during the block, which gets the port."""
    return serving(Desk(folder, operator_secret).app, "127.0.0.1", 0)
