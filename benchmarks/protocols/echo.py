"""A server that only sends each body back: `echo.py waitress|fast|gRPC PORT`."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor

_ROOM = 64 * 1024**2


def wsgi(environ, start_response):
    body = environ["wsgi.input"].read()
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]


def on_waitress(port):
    """With its buffers as large as suits this body: by default it would go through a file."""
    import waitress

    buffers = {"recv_bytes": 1024**2, "inbuf_overflow": _ROOM, "outbuf_overflow": _ROOM}
    waitress.serve(wsgi, listen=f"127.0.0.1:{port}", threads=1, **buffers)


def on_fast(port):
    import httptools
    import uvloop

    class Echo(asyncio.Protocol):
        def connection_made(self, transport):
            self._transport, self._chunks = transport, []
            self._parser = httptools.HttpRequestParser(self)

        def data_received(self, data):
            self._parser.feed_data(data)

        def on_body(self, chunk):
            self._chunks.append(chunk)

        def on_message_complete(self):
            chunks, self._chunks = self._chunks, []
            head = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % sum(map(len, chunks))
            self._transport.writelines([head, *chunks])

    async def serve():
        server = await asyncio.get_running_loop().create_server(Echo, "127.0.0.1", port)
        await server.serve_forever()

    uvloop.run(serve())


def on_grpc(port):
    import grpc

    methods = {"ModelInfer": grpc.unary_unary_rpc_method_handler(lambda request, _: request)}
    service = grpc.method_handlers_generic_handler("inference.GRPCInferenceService", methods)
    server = grpc.server(ThreadPoolExecutor(1), [service])
    server.add_insecure_port(f"127.0.0.1:{port}")
    server.start()
    server.wait_for_termination()


if __name__ == "__main__":
    {"waitress": on_waitress, "fast": on_fast, "gRPC": on_grpc}[sys.argv[1]](int(sys.argv[2]))
