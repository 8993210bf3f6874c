"""The labelling page's server: Starlette on uvicorn, in a thread beside whatever writes the questions."""

import ipaddress
import json
import os
import re
import secrets
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import uvicorn
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.types import Message, Receive, Scope, Send

from playout.domains.text.labelling.desk import Desk, Reply, Undo, Visit
from playout.errors import InputError
from playout.io.terminal import logger

log = logger(__name__)

LARGEST_REQUEST = 1_000_000  # bytes
_LOOPBACK = "127.0.0.1"
_FILES = {"/": ("index.html", "text/html"), "/page.css": ("page.css", "text/css")}
_FILES |= {f"/{name}.js": (f"{name}.js", "text/javascript") for name in ("page", "summary", "dom")}
_FORMS: dict[Callable[[Desk, Any], Any], type[Visit]] = {
    Desk.visit: Visit,
    Desk.answer: Reply,
    Desk.undo: Undo,
    Desk.summary: Visit,
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = [
    (b"content-security-policy", _POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d+)?")


class Server:
    """It listens from the moment that it is made.

    The token and the port are kept in the file `link`, so that the address outlives the process.
    """

    def __init__(self, desk: Desk, link: Path, host: str | None = None, port: int | None = None) -> None:
        self.desk, self.host = desk, (host or _LOOPBACK).lower().strip("[]")
        self.token, usual = _recall(link)
        listener = _listen(self.host, port, usual)
        address, self.port = listener.getsockname()[:2]
        _remember(link, self.token, self.port)
        bound = ipaddress.ip_address(address)
        self.public = not bound.is_loopback
        name = socket.gethostname() if bound.is_unspecified else self.host
        self.url = f"http://{f'[{name}]' if ':' in name else name}:{self.port}/{self.token}/"
        if self.public:
            log.warning("other machines can reach the page, and what passes between them is not encrypted")

        routes = [Route(path, _file(*file)) for path, file in _FILES.items()]
        routes += [Route(f"/{x.__name__}", self._endpoint(x), methods=["POST"]) for x in _FORMS]
        self._app = Starlette(routes=[Mount("/{token}", routes=routes)], max_body_size=LARGEST_REQUEST)
        config = uvicorn.Config(
            self._guarded,
            interface="asgi3",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            log_config=None,
            log_level="error",  # the log of requests would hold the token
            timeout_keep_alive=120,
            timeout_graceful_shutdown=2,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join()

    async def _guarded(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        refusal = self._refusal(Headers(scope=scope), scope["path"])
        await (PlainTextResponse(refusal, 403) if refusal else self._app)(scope, receive, with_headers)

    def _refusal(self, headers: Headers, path: str) -> str | None:
        host = headers.get("host", "").lower()
        if not is_ours(host, self.host, self.public):
            return "This server does not go by that name. Use the address that Playout printed."
        if headers.get("origin", f"http://{host}").lower() not in (f"http://{host}", f"https://{host}"):
            return "Requests from other sites are refused."
        token = path[1:].partition("/")[0].encode(errors="replace")
        if not secrets.compare_digest(token, self.token.encode()):
            return "This page needs the whole address that Playout printed, with its token."
        return None

    def _endpoint(self, action: Callable[[Desk, Any], Any]) -> Callable[[Request], Any]:
        async def endpoint(request: Request) -> Response:
            try:
                work = partial(action, self.desk, _FORMS[action].model_validate_json(await request.body()))
                # Those two read every label. The others take less time than handing them to a thread would.
                found = await run_in_threadpool(work) if action in (Desk.summary, Desk.undo) else work()
            except ValidationError as error:
                first = error.errors()[0]
                return PlainTextResponse(": ".join([*map(str, first["loc"]), first["msg"]]), 400)
            except (InputError, ClientDisconnect) as error:
                return PlainTextResponse(str(error), 400)
            except OSError as error:
                log.warning("an answer could not be saved: %s", error)
                return PlainTextResponse(f"The server cannot write to its disk: {error.strerror}.", 507)
            return Response(json.dumps(found), media_type="application/json")

        return endpoint


def is_ours(header: str, host: str, public: bool) -> bool:
    """Whether a Host header names this server. Any other name may be a site that has pointed it here."""
    if not (found := _HOST.fullmatch(header)):
        return False
    name = found[1] or found[2]
    with suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback or public
    return name in ("localhost", host) or (public and name == socket.gethostname().lower())


def _file(name: str, kind: str) -> Callable[[Request], Any]:
    content = (files(__package__) / "page" / name).read_bytes()

    async def endpoint(request: Request) -> Response:
        return Response(content, media_type=kind)

    return endpoint


def _listen(host: str, port: int | None, usual: int) -> socket.socket:
    """On `port`, or else on the `usual` one if that is free, or else on any."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, usual if port is None else port), family=family)
    except (OSError, TypeError) as error:
        if port is None and usual:
            return _listen(host, None, 0)
        reason = str(getattr(error, "strerror", error)).partition(" (")[0].lower()
        raise InputError(f"cannot listen on {host}{f', port {port}' * bool(port)}: {reason}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply waits 40 ms for its body
    return listener


def _recall(link: Path) -> tuple[str, int]:
    """A file that others could read, as after being copied about, is not believed."""
    with suppress(OSError, ValueError):
        found = re.fullmatch(r"([0-9a-f]{32}) (\d{1,5})\n", link.read_text())
        if found and int(found[2]) < 2**16 and not link.stat().st_mode & 0o077:
            return found[1], int(found[2])
    return secrets.token_hex(16), 0


def _remember(link: Path, token: str, port: int) -> None:
    link.unlink(missing_ok=True)
    with os.fdopen(os.open(link, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(f"{token} {port}\n")
