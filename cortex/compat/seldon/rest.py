"""Translates Seldon's REST routes, and reads and writes its messages as JSON.

Protobuf is slow to import, so only a tftensor or a hook's own protobuf loads the `grpc` module.
"""

import base64
import re
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
from werkzeug.http import parse_options_header

from cortex.compat.seldon import protocol
from cortex.compat.seldon.messages import (
    AGGREGATE,
    ARRAY_FORMS,
    FEEDBACK,
    METADATA,
    NO_ARRAY,
    NO_PAYLOAD,
    Feedback,
    RawMessage,
    SeldonBody,
    SeldonError,
    SeldonMessage,
    TensorBudget,
    as_doubles,
    check_message_count,
    exact_array,
    is_protobuf,
    lenient_json,
)
from cortex.compat.seldon.protocol import answer_query, prepare_call, settings_of, with_cause
from cortex.compat.seldon.routes import openapi_document, status_reply
from cortex.config.spec import ApiSpec, Limits
from cortex.core.api import Api
from cortex.core.bodies import bounded_json, inflated, parse_multipart
from cortex.core.context import Native, RequestContext
from cortex.core.http import HttpRequest, Reply, parse_fields, sendable
from cortex.lib.errors import HTTPError, InputError
from cortex.lib.tensor.arrays import ConversionError, at_index, to_array
from cortex.lib.tensor.json_codec import (
    MalformedJson,
    RawJson,
    exact_numbers,
    read_json,
    write_json,
)
from cortex.lib.tensor.signature import Array
from cortex.lib.wording import one_line, quote, suggest

# A form is recognised by its content, since `curl -d` labels JSON as a form too.
_STARTS_FORM = re.compile(rb"(\xef\xbb\xbf)?\s*[\w.%+-]+=")
_WHOLE_NUMBER = re.compile(r" *[-+]?[0-9]{1,20} *")
_FORMS = ("data", "jsonData", "strData", "binData")  # if a message has several, the first is used
_META_TYPES = {"tags": dict, "routing": dict, "requestPath": dict, "metrics": list}
_FEEDBACK_KEYS = ("request", "response", "reward", "truth")
_TYPE_NAMES: dict[type, str] = {dict: "an object", list: "a list", str: "text"}


addressed_name = protocol.addressed_name


def decode(http: HttpRequest, api: Api) -> Reply | None:
    """Prepare a call, or return its reply if it needs no predictor."""
    query = _form_fields(http.query_string, "query")
    body = _body(_find_json(http, query, api.spec), http.route.action, api.spec)
    return prepare_call(http, api, body, _reply, *_model_and_version(query, api.spec))


def answer(http: HttpRequest, api: Api) -> Reply:
    """Answer a request for health, metadata or the OpenAPI document."""
    if http.route.action == "openapi":
        return Reply(200, openapi_document(api.spec))
    write = (lambda x: Reply(200, lenient_json(x))) if http.route.action == METADATA else _reply
    query = _form_fields(http.query_string, "query")
    return answer_query(http, api, write, *_model_and_version(query, api.spec))


def encode_error(error: HTTPError, http: HttpRequest, api: Api) -> Reply:
    """Return the response of the class's own error handler, or else a `status` message."""
    if not isinstance(error, SeldonError) or (response := error.response) is None:
        return status_reply(with_cause(error, api))
    assert isinstance(response.body, bytes)
    headers = dict(response.headers)
    return Reply(response.status, response.body, headers.get("content-type"), sendable(headers))


def row_request(row: RequestContext, is_table_row: bool, spec: ApiSpec) -> RequestContext:
    """Return a job's row as the request that `/predict` takes. A table's row is an `ndarray`."""
    if spec.protocols.predict != "seldon":
        return row
    try:
        given = row.body.payload()
    except InputError:
        return row  # the predictor reads the body again, and reports the error
    if is_table_row and isinstance(given, dict):
        given = {"data": {"names": list(given), "ndarray": [list(given.values())]}}
    elif is_table_row:
        given = {"data": {"ndarray": [given]}}
    return RequestContext(body=_body(given, "predict", spec), id=row.id, serialise=_row_result)


def _row_result(result: Native) -> bytes:
    text = write_message(message := result.message)
    if isinstance(message, RawMessage) and message.status >= 400:
        raise HTTPError(message.status, one_line(text.decode()))
    return write_json(read_json(text))  # as strict JSON, with no NaN


def _body(given: Any, operation: str, spec: ApiSpec) -> SeldonBody:
    settings = settings_of(spec)
    reader = JsonMessageReader(spec.limits, bool(settings and settings.is_old))
    return SeldonBody(given, "rest", partial(reader.read, operation, given))


