"""Translates TF Serving's REST routes, with what OVMS and KServe V1 add to them.

Protobuf is slow to import, so only classify, regress and metadata load `tf_serving_messages`.
"""

from contextlib import suppress
from functools import cache
from itertools import chain
from typing import Any

import numpy as np

from cortex.core.api import Api
from cortex.core.bodies import bounded_json, inflated
from cortex.core.http import HttpRequest, Reply, Route, error_reply, set_call
from cortex.lib.client.settings import LATEST
from cortex.lib.errors import HTTPError, InputError, UnknownModel, UnknownOperation, WouldBlock
from cortex.lib.tensor.arrays import (
    ANY,
    BYTES,
    KEEP_MISSING,
    ConversionError,
    flatten,
    inferred_array,
    to_array,
)
from cortex.lib.tensor.binding import DeclaredSignature, TensorBody
from cortex.lib.tensor.converters import decode_strings, without_inner_axis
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
from cortex.lib.tensor.tables import holds_objects, is_column, takes_objects
from cortex.lib.tensor.untyped import Untyped
from cortex.lib.wording import listing, quote
from cortex.models.version import version_number

_DEFAULT_VERSION = 1  # the number that is shown for a predictor with no versions
_STATES = {"ready": "AVAILABLE", "loading": "LOADING", "unavailable": "END"}
_FORMS = ("instances", "inputs")  # by rows, and by columns
_SEND_INPUTS = 'send "inputs" in place of "instances"'
# For each kind of NumPy type: the JSON values that it accepts, and the words for them.
_ACCEPTED: dict[str, tuple[set[type], str]] = {
    "f": ({int, float}, "a number"),
    **dict.fromkeys("iu", ({int}, "a whole number with no point")),
    "b": ({bool}, "true or false"),
    **dict.fromkeys("OS", ({str, dict}, 'text or {"b64": ...}')),
}


def decode(http: HttpRequest, api: Api) -> None:
    """Prepare a call for `:predict`, `:classify` or `:regress`."""
    route, spec = http.route, api.spec
    version = chosen_version(api, route, http.may_block)
    declared = api.predictor(route.model, version).declared
    data = bounded_json(inflated(http, spec), spec)
    if route.action == "predict":
        body = PredictBody(data, declared)
        set_call(http, spec, body, body.reply, route.model, version)
        return
    from cortex.serve.protocols.tf_serving_messages import ExamplesBody  # loads protobuf

    given, limit = _read_object(data), spec.limits.max_tensor_elements
    examples = ExamplesBody.from_json(given, _signature_name(given), declared, limit)

    def serialise(value: Any) -> Reply:
        if route.action == "regress":
            return Reply(200, write_json({"results": exact_numbers(examples.regressions(value))}))
        labels, scores = examples.classifications(value)
        results = [
            [[label, exact_numbers(scores[row, at, ...])] for at, label in enumerate(each)]
            for row, each in enumerate(labels)
        ]
        return Reply(200, write_json({"results": results}))

    set_call(http, spec, examples, serialise, route.model, version)


def answer(http: HttpRequest, api: Api) -> Reply:
    """Answer a request for one model's status or metadata."""
    route = http.route
    if route.action == "explain":
        raise UnknownOperation("there is no explainer; use :predict")
    if route.action == "malformed" or http.method == "POST":
        raise InputError(
            f"Malformed request: {http.method} {quote(http.path)}; "
            "POST to /v1/models/NAME:predict, :classify or :regress"
        )
    if route.action == "status":
        versions = version_statuses(api, route)
        ready = any(each["state"] == "AVAILABLE" for each in versions)
        kserve_keys = {"name": route.model, "ready": ready}
        body = {"model_version_status": versions, **kserve_keys}
        return Reply(200 if ready or route.version else 503, write_json(body))
    from cortex.serve.protocols.tf_serving_messages import metadata_json  # loads protobuf

    version = chosen_version(api, route)
    found = api.repository.describe(route.model or "", version)
    is_ovms = api.spec.protocols.ovms or (not version and version_number(route.version or "") == 0)
    return Reply(200, write_json(metadata_json(found, shown_version(found.version), is_ovms)))


def encode_error(error: HTTPError, http: HttpRequest, api: Api) -> Reply:
    """Return the reply for an error."""
    return error_reply(reword_error(error, http.route, http.route.action == "status"))


def shown_version(version: str | None) -> int:
    """Return the number by which TF Serving's callers know a version."""
    return _DEFAULT_VERSION if (number := version_number(version or "")) is None else number


