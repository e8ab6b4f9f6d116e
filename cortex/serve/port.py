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
    sockets = bind(host, port, "--port", backlog=backlog), *socket.socketpair()
    for each in sockets:
        each.setblocking(False)
    return Port(*sockets)


def reserve_port(host: str, port: int, flag: str) -> socket.socket:
    """For workers to listen on, each for itself. Bound alone first, so that no server has it."""
    reserved = bind(host, port, flag)
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    return reserved


def share_port(host: str, port: int) -> socket.socket:
    return bind(host, port, "port", backlog=socket.SOMAXCONN, is_shared=True)


def bind(
    host: str, port: int, flag: str, *, backlog: int | None = None, is_shared: bool = False
) -> socket.socket:
    """Return a bound socket, which listens if it is given a `backlog`. Raises StartError.

    The host `*` means every address: IPv4's, and IPv6's if the kernel has that.
    """
    if host == "*":
        host = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if address[0] == "::":  # it takes IPv4 too, whatever the system's default is
            bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        if is_shared:
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        bound.bind(address)
        if backlog is not None:
            bound.listen(backlog)
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None)
        flag = flag if code in (errno.EADDRINUSE, errno.EACCES) else "--host"
        reason = str(getattr(error, "strerror", None) or error).lower()
        raise StartError(
            f"cannot listen on {host}:{port}: {reason}; choose another {flag}"
        ) from None
    return bound
