"""A connection that Python opens leads to the stand-in, unless its destination is open or it is for a download."""

import contextlib
import contextvars
import socket
from collections.abc import Callable, Iterator
from typing import Any

from trainwreck.sandbox.inside.network import stand_in
from trainwreck.sandbox.inside.network.destinations import Destinations, is_vacant, shown
from trainwreck.sandbox.inside.replacing import around

_INTERNET = (socket.AF_INET, socket.AF_INET6)
_NAME_SERVICE = 53
_is_vouched_for = contextvars.ContextVar("is_vouched_for", default=False)


@contextlib.contextmanager
def vouched_for() -> Iterator[None]:
    """For a client each of whose requests is judged before it is sent."""
    token = _is_vouched_for.set(True)
    try:
        yield
    finally:
        _is_vouched_for.reset(token)


def guard_sockets(destinations: Destinations) -> None:
    def is_held(line: socket.socket, address: Any) -> bool:
        if line.family not in _INTERNET or not isinstance(address, tuple) or len(address) < 2:
            return False
        host, port = address[0].decode() if isinstance(address[0], bytes) else address[0], address[1]
        if line.type != socket.SOCK_STREAM:
            return port != _NAME_SERVICE and not destinations.is_allowed(host, port)
        if _is_vouched_for.get() or is_vacant(host, port) or destinations.is_open(host, port):
            return False
        destinations.note_held(f"a connection to {shown(host, port)}")
        return True

    def connect(original: Callable[..., Any], line: socket.socket, address: Any) -> Any:
        # A datagram socket sends nothing as it connects, and libraries learn their own address that way.
        if line.type == socket.SOCK_STREAM and is_held(line, address):
            host = f"::ffff:{stand_in.HOST}" if line.family == socket.AF_INET6 else stand_in.HOST
            address = host, stand_in.port()
        return original(line, address)

    def send(original: Callable[..., Any], line: socket.socket, data: Any, *rest: Any) -> Any:
        if line.family in _INTERNET and line.type != socket.SOCK_STREAM:
            address = rest[-1] if rest and isinstance(rest[-1], tuple) else line.getpeername()
            if is_held(line, address):
                destinations.note_held(f"a datagram to {shown(*address[:2])}")
                return sum(map(len, data)) if original.__name__ == "sendmsg" else len(data)
        return original(line, data, *rest)

    for name in ("connect", "connect_ex"):
        around(socket.socket, name, connect)
    for name in ("send", "sendall", "sendto", "sendmsg"):
        around(socket.socket, name, send)
