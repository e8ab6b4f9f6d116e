"""Reads the bodies of HTTP messages: compressed data, JSON, text, forms and NumPy's format."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from msgspec import Struct
from werkzeug.http import parse_options_header
from werkzeug.sansio import multipart

from cortex.config.spec import ApiSpec
from cortex.core.http import JSON, MAX_FIELDS, HttpRequest, body_too_large, parse_fields
from cortex.lib.errors import InputError, TooLarge, UnsupportedBody
from cortex.lib.mappings import MultiValues
from cortex.lib.table.csv_body import CsvBody
from cortex.lib.tensor.binary import read_npy
from cortex.lib.tensor.inputs import check_json
from cortex.lib.tensor.json_codec import MalformedJson, TensorReader, read_json
from cortex.lib.wording import quote

NPY, CSV = "application/x-npy", "text/csv"
MAX_PART_HEADER_BYTES = 4096
NOT_JSON: Any = object()  # stands for a body that has no JSON form, as None is JSON's null

_FORM = "application/x-www-form-urlencoded"
_MULTIPART = "multipart/form-data"
_TEXT = "text/plain"
_OPAQUE = "opaque"  # the predictor gets the bytes as they came
_ALWAYS_PARSED = (JSON, _FORM, _MULTIPART)
_HEADER_OPTIONS = {"present": True, "absent": False}
_STARTS_JSON = re.compile(rb"(\xef\xbb\xbf)?\s*[{\[]")
# Codecs that are not character sets. Some take time that grows with the square of the body.
_NOT_CHARSETS = {"idna", "punycode", "raw-unicode-escape", "unicode-escape", "undefined", "utf-7"}


class ValueBody(Struct):
    """Gives a predictor a value that its protocol has read already."""

    value: Any

    def payload(self) -> Any:
        return self.value

    def tensors(self, reader: TensorReader) -> Any:
        return self.value


class HttpBody:
    """Reads the body of a `/predict` request according to its content type."""

    __slots__ = ("_charset", "_data", "_guesses_json", "_kind", "_limits", "_options")

    def __init__(self, data: bytes, headers: Mapping[str, str], spec: ApiSpec) -> None:
        content_type, options = headers.get("content-type", ""), spec.http
        kind, self._charset, self._options = _media_type(content_type)
        # Unless content types are taken literally, a form or a body with no type may be JSON.
        self._guesses_json = not options.literal_content_types
        if not self._guesses_json:
            parsed = _ALWAYS_PARSED if options.text_is_bytes else (*_ALWAYS_PARSED, _TEXT)
            kind = kind if content_type.lstrip().lower().startswith(parsed) else _OPAQUE
        if kind is not _OPAQUE and (encoding := headers.get("content-encoding")):
            data = _inflate(data, encoding, spec.limits.max_body_size)
        self._data, self._kind, self._limits = data, kind, spec.limits

    @property
    def raw(self) -> bytes:
        """Return the bytes, with any Content-Encoding undone."""
        return self._data

    def json(self) -> Any:
        """Return the body as parsed JSON, or NOT_JSON."""
        if self._kind == JSON or (self._guesses_json and self._kind in ("", _FORM)):
            with suppress(InputError):
                return self._json(read_json)
        return NOT_JSON

    def csv(self) -> CsvBody | None:
        """Return the body if it is sent as CSV. RFC 4180 lets its type say if it has a header."""
        if self._kind != CSV:
            return None
        has_header = _HEADER_OPTIONS.get(self._options.get("header", "").lower())
        return CsvBody(self._text(), has_header, self._limits.max_tensor_elements)

    def payload(self) -> Any:
        if self._kind == NPY:
            return self._npy().copy()  # user code may write to it
        return self._read(read_json)

    def tensors(self, reader: TensorReader) -> Any:
        if reader.takes_file and not _STARTS_JSON.match(self._data):
            return self._files()
        if self._kind == NPY:
            return self._npy()
        if self._kind == CSV:
            return self.csv()
        # Any other model has no use for bytes, so whatever starts like JSON is read as JSON.
        if self._kind == JSON or _STARTS_JSON.match(self._data):
            try:
                return self._json(reader.read)
            except MalformedJson:
                if self._kind != _TEXT:
                    raise
        payload = self._read(reader.read)
        if isinstance(payload, bytes):
            raise InputError(
                f"the body is not JSON; send {JSON}, a table as {CSV}, or one array as {NPY}"
            )
        return payload

    def _files(self) -> Any:
        """Return the body's bytes. A form's uploads become "inputs", beside its other fields."""
        if self._kind != _MULTIPART:
            return self._data
        parts = self._read(read_json).multi_items()
        files = [value.file.getvalue() for _, value in parts if isinstance(value, Upload)]
        fields = {name: value for name, value in parts if isinstance(value, str)}
        if not files:
            raise InputError("the form has no file; upload one")
        return fields | {"inputs": files[0] if len(files) == 1 else files}

    def _read(self, read: Callable[[bytes], Any]) -> Any:
        kind, data = self._kind, self._data
        if kind == JSON:
            return self._json(read)
        if kind == _TEXT:
            return self._text()
        if kind == _MULTIPART:
            return parse_multipart(
                data, self._options.get("boundary", ""), self._limits.max_uploads
            )
        if self._guesses_json and kind in ("", _FORM):  # as `curl -d` and many clients send JSON
            try:
                return self._json(read)
            except MalformedJson:
                if _STARTS_JSON.match(data) and b"\0" not in data:
                    raise
        return self._form() if kind == _FORM else data

    def _json(self, read: Callable[[bytes], Any]) -> Any:
        if not self._data:
            raise MalformedJson("the body is empty; send JSON")
        data = self._data if self._charset == "utf-8" else self._text().encode()
        check_json(data, self._limits)
        return read(data)

    def _npy(self) -> Any:
        return read_npy(self._data, self._limits.max_tensor_elements)

    def _form(self) -> Any:
        try:
            return parse_fields(self._data.decode(), errors="strict")
        except UnicodeDecodeError:
            raise InputError(
                "the body is sent as a form, but is not one; "
                "for raw bytes, set Content-Type to application/octet-stream"
            ) from None

    def _text(self) -> str:
        try:
            if codecs.lookup(self._charset).name in _NOT_CHARSETS:
                raise LookupError
            return self._data.decode(self._charset).removeprefix("\ufeff")
        except UnicodeError:
            raise InputError(f"the body is not valid {quote(self._charset)} text") from None
        except (LookupError, ValueError):
            raise InputError(f"unknown charset {quote(self._charset)}; send UTF-8") from None


@lru_cache(maxsize=64)
def _media_type(header: str) -> tuple[str, str, Mapping[str, str]]:
    """Return the type, the charset and all the options in a Content-Type header."""
    kind, options = parse_options_header(header)
    kind = kind.lower()
    if kind.startswith(JSON) or kind.endswith("+json") or kind == "text/json":
        kind = JSON
    elif kind == "application/csv":
        kind = CSV
    return kind, options.get("charset", "").lower() or "utf-8", options


def json_or_text(body: bytes, content_type: str) -> Any:
    """Return a reply's body as parsed JSON or as text, or NOT_JSON if it is neither."""
    kind = content_type.partition(";")[0].strip().lower()
    try:
        if kind.endswith(("/json", "+json")):
            return read_json(body)
        return body.decode() if kind.startswith("text/") else NOT_JSON
    except (InputError, UnicodeError):
        return NOT_JSON


