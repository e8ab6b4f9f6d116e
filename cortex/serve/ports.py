"""Binds the server's ports for HTTP, gRPC, FlatBuffers and metrics."""

import errno
import ipaddress
import socket
from contextlib import suppress
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from cortex.config.options import ServeOptions
from cortex.config.spec import ApiSpec, SidePort
from cortex.lib.errors import SpecError, StartError
from cortex.lib.log import logger
from cortex.serve.access import API_KEYS

_LAST_PORT = 65535


class SharedPort(Struct, frozen=True):
    """Holds the HTTP port, from which all of a server's processes accept connections.

    A process that drains passes its idle connections to the others through a socket pair. Closing
    one instead could cross with the client's next request, and lose it.
    """

    listener: socket.socket
    handoff_in: socket.socket
    handoff_out: socket.socket

    def accept(self, source: socket.socket) -> tuple[socket.socket, Any] | None:
        """Return a connection and its address from `listener` or `handoff_in`.

        Return None if another process was quicker, or the client has left.
        """
        with suppress(BlockingIOError, ConnectionError):
            if source is self.listener:
                return source.accept()
            for descriptor in socket.recv_fds(source, 1, 1)[1]:
                connection = socket.socket(fileno=descriptor)
                connection.set_inheritable(False)
                try:
                    return connection, connection.getpeername()
                except OSError:
                    connection.close()
        return None

    def hand_off(self, descriptor: int) -> bool:
        """Pass a connection to another process. Return False if too many are already waiting."""
        try:
            socket.send_fds(self.handoff_out, [b"c"], [descriptor])
        except OSError:
            return False
        return True

    def is_loopback(self) -> bool:
        """Tell whether only this machine can connect."""
        return ipaddress.ip_address(self.listener.getsockname()[0]).is_loopback

    def number(self) -> int:
        """Return the port's number."""
        return int(self.listener.getsockname()[1])

    def url(self, has_tls: bool) -> str:
        """Return the server's base URL."""
        return f"{'https' if has_tls else 'http'}://{format_address(self.listener.getsockname())}"


class Ports(Struct, frozen=True):
    """Holds all the ports of a server."""

    http: SharedPort
    metrics: socket.socket | None
    reserved: list[socket.socket]  # for gRPC and FlatBuffers, held open while the server runs
    options: ServeOptions  # with the address and the numbers that the workers are to listen on


def open_ports(options: ServeOptions, spec: ApiSpec) -> Ports:
    """Bind the ports that the flags, or else the spec, ask for. Raises StartError."""
    listeners, code = spec.listeners, spec.predictor.code
    host = options.host if options.is_host_given else listeners.host or options.host
    number = spec.port if options.port is None else options.port
    grpc = _side_port(options.grpc_port, listeners.grpc, number)
    # The clients of a predictor's own gRPC service expect it on the main port, so HTTP moves up.
    grpc_has_main_port = bool(code and code.protobuf_path) and grpc is None
    if grpc_has_main_port:
        grpc = SidePort(number)
        number = number % _LAST_PORT + 1 if number else 0
    flatbuffers = _side_port(options.flatbuffers_port, listeners.flatbuffers, number)
    if flatbuffers and API_KEYS in options.variables:
        raise SpecError(f"FlatBuffers cannot carry a key; unset {API_KEYS}, or do without its port")
    if flatbuffers and options.tls:
        raise SpecError("FlatBuffers has no TLS; do without --tls-cert, or without its port")

    try:
        http = _open_http(host, number, options.backlog)
    except StartError:
        if not grpc_has_main_port:
            raise
        http = _open_http(host, 0, options.backlog)
    host = http.listener.getsockname()[0]
    reserved = [
        _open_side_port("gRPC", host, grpc, "--grpc-port"),
        _open_side_port("FlatBuffers", host, flatbuffers, "--flatbuffers-port"),
    ]
    metrics = None
    if listeners.metrics and listeners.metrics.number != http.number():
        wanted = _side_port(None, listeners.metrics, number)
        metrics = _open_side_port("metrics", host, wanted, "port for metrics", socket.SOMAXCONN)
    numbers = [each and each.getsockname()[1] for each in reserved]
    options = replace(options, host=host, grpc_port=numbers[0], flatbuffers_port=numbers[1])
    return Ports(http, metrics, list(filter(None, reserved)), options)


def bind(
    host: str, port: int, flag: str, *, backlog: int | None = None, is_shared: bool = False
) -> socket.socket:
    """Return a bound socket, which listens if it is given a `backlog`. Raises StartError.

    The host `*` means every address: IPv4's, and IPv6's if the kernel has that. `flag` is what
    the error tells the user to change.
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


def format_address(address: tuple[Any, ...]) -> str:
    """Return a socket's address as HOST:PORT, with brackets around an IPv6 host."""
    host, port = address[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _side_port(flag: int | None, configured: SidePort | None, http_port: int) -> SidePort | None:
    """Return the flag's port, or else the spec's. With `--port 0`, a default becomes 0 too."""
    if flag is not None:
        return SidePort(flag)
    return SidePort(0) if configured and configured.is_optional and not http_port else configured


def _open_http(host: str, number: int, backlog: int) -> SharedPort:
    sockets = bind(host, number, "--port", backlog=backlog), *socket.socketpair()
    for each in sockets:
        each.setblocking(False)
    return SharedPort(*sockets)


def _open_side_port(
    name: str, host: str, port: SidePort | None, flag: str, backlog: int | None = None
) -> socket.socket | None:
    """Listen on a port, or with no `backlog` reserve it for each worker to listen on."""
    if port is None:
        return None
    try:
        bound = bind(host, port.number, flag, backlog=backlog)
    except StartError as error:
        if not port.is_optional:
            raise
        logger.warning("going on without a customary port: %s", error)
        return None
    if backlog is None:  # shared only after binding, so that another server's port is an error
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    logger.info("the port for %s is %s", name, format_address(bound.getsockname()))
    return bound
