"""Finds an instance's hooks, and how each takes its arguments."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from cortex.core.predictor.calling import guarded
from cortex.core.predictor.seldon.failures import Failures
from cortex.core.predictor.seldon.stand_ins import HOME, SeldonNotImplementedError, is_a
from cortex.lib.errors import PredictorError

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
