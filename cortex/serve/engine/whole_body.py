"""A body of known length, gathered where it will stay."""

import ctypes
import io
from typing import Any

# Unlike bytes(size), it does not fill them with zeros first.
_unset_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
_MOST_AT_FIRST = 256 * 1024**2  # a caller's word alone reserves no more


class WholeBody:
    """It grows if need be. It also stands in for Waitress's buffer, hence the names."""

    def __init__(self, size: int) -> None:
        self._file = io.BytesIO(_unset_bytes(None, min(size, _MOST_AT_FIRST)))
        self.append = self._file.write

    def receive(self, connection: Any, most: int) -> int:
        """The socket fills it in place."""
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
