"""Loads a certificate, and puts TLS between a connection and its socket.

asyncio's own TLS transport is not used. It hides the bytes that are still unsent, and cannot close
one direction, so a drain or a refusal could cut off the end of a reply.
"""

import asyncio
import ssl
from contextlib import suppress
from typing import Any, NoReturn, cast

from cortex.config.options import TlsFiles
from cortex.lib.errors import StartError

_USE_HTTPS = b'{"error":"this port takes https://, and the request came as http://"}'
_PLAIN_REFUSAL = (
    b"HTTP/1.1 400 Bad Request\r\nContent-Type: application/json\r\n"
    b"Connection: close\r\nContent-Length: %d\r\n\r\n%b" % (len(_USE_HTTPS), _USE_HTTPS)
)


def read_pem(files: TlsFiles) -> tuple[bytes, bytes]:
    """Return the key and the certificate chain. Raises StartError."""
    try:
        return files.key.read_bytes(), files.certificate.read_bytes()
    except OSError as error:
        raise StartError(f"{error.filename} cannot be read for TLS: {error.strerror}") from None


def load_context(files: TlsFiles) -> ssl.SSLContext:
    """Return a context for TLS 1.2 and later, with the files as they are now. Raises StartError."""

    def refuse_password() -> NoReturn:
        raise StartError(f"--tls-key: {files.key} has a passphrase; remove it with `openssl pkey`")

    read_pem(files)  # OpenSSL's error would not say which file is missing.
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.set_alpn_protocols(["http/1.1"])
    try:
        context.load_cert_chain(files.certificate, files.key, refuse_password)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise StartError(
                f"--tls-key: {files.key} is not the key of {files.certificate}"
            ) from None
        raise StartError(
            f"--tls-cert must be a certificate and --tls-key its private key, both as PEM text; "
            f"{files.certificate} and {files.key} give: {error.reason or error.strerror}"
        ) from None
    return context


class TlsLayer(asyncio.Protocol):
    """Is the protocol of a socket's transport, and the transport of the `inner` protocol."""

    def __init__(self, context: ssl.SSLContext, inner: asyncio.BufferedProtocol) -> None:
        self._inner = inner
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        self._has_ended = False  # Nothing more is sent, and what arrives is discarded.

    # As a protocol.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = socket = cast(asyncio.Transport, transport)
        self.abort, self.is_closing = socket.abort, socket.is_closing
        self.pause_reading, self.resume_reading = socket.pause_reading, socket.resume_reading
        self.get_write_buffer_size = socket.get_write_buffer_size
        self.set_write_buffer_limits = socket.set_write_buffer_limits
        self._inner.connection_made(cast(asyncio.Transport, self))

    def data_received(self, data: bytes) -> None:
        if self._has_ended:
            return
        self._incoming.write(data)
        try:
            while not self._has_ended and (self._incoming.pending or self._tls.pending()):
                buffer: Any = self._inner.get_buffer(-1)
                if not (count := cast(int, self._tls.read(len(buffer), buffer))):
                    self._inner.eof_received()  # The caller has sent its close_notify.
                    break
                self._inner.buffer_updated(count)
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            is_plain = error.reason == "HTTP_REQUEST"
            self._socket.write(_PLAIN_REFUSAL if is_plain else self._outgoing.read())
            self._has_ended = True
            self._socket.close()
        if not self._has_ended:
            self._flush()

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._has_ended = True
        self._inner.connection_lost(exc)
        del self._inner  # break the reference cycle

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()

    # As a transport. Flow control is the socket's own.

    def write(self, data: bytes | memoryview) -> None:
        """Encrypt and send bytes."""
        if data and not self._has_ended:
            self._tls.write(data)
            self._flush()

    def write_eof(self) -> None:
        """Tell the caller that nothing more will come, and go on reading."""
        self._end()
        self._socket.write_eof()

    def close(self) -> None:
        """Close the connection once all bytes are sent."""
        self._end()
        self._socket.close()

    def _end(self) -> None:
        if not self._has_ended:
            self._has_ended = True
            with suppress(ssl.SSLError):  # The caller's own close_notify is not waited for.
                self._tls.unwrap()
            self._flush()

    def _flush(self) -> None:
        if (data := self._outgoing.read()) and not self._socket.is_closing():
            self._socket.write(data)
