"""Giving browsers an address of their own, with a certificate that they trust."""

import ssl
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509

from fedpriv.deploy.proxy import require_page
from fedpriv.deploy.server_folder import Page, ServerFolder
from fedpriv.errors import InputError
from fedpriv.runs.store.documents import write_document


def set_page(
    folder: ServerFolder, host: str | None, port: int, certificate: Path | None, key: Path | None
) -> None:
    """Store where the page is served, from the server's next start on.

    It needs a port of its own, since Python devices trust only the deployment's own authority.
    """
    deployment = folder.read()
    require_page()
    if port == deployment.port:
        raise InputError(f"Python devices connect to port {port}; give browsers another `port`.")
    if certificate is None and key is None and host == "localhost":
        page = Page(host=host, port=port)
    elif certificate is None or key is None:
        raise InputError(
            "Browsers need a `certificate` that they trust, and its `key`. To try the page on this "
            "machine alone, set `host` to localhost instead."
        )
    else:
        host = (host or deployment.host).strip().strip("[]").lower()
        page = Page(
            host=host, port=port, certificate=str(certificate.absolute()), key=str(key.absolute())
        )
        _check_certificate(certificate, key, host)
    write_document(folder.page_file, page)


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
