"""Chooses and holds the ports beside HTTP's: gRPC, FlatBuffers and metrics."""

import socket

from msgspec import Struct
from msgspec.structs import replace

from cortex.config.spec import ApiSpec, SidePort
from cortex.lib.errors import SpecError, StartError
from cortex.lib.log import logger
from cortex.serve.access import API_KEYS
from cortex.serve.options import ServeOptions
from cortex.serve.port import Port, bind, open_port, reserve_port

_LAST_PORT = 65535


class Ports(Struct, frozen=True):
    http: Port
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
