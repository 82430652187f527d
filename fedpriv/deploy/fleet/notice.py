"""The notice: one small file, the same for all, from which each device learns if it is wanted.

Each device shares a secret with the server. The notice lists a tag for each wanted device, which
only that device and the server can compute, among random ones that pad the list to a length fixed
from public numbers. So nobody can tell who else is wanted, or how many. docs/protocol.md has more.
"""

import base64
import hashlib
import hmac
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

TAG_BYTES = 6
WANTED, RECEIVED = "wanted", "received"  # the two purposes of tags


@dataclass(frozen=True, kw_only=True)
class Call:
    """An open round, or a greeting. Times are whole seconds of the server's clock."""

    id: str
    round: str  # what logs call it
    opens: int
    closes: int
    spread: int  # seconds, over which the devices spread the starts of their turns
    may_close_early: bool
    instruction: str  # the name of a file
    secret_name: str  # of the server's secret that the tags are made with
    tags: str


@dataclass(frozen=True, kw_only=True)
class Receipts:
    """Whose answers to a call arrived in time."""

    id: str
    secret_name: str
    tags: str


@dataclass(frozen=True, kw_only=True)
class Notice:
    """The content of /v1/notice."""

    FORMAT: ClassVar[str] = "fedpriv-notice"
    call: Call | None = None
    receipts: list[Receipts] = field(default_factory=list)  # of the latest calls
    latest: str | None = None  # the instruction that has the newest model


def device_secret(server_secret: bytes, public_key: bytes) -> bytes:
    """Return the secret that the server tells one device, and no other."""
    return hmac.digest(server_secret, public_key, hashlib.sha256)


def secret_name(server_secret: bytes) -> str:
    """Return a public word by which a device can tell whether its own secret is current."""
    return device_secret(server_secret, b"name").hex()[:16]


def write_tags(
    secrets: Mapping[int, bytes], chosen: Collection[int], purpose: str, call: str, length: int
) -> str:
    """Return the chosen devices' tags, padded to `length` and sorted.

    Every device's tag is computed, so that the time this takes says nothing of how many there are.
    """
    every = {user: _tag(secret, purpose, call) for user, secret in secrets.items()}
    tags = [every[user] for user in chosen if user in every]
    padding = [os.urandom(TAG_BYTES) for _ in range(length)]
    return base64.b64encode(b"".join(sorted(tags + padding[len(tags) :]))).decode()


def has_tag(tags: str, secret: bytes, purpose: str, call: str) -> bool:
    """Say whether a list has this device's tag."""
    listed, own = base64.b64decode(tags), _tag(secret, purpose, call)
    place = listed.find(own)
    return place >= 0 and place % TAG_BYTES == 0


def _tag(secret: bytes, purpose: str, call: str) -> bytes:
    return hmac.digest(secret, f"{purpose} {call}".encode(), hashlib.sha256)[:TAG_BYTES]
