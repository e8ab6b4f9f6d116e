"""A server that only sends each body back: `echo.py waitress|granian|gRPC PORT`."""

import sys
from concurrent.futures import ThreadPoolExecutor

_ROOM = 64 * 1024**2


def wsgi(environ, start_response):
    body = environ["wsgi.input"].read()
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]


async def rsgi(scope, protocol):
    protocol.response_bytes(200, [], await protocol())


def on_waitress(port):
    """With its buffers as large as suits this body: by default it would go through a file."""
    import waitress

    buffers = {"recv_bytes": 1024**2, "inbuf_overflow": _ROOM, "outbuf_overflow": _ROOM}
    waitress.serve(wsgi, listen=f"127.0.0.1:{port}", threads=1, **buffers)


def on_granian(port):
    from granian import Granian

    Granian("echo:rsgi", "127.0.0.1", port, interface="rsgi").serve()


def on_grpc(port):
    import grpc

    methods = {"ModelInfer": grpc.unary_unary_rpc_method_handler(lambda request, _: request)}
    service = grpc.method_handlers_generic_handler("inference.GRPCInferenceService", methods)
    server = grpc.server(ThreadPoolExecutor(1), [service])
    server.add_insecure_port(f"127.0.0.1:{port}")
    server.start()
    server.wait_for_termination()


if __name__ == "__main__":
    {"waitress": on_waitress, "granian": on_granian, "gRPC": on_grpc}[sys.argv[1]](int(sys.argv[2]))
