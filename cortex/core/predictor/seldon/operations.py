"""One operation of a class: from a request, through its hooks, to a reply."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec import Struct

from cortex.core.context import RequestContext
from cortex.core.predictor.seldon.arguments import as_message, feedback_array, widen_text
from cortex.core.predictor.seldon.hooks import ABSENT, Hooks
from cortex.core.predictor.seldon.metrics import Metrics
from cortex.core.predictor.seldon.stand_ins import SeldonResponse, is_a
from cortex.core.predictor.seldon.whole import WholeHooks
from cortex.lib.call import PREDICT, Native
from cortex.lib.errors import InputError, UnknownOperation, UnwritableResult
from cortex.lib.spec.seldon.settings import SeldonSettings
from cortex.lib.wire.seldon import (
    AGGREGATE,
    FEEDBACK,
    HEALTH,
    ROUTE,
    TRANSFORMS,
    Envelope,
    Feedback,
    Message,
)
from cortex.lib.wire.seldon_replies import array_message, made_up_names, merged_meta, value_message
from cortex.lib.wording import quote
from cortex.models.context import ModelContext, current_context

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
