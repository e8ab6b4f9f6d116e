"""The `X` and `names` of a hook, from Seldon's messages and from other protocols' bodies."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec import Struct

from cortex.compat.seldon.hooks import ABSENT, Hooks, Metrics
from cortex.compat.seldon.messages import (
    AGGREGATE,
    EXACT_DOUBLES,
    FEEDBACK,
    HEALTH,
    ROUTE,
    TRANSFORMS,
    Envelope,
    Feedback,
    Message,
    Transport,
    Whole,
    array_message,
    exact_array,
    made_up_names,
    merged_meta,
    value_message,
)
from cortex.compat.seldon.seldon_core import SeldonResponse, is_a
from cortex.compat.seldon.settings import SeldonSettings
from cortex.core.context import PREDICT, Body, Native, RequestContext
from cortex.lib.errors import InputError, TooLarge, UnknownOperation, UnwritableResult
from cortex.lib.tensor.arrays import ConversionError
from cortex.lib.tensor.declared import TensorBody
from cortex.lib.tensor.signature import Array
from cortex.lib.wording import listing, quote
from cortex.models.context import ModelContext, current_context

_NUMBER_LETTERS = 32  # NumPy leaves room for so many where a number lies among text


def as_message(body: Body) -> Message:
    """Of another protocol. Several inputs are the columns of one table."""
    if isinstance(body, TensorBody):
        arrays = body.arrays()
        if len(arrays) == 1:
            return Message("ndarray", next(iter(arrays.values())), [])
        return Message("ndarray", _table(arrays), list(arrays))
    payload = body.payload()
    if not isinstance(payload, list | np.ndarray):
        return Message("jsonData", payload, [])
    try:
        return Message("ndarray", exact_array(payload), [])
    except ConversionError as misfit:
        raise misfit.in_input("") from None


def widen_text(messages: list[Message], limit: int) -> None:
    """An array with text becomes NumPy's strings, in which each is as wide as the widest."""
    room = limit
    for message in messages:
        if message.form not in ("ndarray", "tensor") or message.value.dtype != object:
            continue
        cells = message.value.ravel().tolist()
        kinds = set(map(type, cells))
        if str in kinds and kinds <= {str, int, float, bool}:
            width = max(len(x) if type(x) is str else _NUMBER_LETTERS for x in cells)
            if (room := room - width * len(cells)) < 0:
                raise TooLarge(
                    f"with each cell as wide as the widest, the array is over {limit} characters "
                    "(limits.max_tensor_elements); send it as jsonData"
                )
            message.value = np.array(cells).reshape(message.value.shape)


def feedback_array(message: Message, as_doubles: bool) -> Array:
    """Seldon 1 read all feedback through protobuf, so whole numbers came as floats."""
    if not message.has_array:
        return np.array([])
    array: Array = message.value
    if as_doubles and array.dtype.kind == "i" and message.form != "tftensor":
        doubles = array.astype(np.float64)
        return doubles if (np.abs(doubles) < EXACT_DOUBLES).all() else array
    return array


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


# The hooks that take a whole message, and give one.

_ENDINGS: dict[Transport, tuple[str, ...]] = {
    "rest": ("_rest", "_raw"),
    "grpc": ("_grpc", "_raw"),
    "flatbuffers": (),
}


