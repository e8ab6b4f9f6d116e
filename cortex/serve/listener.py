"""The socket that the server listens on."""

import errno
import socket

from cortex.lib.errors import StartError


def listen(host: str, port: int, backlog: int) -> socket.socket:
    """Early, so that a port in use is found before a download. Callers wait in the backlog."""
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
    return listener


def base_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
