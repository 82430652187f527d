"""Giving browsers an address of their own, with a certificate that they trust."""

import ssl
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509

from fedpriv.deploy.addresses import Deployment, Page, plain_host, plain_origin
from fedpriv.deploy.page_files import require_page
from fedpriv.deploy.server.folder import ServerFolder
from fedpriv.errors import InputError
from fedpriv.runs.store.documents import write_document


def set_page(
    folder: ServerFolder,
    host: str | None,
    port: int,
    certificate: Path | None,
    key: Path | None,
    hosted_at: str | None = None,
) -> Page:
    """Store where browsers reach the server, from its next start on.

    With `hosted_at` the server answers the page that its helper hosts there, and has none itself.
    """
    deployment = folder.read()
    if hosted_at is None:
        require_page()
    elif folder.helper() is None:
        raise InputError("`hosted_at` needs a helper; run 'fedpriv deploy helper use' first.")
    page = new_page(deployment, host, port, certificate, key, hosted_at)
    write_document(folder.page_file, page)
    return page


def new_page(
    place: Deployment,
    host: str | None,
    port: int,
    certificate: Path | None,
    key: Path | None,
    other_origin: str | None,
) -> Page:
    """Return a server's or a helper's address for browsers, once its certificate is checked.

    It needs a port of its own, since the first one has a certificate that no browser trusts.
    """
    other = None if other_origin is None else plain_origin(other_origin)
    if port == place.port:
        raise InputError(f"Port {port} has fedpriv's own TLS; give browsers another `port`.")
    if certificate is None and key is None and host == "localhost":
        return Page(host=host, port=port, other_origin=other)
    if certificate is None or key is None:
        raise InputError(
            "Browsers need a `certificate` that they trust, and its `key`. To try the page on this "
            "machine alone, set `host` to localhost instead."
        )
    page = Page(
        host=plain_host(host or place.host),
        port=port,
        certificate=str(certificate.absolute()),
        key=str(key.absolute()),
        other_origin=other,
    )
    _check_certificate(certificate, key, page.host)
    return page


def _check_certificate(certificate: Path, key: Path, host: str) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
        own = x509.load_pem_x509_certificates(certificate.read_bytes())[0]
        names = own.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except (OSError, ValueError, x509.ExtensionNotFound):
        raise InputError(
            f"{certificate} and {key} are not a server's certificate and its key, both in PEM and "
            "without a password. From certbot, give fullchain.pem and privkey.pem."
        ) from None
    covered = {str(name.value).lower() for name in names}
    if not covered & {host, f"*.{host.partition('.')[2]}"}:
        raise InputError(
            f"{certificate} is for {', '.join(sorted(covered))}, and not for {host}. Give another, "
            "or set `host`."
        )
    if own.not_valid_after_utc < datetime.now(UTC):
        raise InputError(f"{certificate} expired on {own.not_valid_after_utc:%F}; renew it.")
