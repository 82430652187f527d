"""The running helper: four requests from its one server, and the page if it hosts that."""

import mimetypes
import ssl
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from fedpriv.deploy.addresses import Page
from fedpriv.deploy.helper.folder import HelperFolder
from fedpriv.deploy.helper.records import FolderRecords
from fedpriv.deploy.page_files import page_content, page_headers, require_page
from fedpriv.deploy.services import tell
from fedpriv.deploy.web_server import serving
from fedpriv.errors import InputError
from fedpriv.privacy.secure_aggregation.description import RefusedError
from fedpriv.privacy.secure_aggregation.helper import EndedError, Helper
from fedpriv.privacy.secure_aggregation.sealing import KEY_BYTES, key_bytes

_LONGEST_BODY = 1024  # bytes


def serve(folder: HelperFolder) -> None:
    """Run until interrupted."""
    setup = folder.read()
    with folder.helper.claimed(), listening(folder):
        folder.helper.publish(ready=True)
        tell(f"The server at {setup.server.address} can connect to {folder.card().address}.")
        threading.Event().wait()


@contextmanager
def listening(folder: HelperFolder) -> Iterator[None]:
    """Answer the server during the block, and browsers too if there is a page."""
    setup, key, page = folder.read(), folder.private_key(), folder.page()
    if key_bytes(key.public_key()).hex() != folder.card().public_key:
        raise InputError(f"{folder.card_file} is another helper's; put this one's own back.")
    folder.policy()  # a damaged one is refused now, and not when a run begins
    app = _api(Helper(key, FolderRecords(folder, tell)))
    tls = _tls(str(folder.certificate), str(folder.tls_key))
    # Only the deployment's authority vouches for a client, and it certifies no device.
    tls.load_verify_locations(cadata=setup.server.authority)
    tls.verify_mode = ssl.CERT_REQUIRED
    with ExitStack() as stack:
        stack.enter_context(serving(app, setup.place.listen, setup.place.port, tls))
        if page is not None:
            site = _site(folder, page)
            if page.certificate is None or page.key is None:
                stack.enter_context(serving(site, "127.0.0.1", page.port))
            else:
                page_tls = _tls(page.certificate, page.key)
                stack.enter_context(serving(site, setup.place.listen, page.port, page_tls))
        yield


def _tls(certificate: str, key: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    try:
        context.load_cert_chain(certificate, key, password="")
    except OSError:
        raise InputError(f"Cannot use {certificate} with {key}; check both files.") from None
    return context


def _api(helper: Helper) -> Starlette:
    def begin(body: bytes) -> Response:
        return Response(helper.begin(body))

    def progress(body: bytes, mechanism: str) -> Response:
        return JSONResponse(asdict(helper.progress(_digest(mechanism))))

    def admit(body: bytes, mechanism: str, step: int) -> Response:
        helper.admit(_digest(mechanism), step, body[:KEY_BYTES], body[KEY_BYTES:])
        return Response()

    def close(body: bytes, mechanism: str, step: int) -> Response:
        return Response(helper.close(_digest(mechanism), step, int.from_bytes(body, "little")))

    routes: dict[str, Callable[..., Response]] = {
        "/v1/mechanisms": begin,
        "/v1/mechanisms/{mechanism}/progress": progress,
        "/v1/mechanisms/{mechanism}/{step:int}/admit": admit,
        "/v1/mechanisms/{mechanism}/{step:int}/close": close,
    }
    return Starlette(
        routes=[Route(path, _endpoint(act), methods=["POST"]) for path, act in routes.items()]
    )


def _endpoint(act: Callable[..., Response]) -> Callable[[Request], Awaitable[Response]]:
    async def respond(request: Request) -> Response:
        body = b""
        async for part in request.stream():
            if len(body := body + part) > _LONGEST_BODY:
                return PlainTextResponse("That request is too long.", 413)
        try:
            return await run_in_threadpool(act, body, **request.path_params)
        except RefusedError as refusal:
            if not request.url.path.endswith("/admit"):  # those would list who took part
                tell(f"A request is refused. {refusal}")
            return PlainTextResponse(str(refusal), 410 if isinstance(refusal, EndedError) else 403)
        except Exception as error:  # whose text is for this operator alone
            tell(f"A request has failed. {error or repr(error)}")
            return PlainTextResponse("The helper has failed; its log says why.", 503)

    return respond


def _digest(name: str) -> bytes:
    try:
        return bytes.fromhex(name)
    except ValueError:
        raise RefusedError("A mechanism's name is its digest, in hexadecimal.") from None


def _site(folder: HelperFolder, page: Page) -> Starlette:
    """Return the static page. Its uploads go straight to the server, and never pass here."""
    require_page()
    server = page.other_origin or ""
    files, headers = page_content(folder.card(), server), page_headers(server)

    def send(request: Request) -> Response:
        name = request.path_params["name"] or "index.html"
        if name not in files:
            return PlainTextResponse("There is no such file.", 404)
        return Response(files[name], headers=headers, media_type=mimetypes.guess_type(name)[0])

    return Starlette(routes=[Route("/{name:path}", send)], middleware=[Middleware(GZipMiddleware)])
