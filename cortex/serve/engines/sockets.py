"""Finds the sockets that gRPC or a WSGI server owns, among this process's descriptors."""

import ctypes
import os
import resource
import select
import socket
from collections.abc import Iterable
from contextlib import suppress

Peer = tuple[bytes, int]  # a packed address, and a port

_LIBC = ctypes.PyDLL(None)  # keeps the GIL, which a computing thread would be slow to give back


def connections(port: int) -> dict[Peer, int]:
    """Their descriptors. It only looks: to wrap or copy one of user code's could disturb it."""
    found = {}
    for descriptor in _descriptors():
        own = _address(_LIBC.getsockname, descriptor)
        if own and own[1] == port and (peer := _address(_LIBC.getpeername, descriptor)):
            found[peer] = descriptor
    return found


def listening_addresses(port: int) -> list[bytes]:
    """Return the packed addresses on which this process has bound that port for callers."""
    unconnected = (x for x in _descriptors() if not _address(_LIBC.getpeername, x))
    bound = (_address(_LIBC.getsockname, descriptor) for descriptor in unconnected)
    return [own[0] for own in bound if own and own[1] == port]


def close_listeners(port: int) -> None:
    """Their descriptors stay valid for their owner, and stand for sockets that nobody calls."""
    for descriptor in list(_descriptors()):
        own = _address(_LIBC.getsockname, descriptor)
        if own and own[1] == port and not _address(_LIBC.getpeername, descriptor):
            with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as listener:
                if listener.type == socket.SOCK_STREAM and _is_listening(listener):
                    _swap_for_a_decoy(descriptor)


def borrow(peer: Peer, descriptor: int | None) -> socket.socket | None:
    """A second handle on that connection, to be closed. None if it has ended."""
    if descriptor is None or _address(_LIBC.getpeername, descriptor) != peer:
        return None
    if (copy := _LIBC.dup(descriptor)) < 0:
        return None
    if _address(_LIBC.getpeername, copy) != peer:  # their owner closes them without the GIL
        os.close(copy)
        return None
    os.set_inheritable(copy, False)
    return socket.socket(fileno=copy)


def has_room(descriptor: int, seconds: float = 0) -> bool:
    """If so, its owner holds back nothing that it was given to send."""
    poll = select.poll()
    poll.register(descriptor, select.POLLOUT)
    return bool(poll.poll(seconds * 1000))


def _swap_for_a_decoy(descriptor: int) -> None:
    with socket.create_server(("127.0.0.1", 0)) as decoy:
        decoy.setblocking(False)
        os.dup2(decoy.fileno(), descriptor, inheritable=False)


def _is_listening(bound: socket.socket) -> bool:
    try:
        return bool(bound.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
    except OSError:  # macOS does not say
        return True


def _descriptors() -> Iterable[int]:
    try:
        return map(int, os.listdir("/dev/fd"))
    except OSError:  # none is left to list them with
        return range(resource.getrlimit(resource.RLIMIT_NOFILE)[0])


def _address(function: "ctypes._NamedFuncPointer", descriptor: int) -> Peer | None:
    raw, size = ctypes.create_string_buffer(128), ctypes.c_uint(128)
    if function(descriptor, raw, ctypes.byref(size)) or size.value not in (16, 28):
        return None
    data = raw.raw
    return data[4:8] if size.value == 16 else data[8:24], int.from_bytes(data[2:4], "big")
