"""The server's requests to its helper, over TLS with a certificate on each side."""

import ssl
import time
from collections.abc import Callable
from typing import Self

import httpx
from pydantic import TypeAdapter

from fedpriv.deploy.fleet.connection import is_remote
from fedpriv.deploy.helper.card import HelperCard
from fedpriv.deploy.server.folder import ServerFolder
from fedpriv.errors import InputError, shown
from fedpriv.privacy.secure_aggregation.description import MOST_COORDINATES, RefusedError
from fedpriv.privacy.secure_aggregation.helper import EndedError, Progress
from fedpriv.privacy.secure_aggregation.ring import HEADING_BYTES, WORD

_TIMEOUT, _RETRY = 60.0, 2.0  # seconds
_LONGEST_NOTE = 2000  # bytes of any answer but that to a step
_PROGRESS = TypeAdapter(Progress)


class HelperLink:
    """Every request may be repeated, so once the helper has answered, an outage is waited out."""

    def __init__(self, folder: ServerFolder, card: HelperCard, say: Callable[[str], None]) -> None:
        tls = ssl.create_default_context(cadata=card.authority)
        try:
            tls.load_cert_chain(folder.client_certificate, folder.client_key)
        except OSError:
            raise InputError(
                f"{folder.client_certificate} or its key is missing or damaged. Run 'fedpriv "
                "deploy helper use' again."
            ) from None
        self._address, self._say, self._has_answered = card.address, say, False
        self._client = httpx.Client(
            base_url=f"https://{card.address}/v1/",
            verify=tls,
            timeout=_TIMEOUT,
            trust_env=is_remote(card.address),
            limits=httpx.Limits(keepalive_expiry=3),  # the helper closes an idle connection after 5
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def begin(self, proposal: bytes) -> bytes:
        """Return the nonce of a new mechanism."""
        return self._post("mechanisms", proposal)

    def progress(self, digest: bytes) -> Progress:
        """Return where the helper says that a mechanism stands."""
        answer = self._post(f"mechanisms/{digest.hex()}/progress")
        try:
            return _PROGRESS.validate_json(answer)
        except ValueError:
            raise RefusedError("The helper's answer makes no sense; tell its operator.") from None

    def admit(self, digest: bytes, step: int, device: bytes, sealed: bytes) -> None:
        """Forward a sealed seed, and raise `RefusedError` unless it is admitted."""
        self._post(f"mechanisms/{digest.hex()}/{step}/admit", device + sealed)

    def close(self, digest: bytes, step: int, at_least: int = 0) -> bytes:
        """Return the helper's answer to a step."""
        longest = HEADING_BYTES + WORD.itemsize * MOST_COORDINATES
        return self._post(
            f"mechanisms/{digest.hex()}/{step}/close", at_least.to_bytes(8, "little"), longest
        )

    def _post(self, path: str, body: bytes = b"", longest: int = _LONGEST_NOTE) -> bytes:
        is_waiting = False
        while True:
            try:
                answer = self._post_once(path, body, longest)
                if is_waiting:
                    self._say("The helper is back.")
                return answer
            except httpx.HTTPError as error:
                if not self._has_answered:
                    raise self._unusable(error) from None
                if not is_waiting:
                    self._say(
                        "The helper does not answer. The run waits until it is back, and an open "
                        "round loses the uploads that are due meanwhile."
                    )
                is_waiting = True
                time.sleep(_RETRY)

    def _unusable(self, error: httpx.HTTPError) -> InputError:
        if isinstance(error, httpx.HTTPStatusError):
            return InputError(f"The helper at {self._address} has failed; its own log says why.")
        return InputError(
            f"The helper at {self._address} does not answer ({error}). It may be down, or be set "
            "up for another server; ask its operator."
        )

    def _post_once(self, path: str, body: bytes, longest: int) -> bytes:
        content = bytearray()
        with self._client.stream("POST", path, content=body) as response:
            for part in response.iter_raw():
                content += part
                if len(content) > longest:
                    raise RefusedError("The helper's answer is too long; tell its operator.")
        if response.is_server_error:
            response.raise_for_status()
        self._has_answered = True
        if response.status_code == httpx.codes.GONE:
            raise EndedError(
                "The helper has lost this run's mechanism, and never reopens one. Continue with "
                "`resume`, which begins another at a further cost in privacy."
            )
        if not response.is_success:
            raise RefusedError(f"The helper refuses: {shown(content.decode(errors='replace'))}")
        return bytes(content)
