"""Multipart forms and their uploads."""

import io

from msgspec import Struct
from werkzeug.sansio import multipart

from cortex.lib.errors import InputError, TooLarge
from cortex.lib.multi_values import MultiValues
from cortex.serve.protocols.http import MAX_FIELDS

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
