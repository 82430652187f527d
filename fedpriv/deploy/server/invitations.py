"""Invitation links, each of which enrols one device under one name, until it expires."""

import hashlib
import re
import secrets
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Self
from urllib.parse import parse_qsl, urlencode, urlsplit

from fedpriv.deploy.addresses import HOST_AND_PORT
from fedpriv.deploy.server.folder import ServerFolder, folded
from fedpriv.errors import InputError, require_number
from fedpriv.runs.store.documents import read_document, write_document

_MOST_HOURS = 24 * 366
_ASK_AGAIN = "Ask whoever invited you for a new one."


@dataclass(frozen=True, kw_only=True)
class Link:
    """What a link carries. All of it follows the #, which a browser sends to no server."""

    token: str
    address: str  # where Python devices connect
    authority: str  # the SHA-256 of the certificate that they trust there

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a link as it was printed."""
        try:
            parts = dict(parse_qsl(urlsplit(text.strip()).fragment))
        except ValueError:
            parts = {}
        forms = {"t": r"[\w-]{22}", "a": HOST_AND_PORT, "c": "[0-9a-f]{64}"}
        if not all(re.fullmatch(form, parts.get(key, "")) for key, form in forms.items()):
            raise InputError("That invitation link is not whole. Copy all of it, in quotes.")
        return cls(token=parts["t"], address=parts["a"], authority=parts["c"])

    def at(self, page: str) -> str:
        """Return the link, which a browser opens at the page's address."""
        parts = {"t": self.token, "a": self.address, "c": self.authority}
        return f"{page}#{urlencode(parts, safe=':')}"


@dataclass
class _Invited:
    name: str
    expires: float
    key: str | None = None  # that has used it


@dataclass
class _Invitations:
    FORMAT: ClassVar[str] = "fedpriv-invitations"
    by_token: dict[str, _Invited] = field(default_factory=dict)  # by its hash, never the token


def fingerprint(authority: str) -> str:
    """Return what a link carries of the authority's certificate."""
    return hashlib.sha256(authority.encode()).hexdigest()


def invite(folder: ServerFolder, names: Sequence[str], hours: float) -> dict[str, str]:
    """Return a link for each name. It replaces any earlier link for that name."""
    require_number("hours", hours, most=_MOST_HOURS)
    deployment, authority = folder.read(), fingerprint(folder.authority.read_text())
    address, page, links = deployment.at(deployment.host), folder.page_address(), {}
    with folder.changing_roster() as roster:
        invited = {name: secrets.token_urlsafe(16) for name in roster.free_names(names)}
        stored = _without(_read(folder), invited).by_token
        for name, token in invited.items():
            stored[_hashed(token)] = _Invited(name, time.time() + 3600 * hours)
            links[name] = Link(token=token, address=address, authority=authority).at(page)
        write_document(folder.invitations, _Invitations(stored), secret=True)
    return links


def redeem(folder: ServerFolder, token: str, public_key: str) -> None:
    """Enrol a key by a link's token. The same key may do so again, as after a lost answer."""
    with folder.changing_roster() as roster:
        stored = _read(folder)
        invited = stored.by_token.get(_hashed(token))
        if invited is None or invited.expires < time.time():
            raise InputError(f"This invitation has expired, or is not known here. {_ASK_AGAIN}")
        if invited.key not in (None, public_key):
            raise InputError(f"This invitation has been used on another device. {_ASK_AGAIN}")
        try:
            roster.enrol(invited.name, public_key)
        except InputError:  # whose words would name other people
            raise InputError(f"This invitation can no longer be used. {_ASK_AGAIN}") from None
        invited.key = public_key
        write_document(folder.invitations, stored, secret=True)  # before the roster is


def withdraw(folder: ServerFolder, name: str) -> None:
    """Cancel a person's link, and revoke their device. Refuse a name that has neither."""
    with folder.changing_roster() as roster:
        stored = _read(folder)
        was_invited = any(folded(one.name) == folded(name) for one in stored.by_token.values())
        if not was_invited or folded(name) in map(folded, roster.devices):
            roster.revoke(name)
        if was_invited:
            write_document(folder.invitations, _without(stored, [name]), secret=True)


def _without(stored: _Invitations, names: Iterable[str]) -> _Invitations:
    """Leave out the links of these people, however they are spelt, and those that have expired."""
    people, now, links = set(map(folded, names)), time.time(), stored.by_token.items()
    return _Invitations(
        {token: one for token, one in links if folded(one.name) not in people and one.expires > now}
    )


def _read(folder: ServerFolder) -> _Invitations:
    if not folder.invitations.exists():
        return _Invitations()
    return read_document(folder.invitations, _Invitations, "Delete it, and invite people anew.")


def _hashed(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
