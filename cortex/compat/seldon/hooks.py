"""What an exception of the class's becomes."""

import inspect
import sys
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from cortex.compat.seldon.messages import AGGREGATE, FEEDBACK, HEALTH, ROUTE, SeldonError
from cortex.compat.seldon.seldon_core import (
    HOME,
    KINDS,
    SeldonMicroserviceException,
    SeldonNotImplementedError,
    is_a,
)
from cortex.compat.seldon.settings import SeldonSettings
from cortex.core.context import PREDICT, RawResponse
from cortex.core.predictor.calling import guarded
from cortex.lib.errors import HTTPError, PredictorError
from cortex.lib.log import logger
from cortex.lib.metrics.client import MetricsClient
from cortex.lib.wording import quote

_MAX_TEXT = 2000


class _Unhandled(Exception):
    pass


class Failures:
    def __init__(self, blueprint: Any, is_old: bool) -> None:
        self._is_old = is_old
        self._app: Any = None if blueprint is None else _app_with(blueprint)

    def translate(self, error: PredictorError) -> HTTPError:
        cause: Any = error.cause
        if self._app and (response := guarded(self._handle, "model_error_handler")(cause)):
            text = response.body[:_MAX_TEXT].decode(errors="replace").strip()
            return SeldonError(response.status, text, response=response)
        if not is_a(cause, SeldonMicroserviceException):
            return error
        status = 400 if self._is_old else cause.status_code
        return SeldonError(
            status, getattr(cause, "message", cause), str(getattr(cause, "reason", ""))
        )

    def _handle(self, error: BaseException) -> RawResponse | None:
        if not isinstance(error, Exception):
            return None
        with self._app.test_request_context():
            try:
                response = self._app.make_response(self._app.handle_user_exception(error))
            except _Unhandled:
                return None
            headers = [(name.lower(), value) for name, value in response.headers]
            return RawResponse(response.status_code, headers, response.get_data())


def _app_with(blueprint: Any) -> Any:
    """It only finds handlers. As under Seldon, those for these two classes are not the user's."""
    app = sys.modules["flask"].Flask("seldon", static_folder=None)
    app.register_blueprint(blueprint)
    if any(app.url_map.iter_rules()):
        logger.warning("the routes of model_error_handler are not served; its handlers are used")
    theirs = getattr(
        sys.modules.get("seldon_core.flask_utils"), "SeldonMicroserviceException", None
    )
    for kind in filter(None, (Exception, theirs)):
        app.register_error_handler(kind, _decline)
    return app


def _decline(error: Exception) -> None:
    raise _Unhandled


# Finds an instance's hooks, and how each takes its arguments.

ABSENT: Any = object()  # the result of a hook that is not there, or says that it is not

Call = Callable[..., Any]


class Hooks:
    """What they give raises only HTTPError."""

    def __init__(self, instance: object, path: str, failures: Failures, is_old: bool) -> None:
        self._instance = instance
        self._path = path
        self._failures = failures
        self._is_old = is_old

    def has(self, name: str) -> bool:
        return self._function(name) is not None

    def get(self, name: str) -> Call:
        function = self._function(name)
        return self._guarded(name, function) if function else _absent

    def names(self, name: str) -> Call:
        """`class_names` or `feature_names`: a method, or an attribute that may be set later."""

        def read() -> Any:
            if (value := getattr(self._instance, name, None)) is None:
                return ABSENT
            value = value() if callable(value) else value
            return ABSENT if value is None else list(value)

        return self._guarded(name, read)

    def with_meta(self, name: str) -> Call:
        """It takes the value, the names and `meta`."""
        if (function := self._function(name)) is None:
            return _absent
        return self._guarded(name, _offering(function, "meta", 2, not self._is_old))

    def feedback(self, name: str) -> Call:
        """It takes the value, the names, the reward, the truth and the routing."""
        if (function := self._function(name)) is None:
            return _absent
        if list(_parameters(function))[2:3] == ["routing"]:  # an old router's order
            return self._guarded(name, lambda *given: function(*given[:2], given[4], *given[2:4]))
        return self._guarded(name, _offering(function, "routing", 4, True))

    def _function(self, name: str) -> Call | None:
        function = getattr(self._instance, name, None)
        is_stub = getattr(function, "__module__", None) == HOME
        return function if callable(function) and not is_stub else None

    def _guarded(self, name: str, function: Call) -> Call:
        safe = guarded(function, f"{self._path}: {name}")

        def call(*arguments: Any) -> Any:
            try:
                return safe(*arguments)
            except PredictorError as error:
                if is_a(error.cause, SeldonNotImplementedError):
                    return ABSENT
                raise self._failures.translate(error) from None

        return call


def _absent(*arguments: Any) -> Any:
    return ABSENT


def _parameters(function: Call) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):  # it is not written in Python
        return {}


def _offering(function: Call, keyword: str, count: int, is_offered: bool) -> Call:
    """The argument after the first `count` goes by that keyword, if the function takes it."""
    parameters = _parameters(function)
    is_named = keyword in list(parameters)[count:]
    is_open = any(each.kind is each.VAR_KEYWORD for each in parameters.values())

    def call(*arguments: Any) -> Any:
        if is_offered and (is_named or is_open):
            try:
                return function(*arguments[:count], **{keyword: arguments[count]})
            except TypeError as error:
                # A decorator hides the signature. The function inside it has not begun.
                if is_named or f"unexpected keyword argument '{keyword}'" not in str(error):
                    raise
        return function(*arguments[:count])

    return call


# The metrics that a class reports.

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
