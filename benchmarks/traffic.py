"""Callers whose every request carries a value that its answer must echo."""

import asyncio
import json
import random
import re
from collections import Counter, deque

_LENGTH = re.compile(rb"content-length: (\d+)")


class Traffic:
    """Like a load balancer, it keeps a pool of connections. Unlike one, it never tries again."""

    def __init__(self, port, path="/predict"):
        self.path = path.encode()
        self.outcomes = Counter()
        self.lost = []  # the local port of each request that got no answer
        self.pending = 0
        self.on_answer = lambda: None
        self._random = random.Random(0)
        self._tasks = set()
        self.port, self.idle = port, deque()

    def move_to(self, port):
        idle, self.idle, self.port = self.idle, deque(), port
        for caller in idle:
            caller.transport.close()

    def send(self):
        self.pending += 1
        value = self._random.getrandbits(62)
        while self.idle:
            if not (caller := self.idle.popleft()).transport.is_closing():
                caller.ask(value)
                return
        self._tasks.add(task := asyncio.create_task(self._connect(value)))
        task.add_done_callback(self._tasks.discard)

    def record(self, outcome):
        self.pending -= 1
        self.outcomes[outcome] += 1
        self.on_answer()

    async def finish(self):
        self.on_answer = lambda: None
        while self.pending:
            await asyncio.sleep(0.01)
        self.move_to(self.port)

    async def _connect(self, value):
        try:
            await asyncio.get_running_loop().create_connection(
                lambda: _Caller(self, value), "127.0.0.1", self.port
            )
        except OSError:
            self.record("could not connect")


class _Caller(asyncio.Protocol):
    def __init__(self, traffic, value):
        self._traffic, self._value, self._data = traffic, value, b""

    def connection_made(self, transport):
        self.transport = transport
        self._local, self._port = (transport.get_extra_info(x)[1] for x in ("sockname", "peername"))
        self.ask(self._value)

    def ask(self, value):
        self._value, body = value, b'{"value": %d}' % value
        self.transport.write(
            b"POST %s HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
            b"X-Request-Id: %d\r\nContent-Length: %d\r\n\r\n%s"
            % (self._traffic.path, value, len(body), body)
        )

    def data_received(self, data):
        self._data += data
        head, is_whole, body = self._data.partition(b"\r\n\r\n")
        if not is_whole or len(body) < int(_LENGTH.search(head := head.lower())[1]):
            return
        outcome = self._judge(head + b"\r\n", body)
        self._value, self._data = None, b""
        if b"connection: close" in head or self._port != self._traffic.port:
            self.transport.close()
        else:
            self._traffic.idle.append(self)
        self._traffic.record(outcome)

    def connection_lost(self, error):
        if self._value is not None:
            self._traffic.lost.append(self._local)
            self._traffic.record("lost")

    def _judge(self, head, body):
        status = head[9:12].decode()
        if self._value is None or b"x-request-id: %d\r\n" % self._value not in head:
            return "wrong"
        if status == "200" and json.loads(body) != {"echo": self._value}:
            return "wrong"
        return (
            "503 with no Retry-After" if status == "503" and b"retry-after" not in head else status
        )
