"""The hooks that take a whole message, and give one."""

from collections.abc import Mapping
from typing import Any

from cortex.core.predictor.seldon.hooks import ABSENT, Hooks
from cortex.core.predictor.seldon.metrics import Metrics
from cortex.lib.call import PREDICT
from cortex.lib.errors import UnwritableResult
from cortex.lib.wire.seldon import FEEDBACK, HEALTH, Envelope, Transport, Whole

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
            return Whole(result, _status(result) if self._operation == PREDICT else 200)
        return None

    def _given(self, envelope: Envelope, ending: str) -> Any:
        given = envelope.whole
        if envelope.transport == "rest" and (self._operation, ending) != (FEEDBACK, "_raw"):
            return given
        from cortex.core.predictor.seldon.public_messages import public
        from cortex.lib.wire.seldon_proto import from_json, request_type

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


def _status(result: Any) -> int:
    status = result.get("status") if isinstance(result, Mapping) else None
    if not isinstance(status, Mapping):
        return 200
    if isinstance(code := status.get("code"), int) and 200 <= code <= 599:
        return int(code)
    return 500 if code and status.get("status") in (1, "FAILURE") else 200
