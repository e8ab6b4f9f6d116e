"""Runs one operation of a Seldon class: from a request, through its hooks, to a reply.

A raw hook, such as `predict_raw`, takes and returns a whole message. It is tried first. A plain
hook, such as `predict`, takes the message's value and returns a value.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec import Struct

from cortex.compat.seldon.hooks import ABSENT, CustomMetrics, Hooks
from cortex.compat.seldon.messages import (
    AGGREGATE,
    EXACT_DOUBLES,
    FEEDBACK,
    HEALTH,
    ROUTE,
    TRANSFORMS,
    Feedback,
    RawMessage,
    SeldonBody,
    SeldonMessage,
    array_message,
    default_names,
    exact_array,
    is_protobuf,
    merged_meta,
    value_message,
)
from cortex.compat.seldon.seldon_core import SeldonResponse, is_a
from cortex.compat.seldon.settings import SeldonSettings
from cortex.config.spec import ApiSpec
from cortex.core.context import PREDICT, Body, Native, RequestContext
from cortex.lib.errors import InputError, TooLarge, UnknownOperation, UnwritableResult
from cortex.lib.metrics.client import MetricsClient
from cortex.lib.tensor.arrays import ConversionError
from cortex.lib.tensor.binding import TensorBody
from cortex.lib.tensor.signature import Array
from cortex.lib.wording import listing, quote
from cortex.models.context import ModelContext, current_context

_RAW_SUFFIXES = {"rest": ("_rest", "_raw"), "grpc": ("_grpc", "_raw"), "flatbuffers": ()}
_NO_IMAGE = "NOT_IMPLEMENTED:NOT_IMPLEMENTED"  # what Seldon puts in requestPath
_NUMBER_WIDTH = 32  # the characters that NumPy allows for a number in an array of text


class _PlainCall(Struct):
    """Holds the arguments of a plain hook, and what its reply takes from the request."""

    arguments: tuple[Any, ...]
    request: SeldonMessage  # whose form and id the reply has
    merged: list[SeldonMessage]  # whose `meta` the reply carries on


class Operation:
    """Handles the requests for one operation of a class, such as predict or route."""

    def __init__(self, name: str, hooks: Hooks, client: MetricsClient, spec: ApiSpec) -> None:
        settings = spec.predictor.convention
        assert isinstance(settings, SeldonSettings)
        self._name = name
        self._settings = settings
        self._max_elements = spec.limits.max_tensor_elements
        self._metrics = CustomMetrics(client, settings, name)
        self._raw_hooks = {
            transport: {x: hooks.get(name + x) for x in suffixes if hooks.has(name + x)}
            for transport, suffixes in _RAW_SUFFIXES.items()
        }
        self._plain_hook = hooks.get(name)
        self._tags_hook, self._metrics_hook = hooks.get("tags"), hooks.get("metrics")
        returns_features = settings.is_old and name == "transform_input"
        self._names_hook = hooks.names("feature_names" if returns_features else "class_names")

    def prepare(self, context: RequestContext) -> tuple[SeldonBody | None, _PlainCall | None]:
        """Return a request's body, and the call of the plain hook that it asks for.

        The body is None for another protocol's request. The call is None if a raw hook may take
        the request, which then need not be a valid message.
        """
        body = context.body
        if not isinstance(body, SeldonBody):
            return None, self._plain_call(_as_message(body), context)
        if self._raw_hooks[body.transport] and self._name != FEEDBACK:
            context.show("payload", body.value)
            return body, None
        return body, self._plain_call(body.parse(), context)

    def run(self, item: tuple[SeldonBody | None, _PlainCall | None]) -> Any:
        """Call the hooks. Return a message, or for another protocol the plain hook's value."""
        body, call = item
        if call and self._name == FEEDBACK:
            self._metrics.record_reward(call.arguments[2])
        if body and (raw := self._call_raw_hooks(body)):
            return Native(raw)
        if call is None:
            assert body is not None
            call = self._plain_call(body.parse(), current_context())
        if (result := self._plain_hook(*call.arguments)) is ABSENT:
            result = self._default_result(call, body)
        if self._settings.is_old and self._name == FEEDBACK:
            return Native(SeldonMessage())
        response = result if is_a(result, SeldonResponse) else SeldonResponse(result)
        metrics = self._metrics.record(response.metrics) if response.metrics else []
        if (class_metrics := self._metrics_hook()) is not ABSENT:
            metrics = self._metrics.record(class_metrics) + metrics
        if body is None:
            return response.data
        reply = self._reply(response.data, call.request, body.transport)
        reply.meta = self._meta(call, response.tags, metrics)
        return Native(reply, response.data)

    def _call_raw_hooks(self, body: SeldonBody) -> RawMessage | None:
        """Return the reply of the first raw hook that is implemented, if any is."""
        for suffix, hook in self._raw_hooks[body.transport].items():
            if self._name == HEALTH:
                result = hook()
            elif body.transport == "rest" and (self._name, suffix) != (FEEDBACK, "_raw"):
                result = hook(body.value)
            else:
                from cortex.compat.seldon.grpc import request_for_hook  # loads protobuf

                result = hook(request_for_hook(body, self._name))
            if result is ABSENT:
                continue
            if result is None and self._name == FEEDBACK:
                return RawMessage({})
            is_proto = is_protobuf(result)
            if body.transport == "grpc" and not (is_proto or isinstance(result, Mapping)):
                kind = type(result).__name__
                raise UnwritableResult(f"{self._name}{suffix} gave a {kind}, not a message")
            if suffix == "_raw":
                result = self._record_proto(result) if is_proto else self._record_json(result)
            return RawMessage(result, _http_status(result) if self._name == PREDICT else 200)
        return None

    def _record_json(self, result: Any) -> Any:
        """Record the metrics in a raw hook's JSON, and return it as the caller is to get it."""
        meta = result.get("meta") if isinstance(result, Mapping) else None
        if not isinstance(meta, Mapping) or not (metrics := meta.get("metrics")):
            return result
        if isinstance(metrics, list):  # protobuf's JSON leaves out a field that has its default
            defaults = {"type": "COUNTER", "value": 0}
            metrics = [defaults | x if isinstance(x, dict) else x for x in metrics]
        meta = {**meta, "metrics": self._metrics.record(metrics)}
        if not meta["metrics"]:
            del meta["metrics"]
        return {**result, "meta": meta}

    def _record_proto(self, result: Any) -> Any:
        """Record the metrics in a raw hook's protobuf, and return it as the caller is to get it."""
        if metrics := getattr(getattr(result, "meta", None), "metrics", None):
            listed = [
                {"key": x.key, "type": x.MetricType.Name(x.type), "value": x.value, "tags": x.tags}
                for x in metrics
            ]
            if not self._metrics.record(listed):
                del metrics[:]
        return result

    def _plain_call(self, given: Any, context: ModelContext) -> _PlainCall:
        """Return the plain hook's call for a Feedback, a list of messages, or one message."""
        if isinstance(given, Feedback):
            messages = [given.request, given.truth]
            _use_numpy_text(messages, self._max_elements)
            value, truth = (_feedback_array(x, not self._settings.is_old) for x in messages)
            names = self._names(given.request)
            routing = given.routing.get(self._settings.unit or "0")
            call = _PlainCall((value, names, given.reward, truth, routing), given.request, [])
        elif isinstance(given, list):
            _use_numpy_text(given, self._max_elements)
            arguments = [x.value for x in given], list(map(self._names, given))
            call = _PlainCall(arguments, given[0], given)
        elif self._name == HEALTH:
            call = _PlainCall((), given, [])
        else:
            _use_numpy_text([given], self._max_elements)
            merged = [] if self._name == ROUTE else [given]
            call = _PlainCall((given.value, self._names(given), given.meta), given, merged)
        context.show("payload", call.arguments)
        return call

    def _names(self, message: SeldonMessage) -> list[str] | None:
        return message.names if self._settings.is_old else message.names or []

    def _default_result(self, call: _PlainCall, body: SeldonBody | None) -> Any:
        """Return what Seldon answered for a class without the plain hook."""
        if body is None or body.transport == "flatbuffers":
            raise UnknownOperation(
                "the class has no plain predict, and its other hooks take only Seldon's messages, "
                "over REST or gRPC"
            )
        if self._name in (ROUTE, AGGREGATE):
            raise InputError(f"the class has no {self._name} method")
        if self._name in TRANSFORMS:
            return call.request.value
        return "healthy" if self._name == HEALTH else []

    def _reply(self, value: Any, request: SeldonMessage, transport: str) -> SeldonMessage:
        """Return the message for a plain hook's result, with no `meta` yet."""
        is_old = self._settings.is_old
        if self._name == ROUTE:
            if not isinstance(value, int | np.integer if is_old else int):
                raise InputError(f"route must return an int, and it returned {_shown(value)}")
            value = [[int(value)]]
        elif self._name == FEEDBACK and value is None:
            value = []
        if is_old and self._name != HEALTH:
            return self._old_reply(value, request, transport)
        if reply := value_message(value):
            return reply
        # Only Seldon 0.2 had FlatBuffers, and it took a single number for an array.
        if not isinstance(value, np.ndarray | list) and transport != "flatbuffers":
            raise InputError(
                f"{self._name} must return an array, a list, a dict, text or bytes, "
                f"and it returned {_shown(value)}"
            )
        return self._with_class_names(array_message(value, request))

    def _old_reply(self, value: Any, request: SeldonMessage, transport: str) -> SeldonMessage:
        """Return a reply by the rules of Seldon 0.2."""
        if not request.has_array and not isinstance(value, np.ndarray) and self._name != ROUTE:
            return SeldonMessage("binData", value)
        reply = array_message(value, request)
        if not request.has_array and transport == "rest":
            reply.form = "ndarray"
        if self._name in TRANSFORMS:
            reply.names = request.names if (names := self._names_hook()) is ABSENT else names
        return self._with_class_names(reply) if self._name in (PREDICT, AGGREGATE) else reply

    def _with_class_names(self, reply: SeldonMessage) -> SeldonMessage:
        if reply.value.ndim > 1:
            names = self._names_hook()
            reply.names = default_names(reply.value) if names is ABSENT else names
        return reply

    def _meta(self, call: _PlainCall, response_tags: Any, metrics: list[Any]) -> dict[str, Any]:
        settings = self._settings
        added: list[dict[str, Any]] = [{"metrics": metrics}]
        for tags in (self._tags_hook(), response_tags):
            if tags is not ABSENT:
                if not isinstance(tags, Mapping | None):
                    raise UnwritableResult(f"tags must be a dict, and they are {_shown(tags)}")
                added.append({"tags": tags})
        if settings.is_old:
            return merged_meta(SeldonMessage(), *added)
        path = {settings.unit: settings.image or _NO_IMAGE} if settings.unit else {}
        incoming = (each.meta for each in call.merged)
        return merged_meta(call.request, {"requestPath": path}, *incoming, *added)


