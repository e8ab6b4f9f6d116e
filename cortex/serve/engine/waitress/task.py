"""Waitress's task, which calls the app and writes its reply."""

from contextlib import ExitStack
from typing import Any, Protocol

from waitress.task import WSGITask

from cortex.lib.crew import waiting


class Outlet(Protocol):
    """What a task needs of its channel."""

    streaming: bool

    def is_last(self) -> bool: ...

    def release(self) -> None: ...

    def write_soon(self, data: Any) -> int: ...


class Task(WSGITask):
    channel: Outlet  # type: ignore[assignment]
    request: Any
    _aside: ExitStack | None = None  # while it streams

    def execute(self) -> None:
        try:
            super().execute()
        finally:
            if self._aside is not None:
                self.channel.streaming = False
                self._aside.close()

    def write(self, data: bytes) -> None:
        """Sends a small reply's head and body in one write."""
        channel = self.channel
        if not self.wrote_header:
            if channel.is_last():
                self.set_close_on_finish()
            if data and len(data) != self.content_length:
                channel.streaming = True
                self._aside = ExitStack()
                self._aside.enter_context(waiting(indefinitely=True))
            else:
                channel.release()  # before the caller can send another
                if 0 < len(data) < 65536:
                    channel.write_soon(self.build_response_header() + data)
                    self.wrote_header, self.content_bytes_written = True, len(data)
                    return
        super().write(data)
