"""The metrics that a class reports."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from cortex.core.predictor.seldon.stand_ins import KINDS
from cortex.lib.call import PREDICT
from cortex.lib.metrics.client import MetricsClient
from cortex.lib.spec.seldon.settings import SeldonSettings
from cortex.lib.wire.seldon import AGGREGATE, FEEDBACK, HEALTH, ROUTE, SeldonError
from cortex.lib.wording import quote

MAX_METRICS = 1000  # in one list

_METHODS = {
    PREDICT: "predict",
    FEEDBACK: "feedback",
    "transform_input": "inputtransform",
    "transform_output": "outputtransform",
    ROUTE: "router",
    AGGREGATE: "aggregate",
    HEALTH: "health",
}


class Metrics:
    def __init__(self, client: MetricsClient, settings: SeldonSettings) -> None:
        self._client = client
        self._settings = settings

    def record(self, operation: str, metrics: Any) -> list[dict[str, Any]]:
        """Gives them as a reply is to have them. Raises SeldonError."""
        if not isinstance(metrics, list | tuple) or len(metrics) > MAX_METRICS:
            raise self._bad(
                f"expected a list of at most {MAX_METRICS} metrics, got {quote(metrics)}"
            )
        for metric in metrics:
            if not _is_metric(metric):
                raise self._bad(
                    'expected a metric with a "key", a number as its "value", and the "type" '
                    f"COUNTER, GAUGE or TIMER, got {quote(metric)}"
                )
        return [self._record(each, {"method": _METHODS[operation]}) for each in metrics]

    def reward(self, reward: float) -> None:
        if reward:
            tags = {"method": _METHODS[FEEDBACK], **self._settings.labels}
            self._client.increment("seldon_api_model_feedback", 1, tags)
            self._client.increment("seldon_api_model_feedback_reward", reward, tags)

    def _record(self, metric: Mapping[str, Any], method: dict[str, str]) -> dict[str, Any]:
        key, kind, value = metric["key"], metric["type"], metric["value"]
        own = {str(name): str(text) for name, text in (metric.get("tags") or {}).items()}
        tags = {**own, **method, **self._settings.labels}
        try:
            if kind == "COUNTER":
                self._client.increment(key, value, tags)
            elif kind == "GAUGE":
                self._client.gauge(key, value, tags)
            else:
                self._client.histogram(key, float(value) / 1000, tags)
        except (ValueError, OverflowError) as error:
            raise self._bad(str(error)) from None
        if "tags" not in metric:
            return dict(metric)
        return {**metric, "tags": own if self._settings.is_old else own | method}

    def _bad(self, problem: str) -> SeldonError:
        return SeldonError(
            400 if self._settings.is_old else 500, problem, "MICROSERVICE_BAD_METRIC"
        )


def _is_metric(metric: Any) -> bool:
    return (
        isinstance(metric, Mapping)
        and isinstance(metric.get("key"), str)
        and isinstance(metric.get("type"), str)
        and metric["type"] in KINDS
        and (isinstance(value := metric.get("value"), Real) or getattr(value, "shape", None) == ())
        and isinstance(metric.get("tags") or {}, Mapping)
    )
