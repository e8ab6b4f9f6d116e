"""Multipart forms and their uploads."""

import io

from msgspec import Struct
from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.sansio import multipart

from cortex.lib.errors import InputError, TooLarge
from cortex.lib.multi_values import MultiValues
from cortex.serve.protocols.http import MAX_FIELDS


class Upload(Struct, frozen=True):
    filename: str
    content_type: str | None
    file: io.BytesIO


def parse_multipart(data: bytes, boundary: str) -> MultiValues[str | Upload]:
    if not boundary:
        raise InputError(
            "the multipart Content-Type has no boundary; let the client set the header"
        )
    parts: list[tuple[multipart.Field | multipart.File, list[bytes]]] = []
    try:
        decoder = multipart.MultipartDecoder(boundary.encode("latin-1"), max_parts=MAX_FIELDS)
        decoder.receive_data(data)
        decoder.receive_data(None)
        while not isinstance(event := decoder.next_event(), multipart.Epilogue):
            if isinstance(event, multipart.Field | multipart.File):
                parts.append((event, []))
            elif isinstance(event, multipart.Data):
                parts[-1][1].append(event.data)
        return MultiValues((part.name, _value(part, b"".join(chunks))) for part, chunks in parts)
    except RequestEntityTooLarge:
        raise TooLarge(f"a form has at most {MAX_FIELDS} fields") from None
    except ValueError:
        raise InputError("the multipart form is cut short, malformed or not UTF-8") from None


def _value(part: multipart.Field | multipart.File, content: bytes) -> str | Upload:
    if isinstance(part, multipart.File):
        return Upload(part.filename, part.headers.get("content-type"), io.BytesIO(content))
    return content.decode()
