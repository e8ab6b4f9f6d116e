"""The port that all of a server's processes share."""

import errno
import ipaddress
import socket
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from cortex.config.spec import ApiSpec, SidePort
from cortex.lib.errors import SpecError, StartError
from cortex.lib.log import logger
from cortex.serve.access import API_KEYS
from cortex.serve.options import ServeOptions


class SharedPort(Struct, frozen=True):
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


def open_port(host: str, port: int, backlog: int) -> SharedPort:
    sockets = bind(host, port, "--port", backlog=backlog), *socket.socketpair()
    for each in sockets:
        each.setblocking(False)
    return SharedPort(*sockets)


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


# Chooses and holds the ports beside HTTP's: gRPC, FlatBuffers and metrics.

_LAST_PORT = 65535


class Ports(Struct, frozen=True):
    http: SharedPort
    options: ServeOptions  # with the address and the numbers that the workers are to take
    metrics: socket.socket | None
    reserved: list[socket.socket]  # for as long as the server runs


def open_ports(options: ServeOptions, spec: ApiSpec) -> Ports:
    """Raises StartError."""
    given, code = spec.listeners, spec.predictor.code
    host = options.host if options.is_host_given else given.host or options.host
    number = spec.port if options.port is None else options.port
    grpc = _chosen(options.grpc_port, given.grpc, number)
    is_displaced = bool(code and code.protobuf_path) and grpc is None
    if is_displaced:  # Cortex's callers look for gRPC there
        grpc, number = SidePort(number), number and number % _LAST_PORT + 1
    flatbuffers = _chosen(options.flatbuffers_port, given.flatbuffers, number)
    if flatbuffers and API_KEYS in options.variables:
        raise SpecError(f"FlatBuffers cannot carry a key; unset {API_KEYS}, or do without its port")

    try:
        http = open_port(host, number, options.backlog)
    except StartError:
        if not is_displaced:
            raise
        http = open_port(host, 0, options.backlog)
    host = http.listener.getsockname()[0]
    held = {
        "gRPC": _hold(host, grpc, "--grpc-port"),
        "FlatBuffers": _hold(host, flatbuffers, "--flatbuffers-port"),
    }
    is_same = given.metrics and given.metrics.number == http.number()
    metrics = _hold(host, None if is_same else _chosen(None, given.metrics, number), None)
    for name, each in (*held.items(), ("metrics", metrics)):
        if each:
            shown = f"[{host}]" if ":" in host else host
            logger.info("the port for %s is %s:%d", name, shown, each.getsockname()[1])
    numbers = [each and each.getsockname()[1] for each in held.values()]
    options = replace(options, host=host, grpc_port=numbers[0], flatbuffers_port=numbers[1])
    return Ports(http, options, metrics, list(filter(None, held.values())))


def _chosen(flag: int | None, given: SidePort | None, http: int) -> SidePort | None:
    if flag is not None:
        return SidePort(flag)
    return SidePort(0) if given and given.is_customary and not http else given


def _hold(host: str, port: SidePort | None, flag: str | None) -> socket.socket | None:
    """With no `flag`, it is the metrics' port, on which this process listens itself."""
    if port is None:
        return None
    try:
        if flag is None:
            return bind(host, port.number, "port for metrics", backlog=socket.SOMAXCONN)
        return reserve_port(host, port.number, flag)
    except StartError as error:
        if not port.is_customary:
            raise
        logger.warning("going on without a customary port: %s", error)
        return None
