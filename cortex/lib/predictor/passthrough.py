"""The predictor of a bare model: inputs by name in, outputs by name out."""

import base64
from functools import lru_cache
from typing import Any

import numpy as np

from cortex.lib.call import PREDICT, Request
from cortex.lib.client.base import Client
from cortex.lib.client.run import run_model, using_model
from cortex.lib.context import CallContext
from cortex.lib.errors import InputError, ModelError, SpecError
from cortex.lib.model.catalogue import LATEST, Catalogue, ModelVersion, Runnable
from cortex.lib.model.examples import first_example
from cortex.lib.predictor.base import Hook, Predictor
from cortex.lib.tensor.arrays import BYTES
from cortex.lib.tensor.binding import Feed
from cortex.lib.tensor.example import made_up_request
from cortex.lib.tensor.records import to_records
from cortex.lib.tensor.signature import OpaqueType, Signature, TensorType
from cortex.lib.wording import quote, suggest

Bound = tuple[Request, CallContext, ModelVersion, Feed]


def passthrough(catalogue: Catalogue, client: Client, tracked: str | None) -> Predictor:
    (name,) = catalogue.names
    version = catalogue.find(name)
    _check(version.model.signature, tracked)

    def read(request: Request, context: CallContext) -> Bound:
        return using_model(catalogue, name, LATEST, context, _bind, (request, context))

    def run(bound: Bound) -> object:
        bound[1].used.clear()  # only the version that answers counts
        return using_model(catalogue, name, LATEST, bound[1], _answer, bound)

    @lru_cache(maxsize=1)
    def made_up(signature: Signature) -> object | None:
        return _made_up_example(catalogue.find(name).model)

    def example() -> object | None:
        return given or made_up(catalogue.find(name).model.signature)

    given = version.folder and first_example(version.folder)
    try:
        if given:
            version.model.binder.bind(given)
    except InputError:  # it may be meant for a predictor that lies beside the model
        given = None
    return Predictor(
        {PREDICT: Hook(read, run, inputs=lambda bound: (bound[2], bound[3].values))},
        None,
        name,
        client,
        example,
    )


def _check(signature: Signature, tracked: str | None) -> None:
    for field in (*signature.inputs, *signature.outputs):
        if isinstance(field.type, OpaqueType) and field.required:
            raise ModelError(
                f"{quote(field.name)} is of type {field.type.name}, which has no JSON form; "
                "convert it in the graph, or write a predictor that uses onnx_client.session"
            )
    output_names = [field.name for field in signature.outputs]
    if tracked is not None and tracked not in output_names:
        hint = suggest(tracked, output_names)
        raise SpecError(f"tracker.key: the model has no output {quote(tracked)}; {hint}")


def _bind(version: ModelVersion, call: tuple[Request, CallContext]) -> Bound:
    (request, context), binder = call, version.model.binder
    payload = request.body.tensors(binder.reader)
    if context.debug:
        context.show("payload", payload)
    return request, context, version, binder.bind(payload)


def _answer(version: ModelVersion, bound: Bound) -> object:
    request, context, bound_to, feed = bound
    if version is not bound_to:
        feed = _bind(version, (request, context))[3]
    outputs, values = {}, run_model(version, feed, context)
    for at, field in enumerate(version.model.signature.outputs):
        is_bytes = type(field.type) is TensorType and field.type.dtype is BYTES
        outputs[field.name] = _as_text(field.name, values[at]) if is_bytes else values[at]
    return outputs if feed.records is None else to_records(outputs, feed.records)


def _as_text(name: str, strings: Any) -> Any:
    """As in TF Serving's JSON, what is not text is marked, so that callers can tell."""

    def cell(data: bytes) -> object:
        try:
            if not name.endswith("_bytes"):
                return data.decode()
        except UnicodeDecodeError:
            pass
        return {"b64": base64.b64encode(data).decode()}

    return np.fromiter(map(cell, strings.flat), object, strings.size).reshape(strings.shape)


def _made_up_example(model: Runnable) -> object | None:
    """Made-up text is tried first, since a model may take only the categories that it knows."""
    example = made_up_request(model.signature.inputs)
    if example and any(field.type.name == "string" for field in model.signature.inputs):
        try:
            model.run(model.binder.bind(example).values)
        except Exception:
            return None
    return example
