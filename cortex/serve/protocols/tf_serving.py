"""TF Serving over REST and gRPC, with what OVMS and KServe V1 add."""

from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from msgspec import Struct

from cortex.core.api import Api
from cortex.core.bodies import bounded_json, inflated
from cortex.core.http import HttpRequest, Reply, Route, error_reply, set_call
from cortex.lib.errors import HTTPError, InputError, UnknownModel, UnknownOperation, WouldBlock
from cortex.lib.tensor.arrays import BYTES, ConversionError, flatten, inferred_array, to_array
from cortex.lib.tensor.declared import DeclaredSignature, TensorBody
from cortex.lib.tensor.inputs import DEFAULT_SIGNATURE, RequestTensors
from cortex.lib.tensor.json_codec import (
    MalformedJson,
    TensorReader,
    exact_numbers,
    read_json,
    text_or_base64,
    write_json,
)
from cortex.lib.tensor.results import Tensor, no_rows_error, to_row_tensors, to_tensors
from cortex.lib.tensor.signature import Array, Field, TensorType
from cortex.lib.wording import listing, quote
from cortex.models.registry import IndexEntry
from cortex.models.version import LATEST, version_number

# Models and versions in TF Serving's terms, for REST and gRPC alike.

_ONLY = 1  # the number of what has none
_STATES = {"ready": "AVAILABLE", "loading": "LOADING", "unavailable": "END"}


class Status(Struct, frozen=True):
    version: int
    state: str
    error: str


def number_of(version: str | None) -> int:
    return _ONLY if (number := version_number(version or "")) is None else number


def chosen_version(api: Api, route: Route, may_block: bool = True) -> str | None:
    """As the directory knows it. OVMS's clients send 0 for none. Raises HTTPError."""
    name, version, label, directory = route.model or "", route.version, route.label, api.repository
    if not may_block and (label is not None or version_number(version or "") in (0, _ONLY)):
        raise WouldBlock  # the directory may wait for a model's first version
    if label is not None:
        directory.resolve(name, None)
        with suppress(UnknownModel):
            if version_number(label) is None and label.strip().lower() != LATEST:
                return directory.resolve(name, label)
        raise InputError(f"{quote(name)} has no label {quote(label)}")
    if version is None:
        return None
    if (number := version_number(version)) is None:
        raise InputError(f"a version is a whole number, not {quote(version)}")
    if number in (0, _ONLY):
        try:
            directory.resolve(name, str(number))
        except UnknownModel:
            if number == 0:
                return None
            with suppress(UnknownModel):
                if version_number(directory.resolve(name, None) or "") is None:
                    return None
    return str(number)


def statuses(api: Api, route: Route) -> list[Status]:
    """The highest version first."""
    entries, version = api.repository.entries(route.model), chosen_version(api, route)
    found = [_status_of(api, x) for x in entries if version in (None, x.version)]
    if not found:
        raise UnknownModel(f"no version {version}")
    return found[::-1]


def worded(error: HTTPError, route: Route, is_status: bool) -> HTTPError:
    """As TF Serving has it, since callers match the text."""
    if not isinstance(error, UnknownModel) or route.model is None:
        return error
    name, number = route.model[:200], version_number(route.version or "")
    if is_status:
        wanted = f"version {number}" if number else "any versions"
        return UnknownModel(f"Could not find {wanted} of model {name}")
    wanted = f"Specific({name}, {number})" if number else f"Latest({name})"
    return UnknownModel(f"Servable not found for request: {wanted}")


def _status_of(api: Api, entry: IndexEntry) -> Status:
    state = _STATES["loading" if entry.state == "ready" and not api.ready else entry.state]
    return Status(number_of(entry.version), state, "" if entry.state == "ready" else entry.reason)


# The JSON of `:predict`, in its row and column forms.

_FORMS = ("instances", "inputs")
_SEND_INPUTS = 'send "inputs" in place of "instances"'
# By the kind of NumPy's type: what JSON may have, and in words.
_ACCEPTED: dict[str, tuple[set[type], str]] = {
    "f": ({int, float}, "a number"),
    **dict.fromkeys("iu", ({int}, "a whole number with no point")),
    "b": ({bool}, "true or false"),
    **dict.fromkeys("OS", ({str, dict}, 'text or {"b64": ...}')),
}


