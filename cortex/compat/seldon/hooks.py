"""Calls the methods of a Seldon class, and handles the exceptions and metrics that they give.

A hook is a method that Seldon's server calls by name, such as `predict` or `tags`.
"""

import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

from cortex.compat.seldon.messages import (
    FEEDBACK,
    HEALTH,
    MAX_ERROR_TEXT,
    ROUTE,
    TRANSFORMS,
    SeldonError,
)
from cortex.compat.seldon.seldon_core import (
    METRIC_TYPES,
    USER_MODEL,
    SeldonMicroserviceException,
    SeldonNotImplementedError,
    is_a,
)
from cortex.compat.seldon.settings import SeldonSettings
from cortex.core.context import PREDICT, RawResponse
from cortex.core.predictor.base import guarded
from cortex.lib.errors import HTTPError, PredictorError
from cortex.lib.log import logger
from cortex.lib.metrics.client import MetricsClient
from cortex.lib.wording import quote

ABSENT: Any = object()  # the result of a hook that is missing, or says that it is not implemented
MAX_METRICS = 1000  # in one list

Hook = Callable[..., Any]

# Seldon's `method` label, where it is not the operation's name.
_METHOD_LABELS = {
    FEEDBACK: "feedback",
    "transform_input": "inputtransform",
    "transform_output": "outputtransform",
    ROUTE: "router",
    HEALTH: "health",
}


class Hooks:
    """Finds an instance's hooks, and wraps each so that it raises only HTTPError."""

    def __init__(self, instance: object, path: str, is_old: bool) -> None:
        self._instance = instance
        self._path = path
        self._is_old = is_old
        handlers = getattr(instance, "model_error_handler", None)
        self._error_app: Any = None if handlers is None else _error_app(handlers)

    def has(self, name: str) -> bool:
        """Tell whether the instance has a hook."""
        return self._method(name) is not None

    def get(self, name: str) -> Hook:
        """Return a hook, or a function that returns ABSENT.

        `send_feedback` takes the value, its names, the reward, the truth and the routing.
        `predict`, `route` and the transforms take the value, its names and `meta`.
        """
        if (method := self._method(name)) is None:
            return lambda *arguments: ABSENT
        if name == FEEDBACK:
            method = _feedback_hook(method)
        elif name in (PREDICT, ROUTE, *TRANSFORMS):
            method = _with_optional(method, "meta", after=2, is_passed=not self._is_old)
        return self._guard(name, method)

    def names(self, name: str) -> Hook:
        """Return a reader of `class_names` or `feature_names`, a method or else an attribute."""

        def read() -> Any:
            value = getattr(self._instance, name, None)
            value = value() if callable(value) else value
            return ABSENT if value is None else list(value)

        return self._guard(name, read)

    def _method(self, name: str) -> Hook | None:
        method = getattr(self._instance, name, None)
        is_inherited_stub = getattr(method, "__module__", None) == USER_MODEL
        return method if callable(method) and not is_inherited_stub else None

    def _guard(self, name: str, function: Hook) -> Hook:
        safe = guarded(function, f"{self._path}: {name}")

        def call(*arguments: Any) -> Any:
            try:
                return safe(*arguments)
            except PredictorError as error:
                if is_a(error.cause, SeldonNotImplementedError):
                    return ABSENT
                raise self._translate(error) from None

        return call

    def _translate(self, error: PredictorError) -> HTTPError:
        cause: Any = error.cause
        may_be_handled = self._error_app and isinstance(cause, Exception)
        if may_be_handled and (response := guarded(self._handle, "model_error_handler")(cause)):
            text = response.body[:MAX_ERROR_TEXT].decode(errors="replace").strip()  # for gRPC
            return SeldonError(response.status, text, response=response)
        if not is_a(cause, SeldonMicroserviceException):
            return error
        message, reason = getattr(cause, "message", cause), str(getattr(cause, "reason", ""))
        return SeldonError(400 if self._is_old else cause.status_code, message, reason)

    def _handle(self, error: Exception) -> RawResponse | None:
        """Return the response of the class's handler for an error, or None if it has none."""
        with self._error_app.test_request_context(), suppress(_NoHandler):
            response = self._error_app.make_response(self._error_app.handle_user_exception(error))
            headers = [(name.lower(), value) for name, value in response.headers]
            return RawResponse(response.status_code, headers, response.get_data())
        return None


class _NoHandler(Exception):
    """Says that `model_error_handler` has no handler for an exception."""