def chosen_version(api: Api, route: Route, may_block: bool = True) -> str | None:
    """Return the version that a route's number or label means, or None for the default one.

    OVMS's clients send 0 for the default, and a predictor with no versions answers to 1.
    """
    name, version, label, repository = route.model or "", route.version, route.label, api.repository
    number = version_number(version or "")
    if not may_block and (label is not None or number in (0, _DEFAULT_VERSION)):
        raise WouldBlock  # `resolve` may wait for a model's first version
    if label is not None:
        repository.resolve(name, None)
        with suppress(UnknownModel):
            if version_number(label) is None and label.strip().lower() != LATEST:
                return repository.resolve(name, label)
        raise InputError(f"{quote(name)} has no label {quote(label)}")
    if version is None:
        return None
    if number is None:
        raise InputError(f"a version is a whole number, not {quote(version)}")
    if number in (0, _DEFAULT_VERSION):
        try:
            repository.resolve(name, str(number))
        except UnknownModel:
            with suppress(UnknownModel):
                if number == 0 or version_number(repository.resolve(name, None) or "") is None:
                    return None
    return str(number)


def version_statuses(api: Api, route: Route) -> list[dict[str, Any]]:
    """Return the status of each version that a route names, the highest first, as JSON has it."""
    entries, version = api.repository.entries(route.model), chosen_version(api, route)
    statuses = []
    for each in reversed([x for x in entries if version in (None, x.version)]):
        state = _STATES["loading" if each.state == "ready" and not api.ready else each.state]
        error = "" if each.state == "ready" else each.reason
        status = {"error_code": "UNKNOWN" if error else "OK", "error_message": error}
        statuses.append(
            {"version": str(shown_version(each.version)), "state": state, "status": status}
        )
    if not statuses:
        raise UnknownModel(f"no version {version}")
    return statuses


def reword_error(error: HTTPError, route: Route, is_status: bool) -> HTTPError:
    """Reword an unknown model as TF Serving does, since callers match the text."""
    if not isinstance(error, UnknownModel) or route.model is None:
        return error
    name, number = route.model[:200], version_number(route.version or "")
    if is_status:
        wanted = f"version {number}" if number else "any versions"
        return UnknownModel(f"Could not find {wanted} of model {name}")
    wanted = f"Specific({name}, {number})" if number else f"Latest({name})"
    return UnknownModel(f"Servable not found for request: {wanted}")


class PredictBody(TensorBody):
    """Reads the JSON of `:predict` in its row or column form, and replies in the same form."""

    __slots__ = ("_data", "_instances", "declared")

    def __init__(self, data: bytes, declared: DeclaredSignature) -> None:
        self._data, self.declared = data, declared
        self._instances: dict[str, Any] | None = None  # as columns, once they have been read

    def tensors(self, reader: TensorReader) -> RequestTensors:
        kind = reader.inputs[0].type if len(reader.inputs) == 1 else None
        array_reader = _array_reader(kind.dtype) if isinstance(kind, TensorType) else None
        body = _read_object(self._data, array_reader)
        forms = [form for form in _FORMS if form in body]
        if len(forms) != 1:
            raise InputError(f'expected one of "instances" and "inputs", got {listing(body)}')
        value, is_rows = body[forms[0]], forms[0] == "instances"
        if is_rows:
            values = self._instances = _columns(value, reader.inputs)
        else:
            values = value if _is_named(value) else {"": value}
        return RequestTensors(
            values,
            _strict_array,
            _signature_name(body),
            ignores_extras=not is_rows,
            keeps_shapes=True,
        )

    def reply(self, result: Any) -> Reply:
        """Return the reply for the predictor's result."""
        if self._instances is not None:
            columns = self._instances.values()
            count = max(map(len, columns), default=0)
            tensors = to_row_tensors(result, self.declared.signature, count, columns)
            return Reply(200, write_json({"predictions": _rows(tensors, count)}))
        named = {x.name: _json(x.name, x.array) for x in to_tensors(result, self.declared.outputs)}
        outputs = next(iter(named.values())) if len(named) == 1 else named
        return Reply(200, write_json({"outputs": outputs}))


@cache
def _array_reader(dtype: np.dtype[Any]) -> TensorReader:
    """Return a reader that parses the numbers for a model's only input straight into an array."""
    return TensorReader(tuple(Field(x, TensorType(dtype.name, dtype, None)) for x in _FORMS))


def _read_object(data: bytes, reader: TensorReader | None = None) -> dict[str, Any]:
    if not data:
        raise MalformedJson("the body is empty; send JSON")
    body = reader.read(data) if reader else read_json(data)
    if not isinstance(body, dict):
        raise InputError(f"expected a JSON object, got {quote(body)}")
    return body