def _reply(message: SeldonMessage | RawMessage) -> Reply:
    status = message.status if isinstance(message, RawMessage) else 200
    return Reply(status, b"" if status in (204, 304) else write_message(message))


def _model_and_version(query: Mapping[str, str], spec: ApiSpec) -> tuple[str | None, str | None]:
    given = query if spec.http.query_chooses_model else {}
    return given.get("model"), given.get("version")


def _find_json(http: HttpRequest, query: Mapping[str, str], spec: ApiSpec) -> Any:
    """Load the message from a multipart form, from `json=` in a form or query, or the body."""
    data, content_type = inflated(http, spec), http.headers.get("content-type", "")
    if "multipart/form-data" in content_type.lower():
        return _from_parts(data, parse_options_header(content_type)[1].get("boundary", ""), spec)
    text = None
    if is_form := _STARTS_FORM.match(data):
        text = _form_fields(_utf8(data, "the form").lstrip(), "form").get("json")
    if text := text or query.get("json"):
        return _field_json(text, "json", spec)
    if is_form or not data or data.isspace():
        raise InputError('there is no message; send JSON as the body, or in the field "json"')
    return read_json(bounded_json(data, spec))


def _from_parts(data: bytes, boundary: str, spec: ApiSpec) -> Any:
    message: dict[str, Any] = {}
    for key, part in parse_multipart(data, boundary, spec.limits.max_uploads).items():
        if isinstance(part, str):
            message[key] = part if key == "strData" else _field_json(part, key, spec)
        elif key == "binData":
            message[key] = base64.b64encode(part.file.getvalue()).decode()
        else:
            message[key] = _utf8(part.file.getvalue(), f"the file {quote(key)}")
    return message["json"] if message.keys() == {"json"} else message


def _field_json(text: str, field: str, spec: ApiSpec) -> Any:
    try:
        return read_json(bounded_json(text.encode(), spec))
    except MalformedJson as error:
        raise InputError(f"the field {quote(field)}: {error.message}") from None


def _utf8(data: bytes, place: str) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{place} is not UTF-8 text") from None


def _form_fields(text: str, noun: str) -> Mapping[str, str]:
    try:
        return parse_fields(text, errors="strict")
    except UnicodeDecodeError:
        raise InputError(f"the {noun} is not UTF-8 text") from None


class JsonMessageReader:
    """Reads the messages of one request from loaded JSON."""

    def __init__(self, limits: Limits, keeps_base64: bool = False) -> None:
        self._budget = TensorBudget(limits)
        self._keeps_base64 = keeps_base64  # Seldon 0.2 did not decode binData

    def read(self, operation: str, given: Any) -> SeldonMessage | list[SeldonMessage] | Feedback:
        """Return what the operation takes. Raises HTTPError."""
        if operation == FEEDBACK:
            return self._feedback(given)
        if operation != AGGREGATE:
            return self._message(given, "the message")
        if isinstance(given, dict):
            given = _known_fields(given, "the message", ["seldonMessages"]).get("seldonMessages")
        check_message_count(_typed(given, list, "seldonMessages"))
        return [self._message(each, f"seldonMessages[{at}]") for at, each in enumerate(given)]

    def _feedback(self, given: Any) -> Feedback:
        fields = _known_fields(given, "the feedback", _FEEDBACK_KEYS)
        keys = [key for key, value in given.items() if value is not None]
        if keys and not fields:  # every field is optional, so any wrong body would pass
            hint = suggest(keys[0], _FEEDBACK_KEYS)
            raise InputError(f"feedback has no {quote(keys[0])}; {hint}")
        request = self._message(fields.get("request", {}), "request", is_optional=True)
        truth = self._message(fields.get("truth", {}), "truth", is_optional=True)
        response = _meta(_known_fields(fields.get("response", {}), "response", ["meta"]))
        try:
            reward = float(fields.get("reward", 0))
        except (TypeError, ValueError, OverflowError):
            raise InputError(f"reward: expected a number, got {quote(fields['reward'])}") from None
        return Feedback(request, truth, reward, (response or {}).get("routing") or {})

    def _message(self, given: Any, place: str, *, is_optional: bool = False) -> SeldonMessage:
        fields = _known_fields(given, place, (*_FORMS, "meta"))
        form = next((each for each in _FORMS if each in fields), "")
        message = SeldonMessage(form, fields.get(form), None, _meta(fields))
        if form == "data":
            self._read_data(message, is_optional)
        elif form in ("strData", "binData"):
            _typed(message.value, str, form)
            if form == "binData" and not self._keeps_base64:
                message.value = _from_base64(message.value)
        elif not form and "jsonData" in given:
            message.form = "jsonData"  # it is null, so `fields` lacks it
        elif not form and not is_optional:
            raise InputError(NO_PAYLOAD)
        return message

    def _read_data(self, message: SeldonMessage, is_optional: bool) -> None:
        data = _known_fields(message.value, "data", (*ARRAY_FORMS, "names"))
        if (names := data.get("names")) is not None:
            message.names = _typed(names, list, "data.names")
        form = next((each for each in ARRAY_FORMS if each in data), None)
        if form is None and not is_optional:
            raise InputError(NO_ARRAY)
        message.form = form = form or "ndarray"
        try:
            message.value = self._array(form, data.get(form, []))
        except ConversionError as error:
            raise InputError(f"data.{form}{at_index(error.index)}: {error.problem}") from None

    def _array(self, form: str, given: Any) -> Array:
        if form == "ndarray":
            return exact_array(given)
        if form == "tftensor":
            from cortex.compat.seldon.grpc import proto_from_json  # loads protobuf

            return self._budget.tftensor(proto_from_json("tensorflow.TensorProto", given))
        tensor = _known_fields(given, "data.tensor", ("shape", "values"))
        shape = _typed(tensor.get("shape", []), list, "data.tensor.shape")
        try:
            sizes = to_array(shape, np.dtype(np.int64)).ravel().tolist()
        except ConversionError as error:
            raise ConversionError(f"its shape: {error.problem}") from None
        values = exact_array(tensor.get("values", []))
        if values.dtype == object:
            values = exact_array(list(map(_number, values.flat)))
        return self._budget.reshape(values, sizes)


