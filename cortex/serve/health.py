"""Runs an image's health check: exits 0 if this container's server or queue worker is ready."""

import http.client
import os
import ssl
import sys
from contextlib import closing, suppress
from pathlib import Path


def is_ready() -> bool:
    """Tell whether the readiness file exists, or else whether /readyz answers 200."""
    if file := os.environ.get("CORTEX_READINESS_FILE"):  # `cortex worker` has no port
        return os.path.exists(file)
    host = os.environ.get("CORTEX_HOST", "")
    host = "localhost" if host in ("", "*", "0.0.0.0", "::") else host
    port = _port()
    for number in (port, port + 1):  # a predictor's own gRPC service moves HTTP up by one
        connection = _connect(host, number)
        try:
            with (
                closing(connection),
                suppress(http.client.HTTPException, ConnectionResetError, ssl.SSLError),
            ):
                connection.request("GET", "/readyz")
                return connection.getresponse().status == 200
        except OSError:
            break
    return False


def _connect(host: str, port: int) -> http.client.HTTPConnection:
    if not os.environ.get("CORTEX_TLS_CERT"):
        return http.client.HTTPConnection(host, port, timeout=2)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # The certificate is for its public name.
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return http.client.HTTPSConnection(host, port, timeout=2, context=context)


def _port() -> int:
    """Return the port that run.sh has noted for SageMaker, or else the usual one."""
    noted = Path(os.environ.get("TMPDIR") or "/tmp", "cortex-sagemaker-port")
    return int(
        noted.read_text() if noted.exists() else os.environ.get("CORTEX_SERVING_PORT") or 8888
    )


if __name__ == "__main__":
    sys.exit(not is_ready())
