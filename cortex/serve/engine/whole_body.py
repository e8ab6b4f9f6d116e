"""A body of known length, gathered where it will stay."""

import ctypes
import io
from typing import Any

# Unlike bytes(size), it does not fill them with zeros first.
_unset_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
# A declared length reserves this much at first, and later so many times what has arrived.
_MOST_AT_FIRST, _GROWTH = 256 * 1024, 16


class WholeBody:
    """It grows if need be. It also stands in for Waitress's buffer, hence the names."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._reserved = min(size, _MOST_AT_FIRST)
        self._file = io.BytesIO(_unset_bytes(None, self._reserved))

    def __len__(self) -> int:
        return self._file.tell()

    def append(self, data: bytes | memoryview) -> int:
        return self._file.write(data)

    def receive(self, connection: Any, most: int) -> int:
        """The socket fills it in place."""
        if self._reserved <= len(self) < self._size:
            self._reserve(min(self._size, _GROWTH * len(self)))
        with self._file.getbuffer() as whole, whole[self._file.tell() :] as rest:
            count: int | None = connection.recv_into(rest, min(most, len(rest))) if rest else None
        if count is None:
            return self.append(connection.recv(min(most, 1024**2)))
        self._file.seek(count, io.SEEK_CUR)
        return count

    def getfile(self) -> io.BytesIO:
        """Once, at the end. Its `getvalue` copies nothing."""
        self._file.truncate()  # what has not been written is never seen
        self._file.seek(0)
        return self._file

    def close(self) -> None:
        self._file.close()

    def _reserve(self, size: int) -> None:
        larger = io.BytesIO(_unset_bytes(None, size))
        with self._file.getbuffer() as whole, whole[: len(self)] as filled:
            larger.write(filled)
        self._file, self._reserved = larger, size
