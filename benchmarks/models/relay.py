"""Stands between a client and MinIO, to count its requests and to hold them up."""

import re
import socket
import threading
import time
from contextlib import suppress

# A client waits for each answer, so a request always begins a read.
_REQUEST = re.compile(rb"[A-Z]+ \S+ HTTP/1\.1\r\n")


class Relay:
    def __init__(self, port):
        self.requests = []  # the first line of each; threads only append
        self.delay = 0.0  # seconds, for each request
        self._target = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *error):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                threading.Thread(target=self._connect, args=(client,), daemon=True).start()

    def _connect(self, client):
        with client, socket.create_connection(("127.0.0.1", self._target)) as server:
            answers = threading.Thread(target=self._pass, args=(server, client), daemon=True)
            answers.start()
            self._pass(client, server)
            answers.join()

    def _pass(self, source, sink):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 20):
                if request := _REQUEST.match(data):
                    self.requests.append(request[0].decode())
                    time.sleep(self.delay)
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