def _http_status(result: Any) -> int:
    """Return the HTTP status that the `status` in a raw hook's JSON asks for."""
    status = result.get("status") if isinstance(result, Mapping) else None
    if not isinstance(status, Mapping):
        return 200
    if isinstance(code := status.get("code"), int) and 200 <= code <= 599:
        return int(code)
    return 500 if code and status.get("status") in (1, "FAILURE") else 200


def _as_message(body: Body) -> SeldonMessage:
    """Convert another protocol's body. Several inputs become the columns of one table."""
    if isinstance(body, TensorBody):
        arrays = body.arrays()
        if len(arrays) == 1:
            return SeldonMessage("ndarray", next(iter(arrays.values())), [])
        return SeldonMessage("ndarray", _table(arrays), list(arrays))
    payload = body.payload()
    if not isinstance(payload, list | np.ndarray):
        return SeldonMessage("jsonData", payload, [])
    try:
        return SeldonMessage("ndarray", exact_array(payload), [])
    except ConversionError as error:
        raise error.in_input("") from None


def _table(arrays: dict[str, Array]) -> Array:
    columns = [np.atleast_1d(each) for each in arrays.values()]
    if len({len(x) for x in columns}) != 1 or any(x.shape[1:] not in ((), (1,)) for x in columns):
        raise InputError(
            "a Seldon class takes one array: send one input, or columns of one length; "
            f"got {listing(arrays)}"
        )
    if len({each.dtype for each in columns}) == 1:
        return np.column_stack(columns)
    return exact_array(np.column_stack([each.astype(object) for each in columns]))


