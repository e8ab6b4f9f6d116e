"""Adapts the plain functions of Cortex 0.9 to 0.11. Arguments go by position."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from cortex.core.context import Handler
from cortex.core.predictor.calling import OnThread, guarded, read_payload, run_constructor
from cortex.lib.client.clients import ModelClient
from cortex.lib.errors import UserCodeError
from cortex.lib.log import logger
from cortex.models.context import current_context


def adapt_handlers(
    names: Mapping[str, Any], path: str, client: ModelClient, metadata: object, label: str
) -> Handler:
    """The payload goes through `pre_inference`, the model and `post_inference`."""
    pre, post = (
        guarded(_positional(names, path, name, form), f"{path}: {name} request handler")
        if name in names
        else None
        for name, form in (
            ("pre_inference", "sample, signature, metadata"),
            ("post_inference", "prediction, signature, metadata"),
        )
    )
    if path and not pre and not post:
        logger.warning("%s defines neither pre_inference nor post_inference", path)
    infer = guarded(client.predict, "inference")

    def run(value: object) -> object:
        show = current_context().show
        if pre:
            value = pre(value, client.handler_signatures()[0], metadata)
            show("pre_inference", value)
        value = infer(value)
        show("inference", value)
        if post:
            value = post(value, client.handler_signatures()[1], metadata)
            show("post_inference", value)
        return value

    return Handler(partial(read_payload, label, None), run)


def adapt_module(
    names: Mapping[str, Any],
    path: str,
    model_path: str | None,
    metadata: object,
    label: str,
    on_thread: OnThread,
) -> Handler:
    """An optional `init`, and `predict`."""
    predict = guarded(_positional(names, path, "predict", "sample, metadata"), f"{path}: predict")
    if "init" in names:
        init = _positional(names, path, "init", "model_path, metadata")
        run_constructor(lambda: init(model_path, metadata), f"{path}: init", on_thread)
    return Handler(partial(read_payload, label, None), lambda sample: predict(sample, metadata))


def _positional(names: Mapping[str, Any], path: str, name: str, form: str) -> Callable[..., Any]:
    """The function, given as many of the arguments in `form` as it takes: 0.9 had fewer."""
    function = names[name]
    if callable(function) and not inspect.iscoroutinefunction(function):
        for count in range(form.count(",") + 1, 0, -1):
            try:
                inspect.signature(function).bind(*range(count))
            except TypeError:
                continue
            return partial(_call_with_first, count, function)
    raise UserCodeError(f"{path}: {name} must be a plain function: `def {name}({form})`")


def _call_with_first(count: int, function: Callable[..., Any], *arguments: object) -> Any:
    return function(*arguments[:count])
