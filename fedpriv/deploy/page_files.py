"""The page's files, as the server or the helper hosts them."""

import json
from pathlib import Path

from fedpriv.deploy.helper.card import HelperCard
from fedpriv.errors import InputError

PAGE_FILES = Path(__file__).with_name("page")  # which `make page` builds
SITE_FILE = "site.json"


def require_page() -> None:
    """Refuse to go on without the browser's files."""
    if not (PAGE_FILES / "kernel.wasm").is_file():
        raise InputError(
            "The page for browsers has not been built. In fedpriv's checkout, run 'make page', "
            "and install fedpriv again unless it is installed with --editable."
        )


def page_content(helper: HelperCard | None, server_origin: str = "") -> dict[str, bytes]:
    """Return the files by name. One tells the page its helper, and its server if that is apart."""
    facts = helper and {"public_key": helper.public_key, **vars(helper.facts())}
    site = {"version": 1, "server": server_origin, "helper": facts}
    built = {path.name: path.read_bytes() for path in PAGE_FILES.glob("*")}
    return built | {SITE_FILE: json.dumps(site).encode()}


def page_headers(server_origin: str = "") -> dict[str, str]:
    """Return the headers that keep the page from reaching anything but its own servers."""
    sources = [
        "default-src 'none'",
        "script-src 'self' 'wasm-unsafe-eval'",
        "style-src 'self'",
        f"connect-src 'self' {server_origin}".strip(),
        "img-src data:",
        *(f"{name} 'none'" for name in ("base-uri", "form-action", "frame-ancestors")),
    ]
    return {
        "Cache-Control": "no-cache",
        "Content-Security-Policy": "; ".join(sources),
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",
    }
