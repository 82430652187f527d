"""Where a server listens, and where devices, browsers and the other server find it."""

import ipaddress
import re
from dataclasses import dataclass
from typing import ClassVar, Self

from fedpriv.errors import InputError, require_count, require_number, shown

HOST_AND_PORT = r"[][a-z0-9.:-]+:[0-9]{1,5}"
_HOST_NAME = r"[a-z0-9][a-z0-9-]{0,62}(?:\.[a-z0-9][a-z0-9-]{0,62})*"
_ORIGIN = rf"(?:https://(?:{_HOST_NAME}|\[[0-9a-f:]+\])|http://localhost)(?::[0-9]{{1,5}})?"


@dataclass(frozen=True)
class Deployment:
    """Where others find a server, and where it listens."""

    FORMAT: ClassVar[str] = "fedpriv-deployment"
    host: str
    port: int
    listen: str

    def __post_init__(self) -> None:
        require_count("port", self.port)
        require_number("port", self.port, most=65535)
        if not (_is_address(self.host) or re.fullmatch(_HOST_NAME, self.host)):
            raise InputError(f"`host` is {self.host!r}; give a name or an IP address alone.")
        if not _is_address(self.listen):
            raise InputError(f"`listen` is {self.listen!r}; give an IP address, such as 0.0.0.0.")

    @classmethod
    def as_given(cls, host: str, port: int, listen: str | None) -> Self:
        """Read an operator's flags. By default it listens everywhere, unless the host is local."""
        host = plain_host(host)
        everywhere = "::" if ":" in host else "0.0.0.0"
        local = {"localhost": "127.0.0.1", "127.0.0.1": host, "::1": host}
        return cls(host, port, listen or local.get(host, everywhere))

    def at(self, host: str) -> str:
        """Return host:port, with an IPv6 address in brackets."""
        return f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"


@dataclass(frozen=True, kw_only=True)
class Page:
    """Where browsers find a server. Without a certificate, that is on its own machine alone."""

    FORMAT: ClassVar[str] = "fedpriv-page"
    host: str
    port: int
    certificate: str | None = None  # the paths are read at each start, so a renewal needs no more
    key: str | None = None
    # If the helper hosts the page, each of the two names the other's address for browsers here.
    other_origin: str | None = None

    def __post_init__(self) -> None:
        Deployment(self.host, self.port, "127.0.0.1")
        if self.other_origin is not None and not re.fullmatch(_ORIGIN, self.other_origin):
            raise InputError(
                f"{shown(self.other_origin)} is not an address for browsers. Give it as the other "
                "operator's command printed it, such as https://fl.example.org:443/."
            )

    @property
    def address(self) -> str:
        """What a browser opens."""
        scheme = "http" if self.certificate is None else "https"
        return f"{scheme}://{Deployment(self.host, self.port, '127.0.0.1').at(self.host)}/"


def plain_host(text: str) -> str:
    """Return a host as it is stored."""
    return text.strip().strip("[]").lower()


def plain_origin(text: str) -> str:
    """Return a page's address as browsers spell its origin."""
    origin = text.strip().lower().removesuffix("/")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def require_host_and_port(address: str) -> None:
    """Raise ValueError for an address in a file that is not host:port."""
    if not re.fullmatch(HOST_AND_PORT, address):
        raise ValueError("the address is not host:port")


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return "%" not in text  # no IPv6 zone, such as %eth0
