"""Seldon's messages as JSON. Only a tftensor, or a hook's own protobuf, loads protobuf."""

import base64
import re
from collections.abc import Collection
from typing import Any

import numpy as np
import orjson

from cortex.compat.seldon.messages import (
    AGGREGATE,
    ARRAY_FORMS,
    FEEDBACK,
    Allowance,
    Feedback,
    Message,
    Whole,
    as_doubles,
    exact_array,
    lenient_json,
    no_array,
    no_payload,
    require_count,
)
from cortex.config.spec import Limits
from cortex.lib.errors import InputError
from cortex.lib.tensor.arrays import ConversionError, at_index, to_array
from cortex.lib.tensor.json_codec import exact_numbers
from cortex.lib.tensor.signature import Array
from cortex.lib.wording import quote, suggest

_FORMS = ("data", "jsonData", "strData", "binData")  # of several, the first counts
_META = {"tags": dict, "routing": dict, "requestPath": dict, "metrics": list}
_FEEDBACK = ("request", "response", "reward", "truth")
_NOUNS: dict[type, str] = {dict: "an object", list: "a list", str: "text"}
_WHOLE = re.compile(r" *[-+]?[0-9]{1,20} *")


class JsonReader:
    """For one request. Raises HTTPError."""

    def __init__(self, limits: Limits, *, keeps_base64: bool = False) -> None:
        self._allowance = Allowance(limits)
        self._keeps_base64 = keeps_base64

    def read(self, operation: str, given: Any) -> Message | list[Message] | Feedback:
        if operation == FEEDBACK:
            return self._feedback(given)
        if operation != AGGREGATE:
            return self._message(given, "the message")
        if isinstance(given, dict):
            given = _fields(given, "the message", ["seldonMessages"]).get("seldonMessages")
        require_count(_typed(given, list, "seldonMessages"))
        return [self._message(each, f"seldonMessages[{at}]") for at, each in enumerate(given)]

    def _feedback(self, given: Any) -> Feedback:
        fields = _fields(given, "the feedback", _FEEDBACK)
        for key in () if fields else given:  # all are optional, so a wrong body would pass
            if given[key] is not None:
                raise InputError(f"feedback has no {quote(key)}; {suggest(key, _FEEDBACK)}")
        request, truth = (
            self._message(fields.get(key, {}), key, is_optional=True)
            for key in ("request", "truth")
        )
        response = _meta(_fields(fields.get("response", {}), "response", ["meta"]))
        try:
            reward = float(fields.get("reward", 0))
        except (TypeError, ValueError, OverflowError):
            raise InputError(f"reward: expected a number, got {quote(fields['reward'])}") from None
        return Feedback(request, truth, reward, (response or {}).get("routing") or {})

    def _message(self, given: Any, place: str, *, is_optional: bool = False) -> Message:
        fields = _fields(given, place, (*_FORMS, "meta"))
        form = next((each for each in _FORMS if each in fields), "")
        message = Message(form, fields.get(form), None, _meta(fields))
        if form == "data":
            self._data(message, is_optional)
        elif form in ("strData", "binData"):
            _typed(message.value, str, form)
            if form == "binData" and not self._keeps_base64:
                message.value = _decoded(message.value)
        elif not form and "jsonData" in given:
            message.form = "jsonData"  # null is one of its values
        elif not form and not is_optional:
            raise no_payload()
        return message

    def _data(self, message: Message, is_optional: bool) -> None:
        data = _fields(message.value, "data", (*ARRAY_FORMS, "names"))
        if (names := data.get("names")) is not None:
            message.names = _typed(names, list, "data.names")
        form = next((each for each in ARRAY_FORMS if each in data), None)
        if form is None and not is_optional:
            raise no_array()
        message.form = form = form or "ndarray"
        try:
            message.value = self._array(form, data.get(form, []))
        except ConversionError as misfit:
            raise InputError(f"data.{form}{at_index(misfit.index)}: {misfit.problem}") from None

    def _array(self, form: str, given: Any) -> Array:
        if form == "ndarray":
            return exact_array(given)
        if form == "tftensor":
            from cortex.compat.seldon.proto_codec import from_json

            return self._allowance.tftensor(from_json("tensorflow.TensorProto", given))
        tensor = _fields(given, "data.tensor", ("shape", "values"))
        shape = _typed(tensor.get("shape", []), list, "data.tensor.shape")
        try:
            sizes = to_array(shape, np.dtype(np.int64)).ravel().tolist()
        except ConversionError as misfit:
            raise ConversionError(f"its shape: {misfit.problem}") from None
        values = exact_array(tensor.get("values", []))
        if values.dtype == object:
            values = exact_array(list(map(_number, values.flat)))
        return self._allowance.shaped(values, sizes)


def _number(cell: object) -> object:
    """protobuf's JSON may have numbers as text, and has NaN only so. A null is for the model."""
    if cell is None or isinstance(cell, int | float):
        return cell
    is_whole = isinstance(cell, str) and _WHOLE.fullmatch(cell)
    return int(str(cell)) if is_whole else to_array(cell, np.dtype(np.float64)).item()


def write_message(message: Message | Whole) -> bytes:
    """Raises UnwritableResult."""
    if isinstance(message, Whole):
        if not hasattr(message.message, "SerializeToString"):
            return lenient_json(message.message)
        from cortex.compat.seldon.proto_codec import to_json

        return lenient_json(to_json(message.message))
    written: dict[str, object] = {}
    form, value = message.form, message.value
    if message.has_array:
        written["data"] = {"names": _fragment(message.names), form: _array(form, value)}
    elif form == "customData":
        written[form] = {"@type": value.type_url, "value": base64.b64encode(value.value).decode()}
    elif form:
        written[form] = _fragment(value)
    if message.meta is not None:
        written["meta"] = _fragment(message.meta) if message.meta else {}
    return orjson.dumps(written)


def _array(form: str, array: Array) -> object:
    if form == "tftensor":
        from cortex.compat.seldon.proto_codec import tftensor_json

        return tftensor_json(array)
    if array.dtype.kind in "fc":  # so that REST and gRPC give the same doubles
        array = as_doubles(array)
    if form == "tensor":
        return {"shape": array.shape, "values": exact_numbers(np.ravel(array))}
    return exact_numbers(array) if array.dtype.kind in "biuf" else _fragment(array)


def _fragment(value: object) -> orjson.Fragment:
    return orjson.Fragment(lenient_json(value))


def _fields(given: Any, place: str, known: Collection[str]) -> dict[str, Any]:
    """Those that are known, in any letter case, and are not null."""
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
    known = _fields(meta, "meta", (*_META, "puid"))
    for key in known.keys() & _META:
        _typed(known[key], _META[key], f"meta.{key}")
    return {**meta, **known}


def _typed(value: Any, kind: type, place: str) -> Any:
    if not isinstance(value, kind):
        raise InputError(f"{place}: expected {_NOUNS[kind]}, got {quote(value)}")
    return value


def _decoded(text: str) -> bytes:
    """Of either alphabet, with or without padding and line ends."""
    letters = "".join(text.split()).rstrip("=")
    try:
        return base64.b64decode(letters + "=" * (-len(letters) % 4), b"-_", validate=True)
    except ValueError:
        raise InputError(f"binData: expected base64, got {quote(text)}") from None
