"""Adapts a TaskAPI's class. Its one call is a prediction whose payload is the config."""

from collections.abc import Mapping
from typing import Any

from cortex.config.spec import CodeSpec
from cortex.core.predictor.base import Handler
from cortex.core.predictor.calling import OnThread, guarded, set_up
from cortex.core.predictor.cortex_class import declared_arguments
from cortex.lib.errors import UserCodeError
from cortex.lib.wording import listing, quote


class TaskClass:
    def __init__(
        self, names: Mapping[str, Any], code: CodeSpec, offered: Mapping[str, object]
    ) -> None:
        name = code.class_name or "Task"
        if not isinstance(cls := names.get(name), type):
            classes = listing(key for key, value in names.items() if isinstance(value, type))
            raise UserCodeError(f"{code.path} has no class {quote(name)}; its classes: {classes}")
        self._class, self._place = cls, f"{code.path}: {name}"
        if not any("__call__" in vars(each) for each in cls.__mro__):
            raise UserCodeError(f"{self._place} cannot be called; add `def __call__(self, config)`")
        wanted = declared_arguments(cls, offered, f"{self._place}.__init__")
        self._arguments = {each: offered[each] for each in wanted}

    def build(self, on_thread: OnThread) -> Handler:
        place = f"{self._place}.__call__"
        task = set_up(lambda: self._class(**self._arguments), f"{self._place}()", on_thread)
        takes, call = declared_arguments(task, ["config"], place), guarded(task, place)
        return Handler(
            lambda context: context.body.payload(),
            lambda config: call(**dict.fromkeys(takes, config)),
        )