class PredictBody(TensorBody):
    __slots__ = ("_data", "_instances", "declared")

    def __init__(self, data: bytes, declared: DeclaredSignature) -> None:
        self._data, self.declared = data, declared
        self._instances: dict[str, Any] | None = None  # as columns, once they have been read

    def tensors(self, reader: TensorReader) -> RequestTensors:
        body = read_object(self._data, _envelope(reader))
        forms = [form for form in _FORMS if form in body]
        if len(forms) != 1:
            raise InputError(f'expected one of "instances" and "inputs", got {listing(body)}')
        value, is_rows = body[forms[0]], forms[0] == "instances"
        values = _columns(value) if is_rows else value if _is_named(value) else {"": value}
        self._instances = values if is_rows else None
        return RequestTensors(values, _read, signature_in(body), not is_rows, True)

    def write(self, result: Any) -> bytes:
        if self._instances is not None:
            columns = self._instances.values()
            count = max(map(len, columns), default=0)
            tensors = to_row_tensors(result, self.declared.signature, count, columns)
            return write_json({"predictions": _rows(tensors, count)})
        named = {x.name: _json(x.name, x.array) for x in to_tensors(result, self.declared.outputs)}
        return write_json({"outputs": next(iter(named.values())) if len(named) == 1 else named})


def read_object(data: bytes, reader: TensorReader | None = None) -> dict[str, Any]:
    if not data:
        raise MalformedJson("the body is empty; send JSON")
    body = reader.read(data) if reader else read_json(data)
    if not isinstance(body, dict):
        raise InputError(f"expected a JSON object, got {quote(body)}")
    return body


def signature_in(body: dict[str, Any]) -> str:
    if not isinstance(name := body.get("signature_name", ""), str):
        raise InputError(f"signature_name is text, not {quote(name)}")
    return name or DEFAULT_SIGNATURE


def _envelope(reader: TensorReader) -> TensorReader | None:
    """What reads a lone input's numbers straight into an array."""
    kind = reader.inputs[0].type if len(reader.inputs) == 1 else None
    return _envelope_of(kind.dtype) if isinstance(kind, TensorType) else None


@cache
def _envelope_of(dtype: np.dtype[Any]) -> TensorReader:
    return TensorReader(tuple(Field(x, TensorType(dtype.name, dtype, None)) for x in _FORMS))


def _is_named(value: object) -> bool:
    return type(value) is dict and not (len(value) == 1 and isinstance(value.get("b64"), str))


def _columns(rows: Any) -> dict[str, Any]:
    if type(rows) not in (list, np.ndarray) or not len(rows):
        raise InputError(f'"instances" is a list with at least one row, not {quote(rows)}')
    if type(rows) is np.ndarray or not _is_named(first := rows[0]):
        return {"": rows}
    for at, row in enumerate(rows):
        if not _is_named(row) or row.keys() != first.keys():
            raise InputError(f"instance {at}: expected the keys {listing(first)}, got {quote(row)}")
    return {name: [row[name] for row in rows] for name in first}


def _read(value: Any, kind: TensorType | None, fill: object) -> Array:
    """Stricter than /predict, as TF Serving is."""
    if type(value) is np.ndarray:
        return value
    if kind is None:
        return inferred_array(value)
    if kind.dtype.kind not in _ACCEPTED:
        raise ConversionError(f"{kind.name} has no JSON form; use gRPC")
    (shape, cells, kinds), (accepted, words) = flatten(value), _ACCEPTED[kind.dtype.kind]
    if not kinds <= accepted:
        at = next(at for at, cell in enumerate(cells) if type(cell) not in accepted)
        index = tuple(map(int, np.unravel_index(at, shape)))
        raise ConversionError(f"expected {words} ({kind.name}), got {quote(cells[at])}", index)
    return to_array(cells, BYTES if kind.name == "string" else kind.dtype).reshape(shape)


def _json(name: str, array: Array) -> object:
    return text_or_base64(name, array).tolist() if array.dtype == object else exact_numbers(array)


