"""A device's requests to its server, signed with its key and timed by the server's clock."""

import json
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from pathlib import Path

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey

from fedpriv.deploy.fleet.notice import Notice
from fedpriv.errors import InputError
from fedpriv.federation.link.signatures import public_pem, signed_headers
from fedpriv.runs.store.documents import parse_document

_TIMEOUT = 60.0  # seconds without any progress


class EarlierServerError(Exception):
    """The server is of a release that posts no notice."""


@dataclass(frozen=True, kw_only=True)
class Welcome:
    """The answer to a hello."""

    secret: bytes  # for reading the notice
    secret_name: str
    again: float  # seconds until the next hello
    poll: float


class Connection:
    """Its calls raise `httpx.HTTPError` when trying again may help, and else `InputError`."""

    def __init__(self, address: str, trust: ssl.SSLContext, key: EllipticCurvePrivateKey) -> None:
        self.address, self.public_key = address, public_pem(key)
        self._trust, self._key = trust, key
        self._clock_offset = time.time() - time.monotonic()

    def now(self) -> float:
        """Return the server's time, which no change of this machine's clock disturbs."""
        return time.monotonic() + self._clock_offset

    @contextmanager
    def session(self, timeout: float = _TIMEOUT) -> Iterator["Session"]:
        """Hold one connection for the block. An idle device keeps none."""
        address, may_use_proxy = f"https://{self.address}", is_remote(self.address)
        with httpx.Client(
            base_url=address, verify=self._trust, timeout=timeout, trust_env=may_use_proxy
        ) as client:
            yield Session(self, client)

    def request(
        self, client: httpx.Client, path: str, body: bytes | None, *, signed: bool
    ) -> httpx.Response:
        """Get a path, or post a body to it, and set the clock by the answer."""
        for _ in range(2):  # a refused signature may be from a clock that stood still in sleep
            headers = {"content-type": "application/protobuf"} if "/fleet/" in path else {}
            if signed:
                headers |= signed_headers(self._key, self.now())
            response = self._send(client, path, body, headers)
            if response.status_code != httpx.codes.UNAUTHORIZED:
                break
        return response

    def _send(
        self, client: httpx.Client, path: str, body: bytes | None, headers: dict[str, str]
    ) -> httpx.Response:
        try:
            method = "GET" if body is None else "POST"
            with client.stream(method, path, content=body, headers=headers) as response:
                if "date" in response.headers:  # read before a long body has made it stale
                    stated = parsedate_to_datetime(response.headers["date"]).timestamp()
                    if abs(stated + 0.5 - self.now()) > 1:
                        self._clock_offset = stated + 0.5 - time.monotonic()
                response.read()
        except httpx.TransportError as error:
            if "CERTIFICATE_VERIFY_FAILED" not in str(error) or _is_about_dates(error):
                raise
            raise InputError(
                f"{self.address} is not the server that invited this device ({error}). Join again "
                "with its current invitation."
            ) from None
        return response


def is_remote(address: str) -> bool:
    """Say whether host:port is another machine's, and so may be reached through a web proxy."""
    return not address.startswith(("127.0.0.1:", "localhost:", "[::1]:"))


def _is_about_dates(error: Exception) -> bool:
    """Say whether a certificate was refused for its dates, as after a jump of this clock."""
    return "not yet valid" in str(error) or "has expired" in str(error)


@dataclass(frozen=True)
class Session:
    """Some requests over one connection."""

    connection: Connection
    client: httpx.Client

    def notice(self) -> tuple[Notice, str]:
        """Return the notice, and a word that changes whenever the server starts again."""
        response = self.connection.request(self.client, "/v1/notice", None, signed=False)
        if response.status_code == httpx.codes.FORBIDDEN:
            raise EarlierServerError
        start = response.headers.get("fedpriv-start", "")
        if response.status_code == httpx.codes.NOT_FOUND:  # there has been no run yet
            return Notice(), start
        content = response.raise_for_status().content
        return parse_document(content, Path("The server's notice"), Notice, ""), start

    def hello(self) -> Welcome:
        """Say that this device is online, and raise if the server refuses it."""
        response = self.connection.request(self.client, "/v1/hello", b"", signed=True)
        if response.status_code == httpx.codes.FORBIDDEN:
            self.notice()  # which tells whether it refuses every hello
            raise InputError(
                f"The server at {self.connection.address} refuses this device. Its key is not "
                "enrolled, or has been revoked."
            )
        facts = response.raise_for_status().json()
        secret, again, poll = bytes.fromhex(facts["secret"]), facts["again"], facts["poll"]
        name = facts["secret_name"]
        return Welcome(secret=secret, secret_name=name, again=max(again, 1), poll=max(poll, 0.1))

    def join(self, token: str) -> None:
        """Enrol this device's key by an invitation."""
        body = json.dumps({"token": token}).encode()
        response = self.connection.request(self.client, "/v1/join", body, signed=True)
        if response.status_code == httpx.codes.FORBIDDEN:
            raise InputError(str(response.json()["refusal"]))
        response.raise_for_status()

    def download(self, name: str) -> bytes:
        """Return an instruction or a model."""
        response = self.connection.request(self.client, f"/v1/files/{name}", None, signed=True)
        return response.raise_for_status().content

    def post(self, path: str, body: bytes = b"") -> bytes:
        """Return the answer to a signed request."""
        response = self.connection.request(self.client, path, body, signed=True)
        return response.raise_for_status().content
