"""Tells whether someone else's WSGI server is open to this machine alone."""

import ipaddress
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from cortex.serve.engines.sockets import listening_addresses


def is_on_loopback(environ: Mapping[str, Any]) -> bool:
    """Tell whether the caller is on this machine, and the port is closed to other machines.

    WSGI does not give the address that the server has bound, so its sockets are looked at.
    """
    return _is_loopback(environ.get("REMOTE_ADDR", "")) and not _is_public(environ["SERVER_PORT"])


@lru_cache(maxsize=64)
def _is_public(port: str) -> bool:
    addresses = listening_addresses(int(port)) if port.isdecimal() else []
    return not all(map(_is_loopback, addresses))


@lru_cache(maxsize=64)
def _is_loopback(text_or_packed: str | bytes) -> bool:
    try:
        address = ipaddress.ip_address(text_or_packed)
    except ValueError:  # a caller on a Unix socket has none
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