class WholeHooks:
    """Those of one operation."""

    def __init__(
        self, operation: str, hooks: Hooks, metrics: Metrics, includes_metrics: bool
    ) -> None:
        self._operation = operation
        self._metrics = metrics
        self._includes_metrics = includes_metrics
        self._calls = {
            transport: [(x, hooks.get(operation + x)) for x in endings if hooks.has(operation + x)]
            for transport, endings in _ENDINGS.items()
        }

    def take(self, transport: Transport) -> bool:
        return bool(self._calls[transport])

    def answer(self, envelope: Envelope) -> Whole | None:
        """None leaves it to the plain hook."""
        for ending, call in self._calls[envelope.transport]:
            result = call() if self._operation == HEALTH else call(self._given(envelope, ending))
            if result is ABSENT:
                continue
            if result is None and self._operation == FEEDBACK:
                return Whole({})
            is_built = hasattr(result, "SerializeToString")
            if envelope.transport == "grpc" and not (is_built or isinstance(result, Mapping)):
                kind = type(result).__name__
                raise UnwritableResult(f"{self._operation}{ending} gave a {kind}, not a message")
            if ending == "_raw":
                result = self._built_metrics(result) if is_built else self._json_metrics(result)
            return Whole(result, _status_of(result) if self._operation == PREDICT else 200)
        return None

    def _given(self, envelope: Envelope, ending: str) -> Any:
        given = envelope.whole
        if envelope.transport == "rest" and (self._operation, ending) != (FEEDBACK, "_raw"):
            return given
        from cortex.compat.seldon.proto_codec import from_json, public, request_type

        name = request_type(self._operation)
        given = from_json(name, given) if envelope.transport == "rest" else given
        return public(name).FromString(given.SerializeToString())

    def _json_metrics(self, result: Any) -> Any:
        meta = result.get("meta") if isinstance(result, Mapping) else None
        if not isinstance(meta, Mapping) or not (metrics := meta.get("metrics")):
            return result
        if isinstance(metrics, list):  # protobuf's JSON leaves out a field that has its default
            usual = {"type": "COUNTER", "value": 0}
            metrics = [usual | x if isinstance(x, dict) else x for x in metrics]
        meta = {**meta, "metrics": self._metrics.record(self._operation, metrics)}
        if not self._includes_metrics:
            del meta["metrics"]
        return {**result, "meta": meta}

    def _built_metrics(self, result: Any) -> Any:
        if metrics := getattr(getattr(result, "meta", None), "metrics", None):
            listed = [
                {"key": x.key, "type": x.MetricType.Name(x.type), "value": x.value, "tags": x.tags}
                for x in metrics
            ]
            self._metrics.record(self._operation, listed)
            if not self._includes_metrics:
                del metrics[:]
        return result


def _status_of(result: Any) -> int:
    status = result.get("status") if isinstance(result, Mapping) else None
    if not isinstance(status, Mapping):
        return 200
    if isinstance(code := status.get("code"), int) and 200 <= code <= 599:
        return int(code)
    return 500 if code and status.get("status") in (1, "FAILURE") else 200


# One operation of a class: from a request, through its hooks, to a reply.

_NO_IMAGE = "NOT_IMPLEMENTED:NOT_IMPLEMENTED"  # as Seldon has it in requestPath


class _Asked(Struct):
    arguments: tuple[Any, ...]  # of the plain hook
    first: Message  # whose form and id the reply has
    carried: list[Message]  # whose `meta` the reply takes on