def _signature_name(body: dict[str, Any]) -> str:
    if not isinstance(name := body.get("signature_name", ""), str):
        raise InputError(f"signature_name is text, not {quote(name)}")
    return name or DEFAULT_SIGNATURE


def _is_named(value: object) -> bool:
    """Tell whether a JSON value is an object of inputs by name, and not one `{"b64": ...}`."""
    return type(value) is dict and not (len(value) == 1 and isinstance(value.get("b64"), str))


def _columns(rows: Any, inputs: tuple[Field, ...]) -> dict[str, Any]:
    """Return the rows of "instances" as a column for each input, with None for any it lacks."""
    if type(rows) not in (list, np.ndarray) or not len(rows):
        raise InputError(f'"instances" is a list with at least one row, not {quote(rows)}')
    if not _is_named(first := rows[0]):
        if not isinstance(first, list | np.ndarray) and sum(x.required for x in inputs) > 1:
            wanted = listing(field.name for field in inputs)
            raise InputError(f"instance 0: expected the inputs {wanted}, got {quote(first)}")
        return {"": rows}
    if takes_objects(inputs) and not holds_objects(first, inputs[0].name):
        return {"": rows}
    optional = {field.name for field in inputs if field.nullable and not field.required}
    for at, row in enumerate(rows):
        # Only optional inputs may be in one of the two rows and not in the other.
        if not _is_named(row) or (row.keys() != first.keys() and (row.keys() ^ first) - optional):
            raise InputError(f"instance {at}: expected the keys {listing(first)}, got {quote(row)}")
    names = dict.fromkeys(chain.from_iterable(rows)) if optional else first
    return {name: [row.get(name) for row in rows] for name in names}


def _strict_array(value: Any, kind: TensorType | None, fill: object) -> Array:
    """Convert a value by TF Serving's rules, which are stricter than those of /predict."""
    if type(value) is np.ndarray:
        return value
    if kind is None:
        return inferred_array(value)
    if kind.dtype is ANY:
        return _untyped_array(value, kind)
    if fill is KEEP_MISSING:  # pandas writes whole numbers as 31.0 if their column has a gap
        return to_array(value, BYTES if kind.name == "string" else kind.dtype, fill)
    if kind.dtype.kind not in _ACCEPTED:
        raise ConversionError(f"{kind.name} has no JSON form; use gRPC")
    shape, cells, kinds = flatten(value)
    accepted, words = _ACCEPTED[kind.dtype.kind]
    accepted = accepted if fill is None else accepted | {type(None)}
    if not kinds <= accepted:
        at = next(at for at, cell in enumerate(cells) if type(cell) not in accepted)
        index = tuple(map(int, np.unravel_index(at, shape)))
        raise ConversionError(f"expected {words} ({kind.name}), got {quote(cells[at])}", index)
    return to_array(cells, BYTES if kind.name == "string" else kind.dtype, fill).reshape(shape)


def _untyped_array(value: Any, kind: TensorType) -> Array:
    """Return the cells for an untyped input. [N, 1] becomes [N], and {"b64": ...} is decoded."""
    if kind.name != Untyped.LIST and type(value) is list:
        value = without_inner_axis(value) if is_column(kind) else value
        if value and type(value[0]) is dict and not _is_named(value[0]):
            return decode_strings(to_array(value, BYTES, KEEP_MISSING), kind)
    return to_array(value, ANY, KEEP_MISSING)


def _json(name: str, array: Array) -> object:
    return text_or_base64(name, array).tolist() if array.dtype == object else exact_numbers(array)


def _rows(tensors: list[Tensor], count: int) -> object:
    """Return the predictions for `count` instances, or raise InputError if they may be mixed up."""
    # An output with no axis of that length cannot be mistaken for a row for each instance. It is
    # written along its first axis, as TF Serving does.
    for each in tensors:
        if each.lacks_rows and count in each.array.shape:
            raise no_rows_error(each.name, each.array, count, _SEND_INPUTS)
    counts = {each.array.shape[:1] for each in tensors}
    if len(counts) != 1 or () in counts:
        shapes = quote({each.name: list(each.array.shape) for each in tensors})
        raise InputError(f"the outputs {shapes} have no first axis in common; {_SEND_INPUTS}")
    if len(tensors) == 1:
        return _json(tensors[0].name, tensors[0].array)
    rows = range(len(tensors[0].array))
    return [{each.name: _json(each.name, each.array[at, ...]) for each in tensors} for at in rows]