def bounded_json(data: bytes, spec: ApiSpec) -> bytes:
    """Return JSON text, once it is known that parsing it stays within the limits."""
    check_json(data, spec.limits)
    return data


def inflated(http: HttpRequest, spec: ApiSpec) -> bytes:
    """Return a request's body with any Content-Encoding undone. Raises HTTPError."""
    if encoding := http.headers.get("content-encoding"):
        return count_inflated(http, _inflate(http.data, encoding, spec.limits.max_body_size))
    return http.data


def count_inflated(http: HttpRequest, data: bytes) -> bytes:
    """Count an inflated body against `limits.max_queued_bytes`, and return it."""
    if len(data) > len(http.data) and http.resize:
        http.resize(http, len(data))
    return data


def _inflate(data: bytes, encoding: str, limit: int) -> bytes:
    """Undo a Content-Encoding, never holding more than `limit` bytes."""
    encoding = encoding.strip().lower()
    if encoding in ("", "identity"):
        return data
    if encoding not in ("gzip", "x-gzip", "deflate"):
        raise UnsupportedBody(
            f"Content-Encoding {quote(encoding)} is not read; use gzip, deflate or none"
        )
    try:
        if encoding == "deflate":
            whole = (stream := zlib.decompressobj()).decompress(data, limit + 1)
            if len(whole) <= limit and (not stream.eof or stream.unused_data):
                raise EOFError
        else:
            whole = gzip.GzipFile(fileobj=io.BytesIO(data)).read(limit + 1)
    except (OSError, EOFError, zlib.error):
        name = encoding.removeprefix("x-")
        problem = f"Content-Encoding is {name}, but the body is not whole {name} data"
        raise InputError(problem) from None
    if len(whole) > limit:
        raise body_too_large(limit)
    return whole


class Upload(Struct, frozen=True):
    """Holds a file from a multipart form."""

    filename: str
    content_type: str | None
    file: io.BytesIO


def parse_multipart(data: bytes, boundary: str, max_uploads: int) -> MultiValues[str | Upload]:
    """Return the fields and files of a multipart form. Raises HTTPError."""
    if not boundary:
        raise InputError(
            "the multipart Content-Type has no boundary; let the client set the header"
        )
    parts: list[tuple[multipart.Field | multipart.File, list[bytes]]] = []
    uploads = 0
    try:
        decoder = multipart.MultipartDecoder(boundary.encode("latin-1"))
        decoder.receive_data(data)
        decoder.receive_data(None)
        while not isinstance(event := _next_event(decoder), multipart.Epilogue):
            if isinstance(event, multipart.Field | multipart.File):
                parts.append((event, []))
                uploads += isinstance(event, multipart.File)
                if uploads > max_uploads:
                    raise TooLarge(f"a form has at most {max_uploads} uploads (limits.max_uploads)")
                if len(parts) - uploads > MAX_FIELDS:
                    raise TooLarge(f"a form has at most {MAX_FIELDS} fields")
            elif isinstance(event, multipart.Data):
                parts[-1][1].append(event.data)
        return MultiValues((part.name, _value(part, b"".join(chunks))) for part, chunks in parts)
    except ValueError:
        raise InputError("the multipart form is cut short, malformed or not UTF-8") from None


def _next_event(decoder: multipart.MultipartDecoder) -> multipart.Event:
    """Return the next event. The decoder itself puts no limit on the size of a part's headers."""
    rest, limit = decoder.buffer, MAX_PART_HEADER_BYTES
    may_be_long = decoder.state is multipart.State.PART and len(rest) > limit
    if may_be_long and not multipart.BLANK_LINE_RE.search(rest, 0, limit):
        raise TooLarge(f"a part of a form has at most {limit} bytes of headers")
    return decoder.next_event()


def _value(part: multipart.Field | multipart.File, content: bytes) -> str | Upload:
    if isinstance(part, multipart.File):
        return Upload(part.filename, part.headers.get("content-type"), io.BytesIO(content))
    return content.decode()
