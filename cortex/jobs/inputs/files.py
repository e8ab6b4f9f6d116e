"""Opens an input file as a stream, and detects its compression, encoding and format."""

import codecs
import gzip
import io
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any, cast

from cortex.jobs.state.records import InputFile, InputFormat, ReadOptions
from cortex.lib.errors import BadInput, ObjectChanged
from cortex.lib.storage import urls
from cortex.lib.storage.stores import Entry, Stores
from cortex.lib.table.csv_layout import HEAD_BYTES, MAX_ROW_BYTES

_BLOCK_BYTES = 4 * 1024**2
_TEXT_BYTES = 32 * 1024  # decoded at once
_LONG_LINE = "a line is over the limit of 64 MiB; is --input-format right?"
_SUFFIXES: dict[str, InputFormat] = {
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "json": "json",
    "csv": "csv",
    "tsv": "csv",
    "parquet": "parquet",
    "pq": "parquet",
}
NEEDS_PYARROW = "Parquet needs an extra; run pip install 'cortex-serve[parquet]'"
_WORKBOOKS = (b"PK\3\4", b"\xd0\xcf\x11\xe0")
_COMPRESSED = re.compile(rb"BZh[1-9]1AY&SY|\xfd7zXZ|\x28\xb5\x2f\xfd")

# Calls a function that reads from storage, and may call it again after an outage.
Attempt = Callable[[Callable[[], bytes]], bytes]


class OpenFile:
    """Opens an input file for reading. Its errors are BadInput, and do not name it.

    Any file may be gzipped. Text is UTF-8, UTF-16 or UTF-32, unless the job gives an encoding.
    The job's `--input-format` beats the suffix, and with neither the content decides.
    """

    def __init__(
        self, stores: Stores, file: InputFile, reading: ReadOptions, attempt: Attempt
    ) -> None:
        self.name = urls.basename(file.url)
        self.stream: IO[bytes] = io.BufferedReader(_BlockStream(stores, file, attempt))
        if self._peek(2) == b"\x1f\x8b":
            self.stream = cast(IO[bytes], gzip.GzipFile(fileobj=self.stream))
        head = self._peek(HEAD_BYTES)
        if head.startswith(_WORKBOOKS):
            raise BadInput("this is a workbook or an archive; save it as CSV, or unpack it")
        if _COMPRESSED.match(head):
            raise BadInput("it is compressed with bzip2, xz or zstd; unpack it, or use gzip")
        self.encoding = reading.encoding or json.detect_encoding(head)
        self.is_all_in_head = len(head) < HEAD_BYTES
        start = head.decode(self.encoding, "replace")
        self.head, self._has_bom = start.removeprefix("\ufeff"), start.startswith("\ufeff")
        named = format_by_name(file.url)
        if reading.usual_format and named in ("json", "jsonl"):
            named = None
        if reading.orient and (named or reading.usual_format) in ("jsonl", "values"):
            named = "json"
        self.format = reading.format or named or reading.usual_format or self._guess(head)

    def _peek(self, size: int) -> bytes:
        data = self.stream.read(size)
        self.stream.seek(0)
        return data

    def _guess(self, head: bytes) -> InputFormat:
        if head.startswith(b"PAR1"):
            return "parquet"
        return "json" if self.head.lstrip().startswith(("{", "[")) else "csv"

    def text(self, errors: str, newline: str | None) -> IO[str]:
        """Return the file as a text stream, past any byte order mark."""
        text = io.TextIOWrapper(self.stream, self.encoding, errors, newline)
        text.read(self._has_bom)
        return text

    def blocks(self) -> Iterator[str]:
        """Yield the file's text in blocks of whole lines, past any byte order mark."""
        chunks = iter(partial(self.stream.read, _TEXT_BYTES), b"")
        begun: list[str] = []  # the pieces of a line that has not ended
        size, start = 0, int(self._has_bom)
        for text in codecs.iterdecode(chunks, self.encoding):
            # A last "\r" waits, as it may be half of "\r\n".
            if end := max(text.rfind("\n"), text.rfind("\r", 0, -1)) + 1:
                yield "".join([*begun, text[start:end]])
                begun, size, start = [], 0, end
            begun.append(text[start:])
            size, start = size + len(begun[-1]), 0
            if size >= MAX_ROW_BYTES:
                raise RowTooLarge(_LONG_LINE)
        if size:
            yield "".join(begun)


def format_by_name(url: str) -> InputFormat | None:
    """Return the format that a file's suffix gives, if any."""
    return _SUFFIXES.get(urls.basename(url).lower().removesuffix(".gz").rpartition(".")[2])


def lines_of(text: IO[str]) -> Iterator[str]:
    """Yield a stream's lines. Raises RowTooLarge."""
    read = text.readline
    while line := read(MAX_ROW_BYTES):
        if len(line) == MAX_ROW_BYTES:
            raise RowTooLarge(_LONG_LINE)
        yield line


class RowTooLarge(BadInput):
    """A line or a JSON value is longer than MAX_ROW_BYTES."""


class _BlockStream(io.RawIOBase):
    """Reads one version of a stored file as a seekable stream.

    Each block is a request of its own, so a slow job holds no connection, and sees any change.
    """

    def __init__(self, stores: Stores, file: InputFile, attempt: Attempt) -> None:
        self._storage, self._attempt = stores.of(file.url), attempt
        self._entry = Entry("", file.url, file.size, file.tag)
        self._at, self._start, self._block = 0, 0, memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0, /) -> int:
        self._at = (0, self._at, self._entry.size)[whence] + offset
        return self._at

    def readinto(self, buffer: Any, /) -> int:
        if self._at >= self._entry.size:
            return 0
        if not 0 <= self._at - self._start < len(self._block):
            try:
                self._block, self._start = memoryview(self._attempt(self._read)), self._at
            except ObjectChanged:
                raise BadInput("it has changed, or gone, since the job was submitted") from None
        piece = self._block[self._at - self._start :][: len(buffer)]
        buffer[: len(piece)] = piece
        self._at += len(piece)
        return len(piece)

    def _read(self) -> bytes:
        stop = min(self._at + _BLOCK_BYTES, self._entry.size)
        return b"".join(self._storage.read(self._entry, self._at, stop))
