"""MLServer's metrics of each model, and those of `mlserver.register`, for `/metrics`."""

from collections.abc import Iterator
from contextlib import contextmanager

from mlserver.metrics import REGISTRY as MODELS_OWN
from prometheus_client import REGISTRY, Counter, Summary

_LABELS = ("model", "version")
_SUCCESSES = Counter("model_infer_request_success", "Calls that a model answered.", _LABELS)
_FAILURES = Counter("model_infer_request_failure", "Calls in which a model failed.", _LABELS)
_SECONDS = Summary("model_infer_request_duration", "Seconds that a model's calls took.", _LABELS)
REGISTRY.register(MODELS_OWN)


class Meter:
    def __init__(self, name: str, version: str | None) -> None:
        labels = name, version or ""
        self._successes, self._failures = _SUCCESSES.labels(*labels), _FAILURES.labels(*labels)
        self._seconds = _SECONDS.labels(*labels)

    @contextmanager
    def call(self) -> Iterator[None]:
        with self._seconds.time(), self._failures.count_exceptions():
            yield
        self._successes.inc()
