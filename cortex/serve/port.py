"""The port that all of a server's processes share."""

import errno
import ipaddress
import socket
from typing import Any

from msgspec import Struct

from cortex.lib.errors import StartError


class Port(Struct, frozen=True):
    """Connections come from `listener`, and from `handed` when a process has passed one on.

    Closing an idle connection could cross with its caller's next request. Passing it on cannot.
    """

    listener: socket.socket
    handed: socket.socket
    handing: socket.socket

    def take(self, source: socket.socket) -> tuple[socket.socket, Any] | None:
        """None if another process was quicker, or the caller has left."""
        try:
            if source is self.listener:
                return source.accept()
            for descriptor in socket.recv_fds(source, 1, 1)[1]:
                connection = socket.socket(fileno=descriptor)
                connection.set_inheritable(False)
                try:
                    return connection, connection.getpeername()
                except OSError:
                    connection.close()
        except (BlockingIOError, ConnectionError):
            pass
        return None

    def hand_on(self, connection: int) -> bool:
        """False if too many are waiting to be taken."""
        try:
            socket.send_fds(self.handing, [b"c"], [connection])
        except OSError:
            return False
        return True

    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.listener.getsockname()[0]).is_loopback

    def number(self) -> int:
        return int(self.listener.getsockname()[1])

    def url(self) -> str:
        host, port = self.listener.getsockname()[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def open_port(host: str, port: int, backlog: int) -> Port:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen(backlog)
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None)
        flag = "--port" if code in (errno.EADDRINUSE, errno.EACCES) else "--host"
        reason = str(getattr(error, "strerror", None) or error).lower()
        raise StartError(
            f"cannot listen on {host}:{port}: {reason}; choose another {flag}"
        ) from None
    sockets = listener, *socket.socketpair()
    for each in sockets:
        each.setblocking(False)
    return Port(*sockets)