class Operation:
    """One method of a Seldon class, as a request calls it."""

    def __init__(
        self, name: str, hooks: Hooks, metrics: Metrics, settings: SeldonSettings, max_elements: int
    ) -> None:
        self._name = name
        self._metrics = metrics
        self._settings = settings
        self._max_elements = max_elements
        self._whole = WholeHooks(name, hooks, metrics, settings.includes_metrics)
        finders = {FEEDBACK: hooks.feedback, AGGREGATE: hooks.get, HEALTH: hooks.get}
        self._plain = finders.get(name, hooks.with_meta)(name)
        self._own_tags, self._own_metrics = hooks.get("tags"), hooks.get("metrics")
        is_input = settings.is_old and name == "transform_input"
        self._own_names = hooks.names("feature_names" if is_input else "class_names")

    def prepare(self, context: RequestContext) -> tuple[Envelope | None, _Asked | None]:
        body = context.body
        if not isinstance(body, Envelope):
            return None, self._asked(as_message(body), context)
        if self._whole.take(body.transport) and self._name != FEEDBACK:
            context.show("payload", body.whole)
            return body, None
        return body, self._asked(body.open(), context)

    def run(self, read: tuple[Envelope | None, _Asked | None]) -> Any:
        envelope, asked = read
        if asked and self._name == FEEDBACK:
            self._metrics.reward(asked.arguments[2])
        if envelope and (whole := self._whole.answer(envelope)):
            return Native(whole)
        if asked is None:
            assert envelope is not None
            asked = self._asked(envelope.open(), current_context())
        if (result := self._plain(*asked.arguments)) is ABSENT:
            result = self._without_hook(asked, envelope)
        if self._settings.is_old and self._name == FEEDBACK:
            return Native(Message())
        response = result if is_a(result, SeldonResponse) else SeldonResponse(result)
        metrics = self._recorded(response.metrics)
        if envelope is None:
            return response.data
        reply = self._payload(response.data, asked.first, envelope)
        reply.meta = self._meta(asked, response.tags, metrics)
        return Native(reply, response.data)

    def _asked(self, given: Message | list[Message] | Feedback, context: ModelContext) -> _Asked:
        if isinstance(given, Feedback):
            widen_text(messages := [given.request, given.truth], self._max_elements)
            value, truth = (feedback_array(x, not self._settings.is_old) for x in messages)
            routing = given.routing.get(self._settings.unit or "0")
            names = self._names(given.request)
            asked = _Asked((value, names, given.reward, truth, routing), given.request, [])
        elif isinstance(given, list):
            widen_text(given, self._max_elements)
            arguments = [x.value for x in given], list(map(self._names, given))
            asked = _Asked(arguments, given[0], given)
        elif self._name == HEALTH:
            asked = _Asked((), given, [])
        else:
            widen_text([given], self._max_elements)
            carried = [] if self._name == ROUTE else [given]
            asked = _Asked((given.value, self._names(given), given.meta), given, carried)
        context.show("payload", asked.arguments)
        return asked

    def _names(self, message: Message) -> list[str] | None:
        return message.names if self._settings.is_old else message.names or []

    def _without_hook(self, asked: _Asked, envelope: Envelope | None) -> Any:
        if envelope is None or envelope.transport == "flatbuffers":
            raise UnknownOperation(
                "the class has no plain predict, and its other hooks take only Seldon's messages, "
                "over REST or gRPC"
            )
        if self._name in (ROUTE, AGGREGATE):
            raise InputError(f"the class has no {self._name} method")
        if self._name in TRANSFORMS:
            return asked.first.value
        return "healthy" if self._name == HEALTH else []

    def _recorded(self, of_response: Any) -> list[dict[str, Any]]:
        metrics = self._metrics.record(self._name, of_response) if of_response else []
        if (own := self._own_metrics()) is not ABSENT:
            metrics = self._metrics.record(self._name, own) + metrics
        return metrics if self._settings.includes_metrics else []

    def _payload(self, value: Any, asked: Message, envelope: Envelope) -> Message:
        is_old = self._settings.is_old
        if self._name == ROUTE:
            if not isinstance(value, int | np.integer if is_old else int):
                raise InputError(f"route must return an int, and it returned {_shown(value)}")
            value = [[int(value)]]
        elif self._name == FEEDBACK and value is None:
            value = []
        if is_old and self._name != HEALTH:
            return self._old_payload(value, asked, envelope)
        if reply := value_message(value):
            return reply
        # FlatBuffers has only the old server's rules, by which a bare number is an array.
        if not isinstance(value, np.ndarray | list) and envelope.transport != "flatbuffers":
            raise InputError(
                f"{self._name} must return an array, a list, a dict, text or bytes, "
                f"and it returned {_shown(value)}"
            )
        return self._with_class_names(array_message(value, asked))

    def _old_payload(self, value: Any, asked: Message, envelope: Envelope) -> Message:
        if not asked.has_array and not isinstance(value, np.ndarray) and self._name != ROUTE:
            return Message("binData", value)
        reply = array_message(value, asked)
        if not asked.has_array and envelope.transport == "rest":
            reply.form = "ndarray"
        if self._name in TRANSFORMS:
            reply.names = asked.names if (names := self._own_names()) is ABSENT else names
        return self._with_class_names(reply) if self._name in (PREDICT, AGGREGATE) else reply

    def _with_class_names(self, reply: Message) -> Message:
        if reply.value.ndim > 1:
            names = self._own_names()
            reply.names = made_up_names(reply.value) if names is ABSENT else names
        return reply

    def _meta(self, asked: _Asked, of_response: Any, metrics: list[Any]) -> dict[str, Any]:
        settings, tags = self._settings, self._own_tags()
        own = [{"tags": _tags(None if tags is ABSENT else tags)}]
        own.append({"tags": _tags(of_response), "metrics": metrics})
        if settings.is_old:
            return merged_meta(Message(), own)
        path = {settings.unit: settings.image or _NO_IMAGE} if settings.unit else {}
        carried = (each.meta for each in asked.carried)
        return merged_meta(asked.first, [{"requestPath": path}, *carried, *own])


def _tags(tags: Any) -> Any:
    if not isinstance(tags, Mapping | None):
        raise UnwritableResult(f"tags must be a dict, and they are {_shown(tags)}")
    return tags


def _shown(value: object) -> str:
    return f"{quote(value)}, of type {type(value).__name__}"
