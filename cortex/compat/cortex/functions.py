"""Builds a predictor from the plain functions of Cortex 0.9 to 0.11, called by position."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from cortex.config.models import with_model_dir
from cortex.core.context import PREDICT, Handler
from cortex.core.predictor.base import Predictor, guarded, read_payload, run_constructor
from cortex.core.predictor.source import PredictorSource
from cortex.lib.client.clients import ModelClient
from cortex.lib.errors import UserCodeError
from cortex.lib.log import logger
from cortex.lib.storage.stores import file_or_folder
from cortex.models.context import current_context


def build_predictor(source: PredictorSource) -> Predictor:
    """Return the predictor for a file of request handlers, or one with `init` and `predict`."""
    code = source.spec.predictor.code
    adapt = _adapt_handlers if source.spec.predictor.has_handlers else _adapt_module
    read = partial(read_payload, source.spec.loading.payload_label, None)
    handler = Handler(read, adapt(source, code.path if code else ""))
    return source.log_loaded(replace(source.base, handlers={PREDICT: handler}))


def missing_class_hint(names: Mapping[str, Any], wanted: str) -> str | None:
    """Return advice for a file with no predictor class, if it was written for another release."""
    classes = [name for name, value in names.items() if inspect.isclass(value)]
    if "Handler" in classes:
        return f"Handler is Cortex 0.34's: rename it to {wanted}, and its handle_post to predict"
    if inspect.isfunction(names.get("predict")) and not classes:
        return 'for its function predict, as Cortex 0.11 called it, set compat: "0.11"'
    return None


def _adapt_handlers(source: PredictorSource, path: str) -> Callable[[object], object]:
    """Return the function that runs `pre_inference`, the model and `post_inference` in turn."""
    names, metadata, client = source.names, source.config, source.base.client
    assert isinstance(client, ModelClient)

    def handler(name: str, parameters: str) -> Callable[..., Any] | None:
        if name not in names:
            return None
        return guarded(
            _positional(names, path, name, parameters), f"{path}: {name} request handler"
        )

    pre = handler("pre_inference", "sample, signature, metadata")
    post = handler("post_inference", "prediction, signature, metadata")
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

    return run


def _adapt_module(source: PredictorSource, path: str) -> Callable[[object], object]:
    """Call the optional `init`, and return the function that calls `predict`.

    `init` gets the model's file or folder as it is, with no search for versions.
    """
    spec, names, metadata, model_path = source.spec, source.names, source.config, None
    if (models := spec.predictor.models) and models.named:
        cache = source.options.cache
        url = str(with_model_dir(spec, models, source.options.model_dir).named[0].path)
        model_path = str(file_or_folder(url, cache.fetch_file, cache.fetch_folder))
    predict = guarded(_positional(names, path, "predict", "sample, metadata"), f"{path}: predict")
    if "init" in names:
        init = _positional(names, path, "init", "model_path, metadata")
        run_constructor(lambda: init(model_path, metadata), f"{path}: init", source.on_thread)
    return lambda sample: predict(sample, metadata)


def _positional(
    names: Mapping[str, Any], path: str, name: str, parameters: str
) -> Callable[..., Any]:
    """Return the file's function `name`, wrapped to drop the last arguments if it takes fewer.

    In Cortex 0.9 these functions took fewer than `parameters` lists.
    """
    function = names[name]
    if callable(function) and not inspect.iscoroutinefunction(function):
        for count in range(len(parameters.split(",")), 0, -1):
            with suppress(TypeError):
                inspect.signature(function).bind(*range(count))
                return lambda *arguments, count=count: function(*arguments[:count])
    raise UserCodeError(f"{path}: {name} must be a plain function: `def {name}({parameters})`")