def _error_app(handlers: Any) -> Any:
    """Return a Flask app that serves only to look up the error handlers of a flask.Blueprint."""

    def decline(error: Exception) -> None:
        raise _NoHandler

    app = sys.modules["flask"].Flask("seldon", static_folder=None)  # the class has imported it
    app.register_blueprint(handlers)
    if any(app.url_map.iter_rules()):
        logger.warning("the routes of model_error_handler are not served; its handlers are used")
    # As under Seldon, a class's handler for Exception or for Seldon's own exception is not used.
    app.register_error_handler(Exception, decline)
    if module := sys.modules.get("seldon_core.flask_utils"):
        app.register_error_handler(module.SeldonMicroserviceException, decline)
    return app


def _parameters(function: Hook) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):  # it is not written in Python
        return {}


def _feedback_hook(method: Hook) -> Hook:
    """Adapt `send_feedback`, whose `routing` is the third argument in Seldon 0.2 and last in 1."""
    if list(_parameters(method))[2:3] != ["routing"]:
        return _with_optional(method, "routing", after=4)

    def call(value: Any, names: Any, reward: float, truth: Any, routing: Any) -> Any:
        return method(value, names, routing, reward, truth)

    return call


def _with_optional(function: Hook, keyword: str, *, after: int, is_passed: bool = True) -> Hook:
    """Wrap a hook, to pass `after` arguments, and the next as `keyword` if the hook takes that."""
    parameters = _parameters(function)
    is_named = keyword in list(parameters)[after:]
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())

    def call(*arguments: Any) -> Any:
        if is_passed and (is_named or takes_any):
            try:
                return function(*arguments[:after], **{keyword: arguments[after]})
            except TypeError as error:
                # A decorator's **kwargs may hide a function that refuses the keyword. That
                # function has not begun to run, so it is safe to call it again.
                if is_named or f"unexpected keyword argument '{keyword}'" not in str(error):
                    raise
        return function(*arguments[:after])

    return call


class CustomMetrics:
    """Checks the metrics that a class reports for one operation, and records them."""

    def __init__(self, client: MetricsClient, settings: SeldonSettings, operation: str) -> None:
        self._client = client
        self._settings = settings
        self._method_tag = {"method": _METHOD_LABELS.get(operation, operation)}

    def record(self, metrics: Any) -> list[dict[str, Any]]:
        """Record a list of metrics, and return those that the reply shows. Raises SeldonError."""
        try:
            _check_metrics(metrics)
            recorded = list(map(self._record, metrics))
        except (ValueError, OverflowError) as error:
            status = 400 if self._settings.is_old else 500
            raise SeldonError(status, str(error), "MICROSERVICE_BAD_METRIC") from None
        return recorded if self._settings.includes_metrics else []

    def record_reward(self, reward: float) -> None:
        """Count a feedback and its reward."""
        if reward:
            tags = {**self._method_tag, **self._settings.labels}
            self._client.increment("seldon_api_model_feedback", 1, tags)
            self._client.increment("seldon_api_model_feedback_reward", reward, tags)

    def _record(self, metric: Mapping[str, Any]) -> dict[str, Any]:
        key, kind, value = metric["key"], metric["type"], metric["value"]
        own = {str(name): str(text) for name, text in (metric.get("tags") or {}).items()}
        tags = {**own, **self._method_tag, **self._settings.labels}
        if kind == "COUNTER":
            self._client.increment(key, value, tags)
        elif kind == "GAUGE":
            self._client.gauge(key, value, tags)
        else:  # a timer, in milliseconds
            self._client.histogram(key, float(value) / 1000, tags)
        if "tags" not in metric:
            return dict(metric)
        return {**metric, "tags": own if self._settings.is_old else own | self._method_tag}


def _check_metrics(metrics: Any) -> None:
    if not isinstance(metrics, list | tuple) or len(metrics) > MAX_METRICS:
        raise ValueError(f"expected a list of at most {MAX_METRICS} metrics, got {quote(metrics)}")
    for each in metrics:
        if not _is_metric(each):
            raise ValueError(
                'expected a metric with a "key", a number as its "value", and the "type" '
                f"COUNTER, GAUGE or TIMER, got {quote(each)}"
            )


def _is_metric(given: object) -> bool:
    if not isinstance(given, Mapping):
        return False
    kind, value = given.get("type"), given.get("value")
    return (
        isinstance(given.get("key"), str)
        and (isinstance(kind, str) and kind in METRIC_TYPES)
        and (isinstance(value, Real) or getattr(value, "shape", None) == ())
        and isinstance(given.get("tags") or {}, Mapping)
    )
