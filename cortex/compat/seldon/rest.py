"""Translates the REST routes."""

import base64
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from werkzeug.http import parse_options_header

from cortex.compat.seldon import protocol as plane
from cortex.compat.seldon.json_codec import JsonReader, write_message
from cortex.compat.seldon.messages import (
    METADATA,
    Envelope,
    Message,
    SeldonError,
    Whole,
    lenient_json,
)
from cortex.compat.seldon.openapi import description
from cortex.compat.seldon.routes import status_reply
from cortex.config.spec import ApiSpec
from cortex.core.api import Api
from cortex.core.bodies import Upload, bounded_json, inflated, parse_multipart
from cortex.core.http import HttpRequest, Reply, parse_fields, sendable
from cortex.lib.errors import HTTPError, InputError
from cortex.lib.tensor.json_codec import MalformedJson, read_json
from cortex.lib.wording import quote

# Told by its content, as `curl -d` calls JSON a form too.
_OPENS_FORM = re.compile(rb"(\xef\xbb\xbf)?\s*[\w.%+-]+=")
_NO_BODY = (204, 304)


def decode(http: HttpRequest, api: Api) -> Reply | None:
    query, settings = _form_fields(http.query_string, "query"), plane.settings_of(api)
    given = _message(http, query, api.spec)
    reader = JsonReader(api.spec.limits, keeps_base64=bool(settings and settings.is_old))
    envelope = Envelope("rest", given, partial(reader.read, http.route.action, given))
    return plane.decode(http, api, envelope, _write, _chosen(query, api.spec))


def answer(http: HttpRequest, api: Api) -> Reply:
    if http.route.action == "openapi":
        return Reply(200, description(api.spec.name, api.spec.protocols.predict == "seldon"))
    write = _write_metadata if http.route.action == METADATA else _write
    return plane.look_up(
        http, api, write, _chosen(_form_fields(http.query_string, "query"), api.spec)
    )


def encode_error(error: HTTPError, http: HttpRequest, api: Api) -> Reply:
    if not isinstance(error, SeldonError) or (response := error.response) is None:
        return plane.explained(error, api, status_reply)
    assert isinstance(response.body, bytes)
    headers = dict(response.headers)
    return Reply(response.status, response.body, headers.get("content-type"), sendable(headers))


def _write(message: Message | Whole) -> Reply:
    status = message.status if isinstance(message, Whole) else 200
    return Reply(status, b"" if status in _NO_BODY else write_message(message))


def _write_metadata(metadata: dict[str, Any]) -> Reply:
    return Reply(200, lenient_json(metadata))


def _chosen(query: Mapping[str, str], spec: ApiSpec) -> plane.Chosen:
    given = query if spec.http.query_chooses_model else {}
    return plane.Chosen(given.get("model"), given.get("version"))


def _message(http: HttpRequest, query: Mapping[str, str], spec: ApiSpec) -> Any:
    data, content_type = inflated(http, spec), http.headers.get("content-type", "")
    if "multipart/form-data" in content_type.lower():
        return _from_parts(data, parse_options_header(content_type)[1].get("boundary", ""), spec)
    text = None
    if is_form := _OPENS_FORM.match(data):
        text = _form_fields(_text(data, "the form").lstrip(), "form").get("json")
    if text := text or query.get("json"):
        return _json(text, "json", spec)
    if is_form or not data or data.isspace():
        raise InputError('there is no message; send JSON as the body, or in the field "json"')
    return read_json(bounded_json(data, spec))


def _from_parts(data: bytes, boundary: str, spec: ApiSpec) -> Any:
    message: dict[str, Any] = {}
    for key, part in parse_multipart(data, boundary, spec.limits.max_uploads).items():
        if not isinstance(part, Upload):
            message[key] = part if key == "strData" else _json(part, key, spec)
        elif key == "binData":
            message[key] = base64.b64encode(part.file.getvalue()).decode()
        else:
            message[key] = _text(part.file.getvalue(), f"the file {quote(key)}")
    return message["json"] if message.keys() == {"json"} else message


def _json(text: str, field: str, spec: ApiSpec) -> Any:
    try:
        return read_json(bounded_json(text.encode(), spec))
    except MalformedJson as error:
        raise InputError(f"the field {quote(field)}: {error.message}") from None


def _text(data: bytes, place: str) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{place} is not UTF-8 text") from None


def _form_fields(text: str, noun: str) -> Mapping[str, str]:
    try:
        return parse_fields(text, errors="strict")
    except UnicodeDecodeError:
        raise InputError(f"the {noun} is not UTF-8 text") from None