def _rows(tensors: list[Tensor], count: int) -> object:
    """Return the predictions for `count` instances, or raise InputError if they may be mixed up."""
    # Outputs with no axis of that length cannot pass for one row to each instance, so they are
    # written along their first axis, as TF Serving does.
    for each in tensors:
        if each.lacks_rows and count in each.array.shape:
            raise no_rows_error(each.name, each.array, count, _SEND_INPUTS)
    counts = {each.array.shape[:1] for each in tensors}
    if len(counts) != 1 or () in counts:
        shapes = {each.name: list(each.array.shape) for each in tensors}
        raise InputError(
            f"the outputs {quote(shapes)} have no first axis in common; {_SEND_INPUTS}"
        )
    if len(tensors) == 1:
        return _json(tensors[0].name, tensors[0].array)
    rows = range(len(tensors[0].array))
    return [{each.name: _json(each.name, each.array[at, ...]) for each in tensors} for at in rows]


# Translates the REST routes. Predict and status do without protobuf, which is slow to import.


def decode(http: HttpRequest, api: Api) -> None:
    route, spec = http.route, api.spec
    version = chosen_version(api, route, http.may_block)
    declared = api.predictor(route.model, version).declared
    data = bounded_json(inflated(http, spec), spec)
    if route.action != "predict":
        _decode_examples(http, api, read_object(data), version, declared)
        return
    body = PredictBody(data, declared)

    def serialise(value: Any) -> Reply:
        return Reply(200, body.write(value))

    set_call(http, spec, body, serialise, route.model, version)


def answer(http: HttpRequest, api: Api) -> Reply:
    route = http.route
    if route.action == "names":
        names = dict.fromkeys(each.name for each in api.repository.entries())
        return Reply(200, write_json({"models": list(names)}))
    if route.action == "explain":
        raise UnknownOperation("there is no explainer; use :predict")
    if route.action == "malformed" or http.method == "POST":
        raise InputError(
            f"Malformed request: {http.method} {quote(http.path)}; "
            "POST to /v1/models/NAME:predict, :classify or :regress"
        )
    return _status(api, route) if route.action == "status" else _metadata(api, route)


def encode_error(error: HTTPError, http: HttpRequest, api: Api) -> Reply:
    return error_reply(worded(error, http.route, http.route.action == "status"))


def _decode_examples(
    http: HttpRequest,
    api: Api,
    given: dict[str, Any],
    version: str | None,
    declared: DeclaredSignature,
) -> None:
    from cortex.serve.protocols import tf_serving_examples as examples

    if not isinstance(listed := given.get("examples"), list):
        raise InputError(f'expected "examples", a list of objects, got {quote(listed)}')
    examples.require_count(listed)
    read = [examples.example_from_json(x, f"example {at}") for at, x in enumerate(listed)]
    context = (
        examples.example_from_json(given["context"], "context") if "context" in given else None
    )
    limit = api.spec.limits.max_tensor_elements
    body = examples.ExamplesBody(read, context, signature_in(given), declared, limit)

    def serialise(value: Any) -> Reply:
        tensors = to_row_tensors(value, declared.signature, len(body))
        results: object
        if http.route.action == "regress":
            results = exact_numbers(examples.regressions(tensors, len(body)))
        else:
            labels, scores = examples.classifications(tensors, len(body))
            results = [
                [[label, exact_numbers(scores[row, at, ...])] for at, label in enumerate(each)]
                for row, each in enumerate(labels)
            ]
        return Reply(200, write_json({"results": results}))

    set_call(http, api.spec, body, serialise, http.route.model, version)


def _status(api: Api, route: Route) -> Reply:
    """With what KServe's V1 has at the same path."""
    versions = [
        {
            "version": str(each.version),
            "state": each.state,
            "status": {
                "error_code": "UNKNOWN" if each.error else "OK",
                "error_message": each.error,
            },
        }
        for each in statuses(api, route)
    ]
    ready = any(each["state"] == "AVAILABLE" for each in versions)
    body = {"model_version_status": versions, "name": route.model, "ready": ready}
    return Reply(200 if ready or route.version else 503, write_json(body))


def _metadata(api: Api, route: Route) -> Reply:
    from cortex.serve.protocols.tf_serving_metadata import as_json

    version = chosen_version(api, route)
    found = api.repository.describe(route.model or "", version)
    is_ovms = api.spec.protocols.ovms or (not version and version_number(route.version or "") == 0)
    return Reply(200, write_json(as_json(found, camel_case=is_ovms)))