def _use_numpy_text(messages: list[SeldonMessage], limit: int) -> None:
    """Convert arrays with text to NumPy's fixed-width strings, in place, as Seldon did."""
    room = limit
    for message in messages:
        if message.form not in ("ndarray", "tensor") or message.value.dtype != object:
            continue
        cells = message.value.ravel().tolist()
        kinds = set(map(type, cells))
        if str in kinds and kinds <= {str, int, float, bool}:
            width = max(len(x) if type(x) is str else _NUMBER_WIDTH for x in cells)
            if (room := room - width * len(cells)) < 0:
                raise TooLarge(
                    f"with each cell as wide as the widest, the array is over {limit} characters "
                    "(limits.max_tensor_elements); send it as jsonData"
                )
            message.value = np.array(cells).reshape(message.value.shape)


def _feedback_array(message: SeldonMessage, prefers_doubles: bool) -> Array:
    """Return a feedback's array. Seldon 1 read it through protobuf, which made integers floats."""
    array: Array = message.value if message.has_array else np.array([])
    if prefers_doubles and array.dtype.kind == "i" and message.form != "tftensor":
        doubles = array.astype(np.float64)
        return doubles if (np.abs(doubles) < EXACT_DOUBLES).all() else array
    return array


def _shown(value: object) -> str:
    return f"{quote(value)}, of type {type(value).__name__}"
