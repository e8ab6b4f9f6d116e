"""Finds the status and the end of an HTTP/1 reply, in bytes that come in any pieces."""

import re

MAX_HEAD_BYTES = 64 * 1024

_STATUS = re.compile(rb"http/1\.([01]) ([1-9]\d\d)(?: |\r\n)")
_FRAMING = re.compile(rb"\r\n(content-length|transfer-encoding|connection):([^\r]*)")
_SIZE_LINE = re.compile(rb"([0-9a-fA-F]{1,16})[ \t]*(?:;.*)?")

# What comes next. Reading an Enum's members would slow every reply.
_HEAD, _BODY, _CHUNK_SIZE, _CHUNK, _CHUNK_END, _TRAILER, _ALL_UNTIL_CLOSE, _NOTHING = range(8)


class MalformedReply(Exception):
    """The bytes are not HTTP/1."""


class ReplyParser:
    """For one reply. It keeps the first `keep` bytes of the body, and only counts the rest."""

    def __init__(self, keep: int = 0) -> None:
        self.status = 0
        self.body = bytearray()
        self.reusable = False  # whether the connection can take another request
        self._keep = keep
        self._next = _HEAD
        self._unread = b""
        self._left = 0  # bytes of the body or chunk

    def feed(self, data: bytes) -> bool:
        """Whether the reply is now whole."""
        data, self._unread, at = self._unread + data, b"", 0
        while at < len(data):
            if self._next == _NOTHING:
                self.reusable = False  # the surplus would pass for the next reply
                break
            if self._next in (_BODY, _CHUNK, _ALL_UNTIL_CLOSE):
                at = self._read_content(data, at)
                continue
            ending = b"\r\n\r\n" if self._next == _HEAD else b"\r\n"
            end = data.find(ending, at, at + MAX_HEAD_BYTES)
            if end < 0:
                self._wait_for_more(data[at:])
                break
            if self._next == _HEAD:
                self._read_head(data[at : end + 2].lower())
            else:
                self._read_line(data[at:end])
            at = end + len(ending)
        return self._next == _NOTHING

    def ends_at_close(self) -> bool:
        return self._next == _ALL_UNTIL_CLOSE

    def _wait_for_more(self, unread: bytes) -> None:
        is_foreign = self._next == _HEAD and not b"http/".startswith(unread[:5].lower())
        if is_foreign or len(unread) >= MAX_HEAD_BYTES:
            raise MalformedReply
        self._unread = unread

    def _read_head(self, head: bytes) -> None:
        if not (match := _STATUS.match(head)):
            raise MalformedReply
        self.status = int(match[2])
        if self.status < 200:  # the real head follows
            return
        fields = dict(_FRAMING.findall(head))
        connection = fields.get(b"connection", b"")
        persistent = match[1] == b"1" or b"keep-alive" in connection
        self.reusable = persistent and b"close" not in connection
        if self.status in (204, 304):
            self._next = _NOTHING
        elif b"chunked" in fields.get(b"transfer-encoding", b""):
            self._next = _CHUNK_SIZE
        elif b"content-length" in fields:
            length = fields[b"content-length"].strip()
            if not length.isdigit() or len(length) > 20:
                raise MalformedReply
            self._left = int(length)
            self._next = _BODY if self._left else _NOTHING
        else:
            self._next, self.reusable = _ALL_UNTIL_CLOSE, False

    def _read_line(self, line: bytes) -> None:
        if self._next == _TRAILER:
            self._next = _TRAILER if line else _NOTHING
        elif self._next == _CHUNK_END and not line:
            self._next = _CHUNK_SIZE
        elif self._next == _CHUNK_SIZE and (match := _SIZE_LINE.fullmatch(line)):
            self._left = int(match[1], 16)
            self._next = _CHUNK if self._left else _TRAILER
        else:
            raise MalformedReply

    def _read_content(self, data: bytes, at: int) -> int:
        end = len(data)
        if self._next != _ALL_UNTIL_CLOSE:
            end = min(end, at + self._left)
            self._left -= end - at
            if not self._left:
                self._next = _CHUNK_END if self._next == _CHUNK else _NOTHING
        if room := self._keep - len(self.body):
            self.body += data[at : min(end, at + room)]
        return end