def _number(cell: object) -> object:
    """Parse a number that is given as text, which is how protobuf's JSON writes NaN."""
    if cell is None or isinstance(cell, int | float):  # the model decides about null
        return cell
    is_whole = isinstance(cell, str) and _WHOLE_NUMBER.fullmatch(cell)
    return int(str(cell)) if is_whole else to_array(cell, np.dtype(np.float64)).item()


def _known_fields(given: Any, place: str, known: Collection[str]) -> dict[str, Any]:
    """Return an object's known fields that are not null. Their keys may be in any letter case."""
    fields = {key: given[key] for key in known if key in _typed(given, dict, place)}
    if len(fields) < len(given):
        spellings = {key.lower(): key for key in known}
        for key, value in given.items():
            if name := spellings.get(key.strip().lower().replace("_", "")):
                fields.setdefault(name, value)
    return {key: value for key, value in fields.items() if value is not None}


def _meta(fields: dict[str, Any]) -> dict[str, Any] | None:
    if (meta := fields.get("meta")) is None:
        return None
    known = _known_fields(meta, "meta", (*_META_TYPES, "puid"))
    for key in known.keys() & _META_TYPES:
        _typed(known[key], _META_TYPES[key], f"meta.{key}")
    return {**meta, **known}


def _typed(value: Any, kind: type, place: str) -> Any:
    if not isinstance(value, kind):
        raise InputError(f"{place}: expected {_TYPE_NAMES[kind]}, got {quote(value)}")
    return value


def _from_base64(text: str) -> bytes:
    """Decode standard or URL-safe base64, with or without padding and line ends."""
    letters = "".join(text.split()).rstrip("=")
    try:
        return base64.b64decode(letters + "=" * (-len(letters) % 4), b"-_", validate=True)
    except ValueError:
        raise InputError(f"binData: expected base64, got {quote(text)}") from None


def write_message(message: SeldonMessage | RawMessage) -> bytes:
    """Return a reply as JSON. Raises UnwritableResult."""
    if isinstance(message, RawMessage):
        if not is_protobuf(message.message):
            return lenient_json(message.message)
        from cortex.compat.seldon.grpc import proto_to_json  # loads protobuf

        return lenient_json(proto_to_json(message.message))
    written: dict[str, object] = {}
    form, value = message.form, message.value
    if message.has_array:
        written["data"] = {"names": _fragment(message.names), form: _array_json(form, value)}
    elif form == "customData":
        written[form] = {"@type": value.type_url, "value": base64.b64encode(value.value).decode()}
    elif form:
        written[form] = _fragment(value)
    if message.meta is not None:
        written["meta"] = _fragment(message.meta) if message.meta else {}
    return write_json(written)


def _array_json(form: str, array: Array) -> object:
    if form == "tftensor":
        from cortex.compat.seldon.grpc import tftensor_json  # loads protobuf

        return tftensor_json(array)
    if array.dtype.kind in "fc":  # so that REST and gRPC give the same doubles
        array = as_doubles(array)
    if form == "tensor":
        return {"shape": array.shape, "values": exact_numbers(np.ravel(array))}
    return exact_numbers(array) if array.dtype.kind in "biuf" else _fragment(array)


def _fragment(value: object) -> RawJson:
    """Encode part of a reply now, so that its NaN and Infinity are written as Seldon wrote them."""
    return RawJson(lenient_json(value))
