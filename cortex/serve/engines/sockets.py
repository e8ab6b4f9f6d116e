"""Finds the sockets that gRPC or a WSGI server owns, among this process's descriptors.

It calls libc on each descriptor, because wrapping or copying one of user code's could disturb it.
"""

import ctypes
import os
import resource
import select
import socket
from collections.abc import Iterable, Iterator
from contextlib import suppress

Peer = tuple[bytes, int]  # a packed address, and a port

_LIBC = ctypes.PyDLL(None)  # keeps the GIL, which a computing thread would be slow to give back


def connections(port: int) -> dict[Peer, int]:
    """Return the descriptor of each open connection to a port, by its peer."""
    return {peer: descriptor for descriptor, _, peer in _sockets_on(port) if peer}


def listening_addresses(port: int) -> list[bytes]:
    """Return the packed addresses on which this process has bound a port."""
    return [host for _, host, peer in _sockets_on(port) if not peer]


def close_listeners(port: int) -> None:
    """Stop listening on a port. Its owner's descriptors stay valid, but get no connections."""
    for descriptor in [each for each, _, peer in _sockets_on(port) if not peer]:
        with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as listener:
            if listener.type == socket.SOCK_STREAM and _is_listening(listener):
                with socket.create_server(("127.0.0.1", 0)) as unused:
                    unused.setblocking(False)
                    os.dup2(unused.fileno(), descriptor, inheritable=False)


def duplicate(peer: Peer, descriptor: int) -> socket.socket | None:
    """Return a second socket for a connection, which the caller closes, or None if it has ended."""
    if _address(_LIBC.getpeername, descriptor) != peer:
        return None
    if (copy := _LIBC.dup(descriptor)) < 0:
        return None
    if _address(_LIBC.getpeername, copy) != peer:  # its owner may close it without the GIL
        os.close(copy)
        return None
    os.set_inheritable(copy, False)
    return socket.socket(fileno=copy)


def is_writable(descriptor: int) -> bool:
    """Tell whether a socket has room. If so, its owner has no unsent bytes for it either."""
    poll = select.poll()
    poll.register(descriptor, select.POLLOUT)
    return bool(poll.poll(0))


def _is_listening(bound: socket.socket) -> bool:
    try:
        return bool(bound.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
    except OSError:  # macOS does not say
        return True


def _sockets_on(port: int) -> Iterator[tuple[int, bytes, Peer | None]]:
    """Yield the descriptor, the packed address and any peer of each socket on a local port."""
    try:
        descriptors: Iterable[int] = map(int, os.listdir("/dev/fd"))
    except OSError:  # there is no free descriptor to list them with
        descriptors = range(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
    for descriptor in descriptors:
        if (own := _address(_LIBC.getsockname, descriptor)) and own[1] == port:
            yield descriptor, own[0], _address(_LIBC.getpeername, descriptor)


def _address(function: "ctypes._NamedFuncPointer", descriptor: int) -> Peer | None:
    """Call getsockname or getpeername, and return None unless the address is IPv4 or IPv6."""
    raw, size = ctypes.create_string_buffer(128), ctypes.c_uint(128)
    if function(descriptor, raw, ctypes.byref(size)) or size.value not in (16, 28):
        return None
    data = raw.raw
    return data[4:8] if size.value == 16 else data[8:24], int.from_bytes(data[2:4], "big")
