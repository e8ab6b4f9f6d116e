"""Multipart forms and their uploads."""

import codecs
import io
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from msgspec import Struct
from werkzeug.http import parse_options_header
from werkzeug.sansio import multipart

from cortex.config.spec import ApiSpec
from cortex.core.http import JSON, MAX_FIELDS, HttpRequest, inflate, parse_fields
from cortex.lib.errors import InputError, TooLarge
from cortex.lib.mappings import MultiValues
from cortex.lib.tensor.binary import read_npy
from cortex.lib.tensor.inputs import check_json
from cortex.lib.tensor.json_codec import MalformedJson, TensorReader, read_json
from cortex.lib.wording import quote

MAX_PART_HEADER_BYTES = 4096


class Upload(Struct, frozen=True):
    filename: str
    content_type: str | None
    file: io.BytesIO


def parse_multipart(data: bytes, boundary: str, max_uploads: int) -> MultiValues[str | Upload]:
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
    """Return the decoder's next event. It would parse a part's headers however long they were."""
    rest, limit = decoder.buffer, MAX_PART_HEADER_BYTES
    may_be_long = decoder.state is multipart.State.PART and len(rest) > limit
    if may_be_long and not multipart.BLANK_LINE_RE.search(rest, 0, limit):
        raise TooLarge(f"a part of a form has at most {limit} bytes of headers")
    return decoder.next_event()


def _value(part: multipart.Field | multipart.File, content: bytes) -> str | Upload:
    if isinstance(part, multipart.File):
        return Upload(part.filename, part.headers.get("content-type"), io.BytesIO(content))
    return content.decode()


# What every protocol does alike on the way to `Api.submit`.


def inflated(http: HttpRequest, spec: ApiSpec) -> bytes:
    if encoding := http.headers.get("content-encoding"):
        return counted(http, inflate(http.data, encoding, spec.limits.max_body_size))
    return http.data


def counted(http: HttpRequest, data: bytes) -> bytes:
    """Count an inflated body against `limits.max_queued_bytes`, and return it."""
    if len(data) > len(http.data) and http.resize:
        http.resize(http, len(data))
    return data


def bounded_json(data: bytes, spec: ApiSpec) -> bytes:
    check_json(data, spec.limits)
    return data


# Reads a `/predict` body by its content type.

NPY = "application/x-npy"
_FORM = "application/x-www-form-urlencoded"
_MULTIPART = "multipart/form-data"
_TEXT = "text/plain"
_PARSED_BY_CORTEX = (JSON, _FORM, _MULTIPART)
_OPAQUE = "as it came"
_OPENS_JSON = re.compile(rb"(\xef\xbb\xbf)?\s*[{\[]")
# Codecs that are not character sets. Some take time that grows with the square of the body.
_NOT_CHARSETS = {"idna", "punycode", "raw-unicode-escape", "unicode-escape", "undefined", "utf-7"}


@lru_cache(maxsize=64)
def _media_type(header: str) -> tuple[str, str, str]:
    """The type, charset and boundary."""
    kind, options = parse_options_header(header)
    kind = kind.lower()
    if kind.startswith(JSON) or kind.endswith("+json") or kind == "text/json":
        kind = JSON
    return kind, options.get("charset", "").lower() or "utf-8", options.get("boundary", "")


class HttpBody:
    __slots__ = ("_boundary", "_charset", "_data", "_guesses", "_kind", "_limits")

    def __init__(self, data: bytes, headers: Mapping[str, str], spec: ApiSpec) -> None:
        content_type, options = headers.get("content-type", ""), spec.http
        kind, self._charset, self._boundary = _media_type(content_type)
        self._guesses = not options.literal_content_types
        if not self._guesses:
            parsed = _PARSED_BY_CORTEX if options.text_is_bytes else (*_PARSED_BY_CORTEX, _TEXT)
            kind = kind if content_type.lstrip().lower().startswith(parsed) else _OPAQUE
        if kind is not _OPAQUE and (encoding := headers.get("content-encoding")):
            data = inflate(data, encoding, spec.limits.max_body_size)
        self._data, self._kind, self._limits = data, kind, spec.limits

    @property
    def raw(self) -> bytes:
        """Without its Content-Encoding."""
        return self._data

    def json(self, otherwise: object) -> Any:
        if self._kind == JSON or (self._guesses and self._kind in ("", _FORM)):
            with suppress(InputError):
                return self._json(read_json)
        return otherwise

    def payload(self) -> Any:
        if self._kind == NPY:
            return self._npy().copy()  # user code may write to it
        return self._read(read_json)

    def tensors(self, reader: TensorReader) -> Any:
        if self._kind == NPY:
            return self._npy()
        # A model has no use for bytes, so whatever opens like JSON is taken for it.
        if self._kind == JSON or _OPENS_JSON.match(self._data):
            try:
                return self._json(reader.read)
            except MalformedJson:
                if self._kind != _TEXT:
                    raise
        payload = self._read(reader.read)
        if isinstance(payload, bytes):
            raise InputError(f"the body is not JSON; send {JSON}, or one array as {NPY}")
        return payload

    def _read(self, read: Callable[[bytes], Any]) -> Any:
        kind, data = self._kind, self._data
        if kind == JSON:
            return self._json(read)
        if kind == _TEXT:
            return self._text()
        if kind == _MULTIPART:
            return parse_multipart(data, self._boundary, self._limits.max_uploads)
        if self._guesses and kind in ("", _FORM):  # as `curl -d` and many clients send JSON
            try:
                return self._json(read)
            except MalformedJson:
                if _OPENS_JSON.match(data) and b"\0" not in data:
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
