"""Judges each request of Python's HTTP clients before it is sent. Only a download leaves the trial.

A client that is missing here cannot download, since `sockets` holds back its connections.
"""

import re
import socket
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any
from urllib.parse import urlsplit

from trainwreck.sandbox.inside.network import stand_in
from trainwreck.sandbox.inside.network.destinations import Destinations, shown
from trainwreck.sandbox.inside.network.sockets import vouched_for
from trainwreck.sandbox.inside.network.trackers import TRACKERS
from trainwreck.sandbox.inside.replacing import around_once_imported

# Requests that only read, though their method does not say so: a file's size on the Hub, a fetch by git, and the
# tokens with which object stores are read.
_READS = re.compile(
    r"""POST\ [^/]+/(.+/)?api/(models|datasets|spaces|buckets)/.+/paths-info(/.*)?
    | POST\ [^/]+/.+/git-upload-pack
    | POST\ (oauth2\.googleapis\.com|sts(\.[\w-]+)?\.(googleapis|amazonaws)\.com|login\.microsoftonline\.com)/.*
    | PUT\ [^/]+/latest/api/token""",
    re.VERBOSE,
)
_PLUMBING = {
    *sys.stdlib_module_names,
    *("aiohttp", "anyio", "backoff", "httpcore", "httpcore2", "httpx", "httpx2", "requests", "tenacity"),
    *("trainwreck", "urllib3"),
}

IsHeld = Callable[..., bool]
Original = Callable[..., Any]


def is_download(method: str, host: str, target: str) -> bool:
    return method in ("GET", "HEAD") or bool(_READS.fullmatch(f"{method} {host}{target.partition('?')[0]}"))


def guard_requests(destinations: Destinations) -> None:
    def is_held(method: str, host: str, port: int, target: str, upgrades: bool = False) -> bool:
        method = method.upper()
        if "://" in target.partition("?")[0] and (url := urlsplit(target)).hostname:  # by way of a proxy
            host, port, target = url.hostname, url.port or (443 if url.scheme == "https" else 80), url.path
        if is_download(method, host, target) and not upgrades and _sender() not in TRACKERS:
            return False
        if destinations.is_open(host, port):
            return False
        destinations.note_held(f"{method} to {shown(host, port)}")
        return True

    around_once_imported("http.client", "HTTPConnection.putrequest", _putrequest, is_held)
    around_once_imported("http.client", "HTTPConnection.connect", _vouched)
    around_once_imported("http.client", "HTTPConnection.send", _vouched)
    around_once_imported("urllib.request", "FTPHandler.ftp_open", _vouched)
    around_once_imported("aiohttp.connector", "BaseConnector.connect", _aiohttp, is_held)
    for module in ("urllib3.connectionpool", "pip._vendor.urllib3.connectionpool"):
        around_once_imported(module, "HTTPConnectionPool.urlopen", _urllib3, is_held)
    for module in ("httpcore", "httpcore2"):
        around_once_imported(module, "ConnectionPool.handle_request", _httpcore, is_held)
        around_once_imported(module, "AsyncConnectionPool.handle_async_request", _httpcore_later, is_held)


def _sender() -> str | None:
    """The package that makes this request."""
    frame: FrameType | None = sys._getframe()
    while frame and (package := str(frame.f_globals.get("__name__")).partition(".")[0]) in _PLUMBING:
        frame = frame.f_back
    return package if frame else None


def _vouched(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    with vouched_for():
        return original(*args, **kwargs)


def _putrequest(
    is_held: IsHeld, put: Original, line: Any, method: str, url: str, *args: Any, **kwargs: Any
) -> Any:
    if is_held(method, line._tunnel_host or line.host, line._tunnel_port or line.port, url):
        if line.sock:
            line.sock.close()
        line.sock = _vouched(socket.create_connection, (stand_in.HOST, stand_in.port()))
    return put(line, method, url, *args, **kwargs)


def _urllib3(
    is_held: IsHeld, urlopen: Original, pool: Any, method: str, url: str, *args: Any, **kwargs: Any
) -> Any:
    """It connects before it calls `putrequest`."""
    if is_held(method, pool.host, pool.port or (443 if pool.scheme == "https" else 80), url):
        pool, url = sys.modules[urlopen.__module__].HTTPConnectionPool(stand_in.HOST, stand_in.port()), "/"
    return _vouched(urlopen, pool, method, url, *args, **kwargs)


def _httpcore(is_held: IsHeld, handle: Original, pool: Any, request: Any) -> Any:
    return _answer(is_held, request) or _vouched(handle, pool, request)


async def _httpcore_later(is_held: IsHeld, handle: Original, pool: Any, request: Any) -> Any:
    with vouched_for():
        return _answer(is_held, request) or await handle(pool, request)


def _answer(is_held: IsHeld, request: Any) -> Any:
    """httpcore's response, where the request is held back."""
    method, url = request.method.decode(), request.url
    upgrades = any(name.lower() == b"upgrade" for name, _ in request.headers)
    if not is_held(method, url.host.decode(), url.origin.port, url.target.decode("latin-1"), upgrades):
        return None
    status, body = stand_in.answer_to(method)
    httpcore = sys.modules[type(request).__module__]
    return httpcore.Response(status, headers={"Content-Type": "application/json"}, content=body)


async def _aiohttp(
    is_held: IsHeld, connect: Original, connector: Any, req: Any, *args: Any, **kwargs: Any
) -> Any:
    if is_held(req.method, req.url.host, req.url.port, req.url.raw_path, "Upgrade" in req.headers):
        req.url, req.proxy = type(req.url)(f"http://{stand_in.HOST}:{stand_in.port()}/"), None
    with vouched_for():
        return await connect(connector, req, *args, **kwargs)
