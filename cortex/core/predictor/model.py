"""Serves a model with no code: it takes the inputs by name, and returns the outputs by name."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np
from msgspec import Struct

from cortex.core.context import PREDICT, UNFINISHED, Handler, RequestContext
from cortex.core.predictor.base import Predictor, PredictorFactory
from cortex.core.predictor.source import PredictorSource
from cortex.lib.client.model import Model
from cortex.lib.client.settings import LATEST, Task
from cortex.lib.errors import InputError, ModelError, SpecError, StartError
from cortex.lib.examples import examples_in, first_example
from cortex.lib.tensor.arrays import BYTES
from cortex.lib.tensor.binding import Feed
from cortex.lib.tensor.inputs import RequestTensors
from cortex.lib.tensor.json_codec import text_or_base64
from cortex.lib.tensor.results import ModelOutputs, to_records
from cortex.lib.tensor.signature import OpaqueType, TensorType, example_request
from cortex.lib.wording import listing, quote, suggest
from cortex.models.context import current_context
from cortex.models.inference import (
    Inputs,
    batch_key,
    run_model,
    run_rows,
    show_outputs,
    split_into_batches,
    using_model,
)
from cortex.models.version import ModelVersion


class ModelInput(Struct):
    """Holds a request's payload, checked and cast for one version."""

    version: ModelVersion
    feed: Feed
    model: Model  # the version's own, or the same under the signature that was asked for
    parts: Sequence[Mapping[str, Any]] = ()  # if the feed is more than one batch
    done: list[list[Any]] = []  # the outputs of the parts that have run


def model_factory(source: PredictorSource) -> PredictorFactory:
    """Return the factory for an API with no code. Of several models, each request chooses one."""
    models, single, base = source.models, source.models.single, source.base

    def prepare(context: RequestContext) -> ModelInput:
        if (name := single or context.chosen_model) is None:
            names = listing(models.names)
            raise InputError(f"the API has the models {names}; choose one with ?model=")
        return using_model(models, name, LATEST, context, _bind, context)

    def run(bound: ModelInput) -> object:
        context = cast(RequestContext, current_context())
        context.used.clear()  # only the version that answers counts
        return using_model(models, bound.version.name, LATEST, context, _run_alone, context)

    examples = WeakKeyDictionary[ModelVersion, object]()

    def example() -> object | None:
        if given := base.example():
            return given
        version = models.of(single).latest() if single else None
        if version and version not in examples:
            examples[version] = _given_example(version) or _made_up_example(version.model)
        return version and examples[version]

    handler = Handler(prepare, run, run_batch=_run_batch, batch_key=_batch_key)
    predictor = Predictor(
        handlers={PREDICT: handler},
        model=single,
        client=base.client,
        example=example,
        has_code=False,
    )
    tracked = source.spec.tracker.key if source.spec.tracker else None
    return PredictorFactory(lambda: predictor, partial(_check_signature, tracked))


def _check_signature(tracked: str | None, version: ModelVersion) -> None:
    """Refuse a version whose inputs or outputs have no JSON form, or lack the tracked key."""
    signature = version.model.signature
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


def _bind(version: ModelVersion, context: RequestContext) -> ModelInput:
    """Read a request's body as the inputs of one version, under the signature that it names."""
    body, model = context.body, version.model
    if context.task and context.task is not model.task:
        does = f"does {model.task.value}" if model.task else "is not a Hugging Face model"
        raise InputError(f"this route is for {context.task.value}, and the model {does}")
    payload = body.tensors(model.binder.reader)
    if type(payload) is RequestTensors:
        if payload.signature and (chosen := model.with_signature(payload.signature)) is not model:
            model, payload = chosen, body.tensors(chosen.binder.reader)
        if type(payload) is RequestTensors and not payload.values:
            model = model.for_tf_examples()  # tf.Examples in which no feature has an input's name
            payload = body.tensors(model.binder.reader)
    if context.debug and type(payload) is not RequestTensors:
        context.show("payload", payload)
    feed = model.binder.bind(payload)
    return ModelInput(version, feed, model, split_into_batches(model, feed.values))


def _batch_key(context: RequestContext, max_size: int) -> tuple[Hashable | None, int]:
    bound: ModelInput = context.item
    if bound.model is not bound.version.loaded:  # the request has chosen another signature
        return None, 1
    return batch_key(bound.version, bound.feed.values, max_size)


def _run_alone(version: ModelVersion, context: RequestContext) -> object:
    """Run one request, reading its body again if another version has replaced the first."""
    if context.item.version is not version:
        context.item = _bind(version, context)
    bound: ModelInput = context.item
    if context.task is Task.GENERATION:  # whose route joins the pieces, if it has to
        context.mirror(version, bound.feed.values)
        return bound.model.stream(bound.feed.values)
    if not bound.parts:
        if version.drift_buffer and _is_traffic(context):
            context.observation = version.drift_buffer.add(bound.feed.values, context.size)
        return _format_outputs(context, bound, run_model(version, bound.feed, context, bound.model))
    bound.done.append(run_model(version, Feed(dict(bound.parts[len(bound.done)])), context))
    if len(bound.done) < len(bound.parts):
        return UNFINISHED
    joined = [
        list(chain(*pieces)) if type(pieces[0]) is list else np.concatenate(pieces)
        for pieces in zip(*bound.done, strict=True)
    ]
    return _format_outputs(context, bound, joined)


def _run_batch(requests: Sequence[RequestContext]) -> list[object]:
    version = requests[0].item.version
    is_observed = version.drift_buffer and _is_traffic(requests[0])
    observe = partial(_observe_batch, version, requests) if is_observed else None
    parts = run_rows(version, [each.item.feed.values for each in requests], observe)
    answers = [
        _format_outputs(x, x.item, outputs) for x, outputs in zip(requests, parts, strict=True)
    ]
    for context, outputs in zip(requests, parts, strict=True):
        if context.rollout_samples:
            context.mirror(version, context.item.feed.values)
        if context.debug:
            context.show("model input", context.item.feed.values)
            show_outputs(version.model, outputs, context)
    return answers


def _is_traffic(context: RequestContext) -> bool:
    """Tell whether a request counts for drift. An example does not, and a job counts its own."""
    return context.is_live and not context.by_column


def _observe_batch(
    version: ModelVersion, requests: Sequence[RequestContext], inputs: Inputs, outputs: list[Any]
) -> None:
    """Keep a batch for drift as a whole, which costs as much as keeping one request."""
    sizes = [each.size for each in requests]
    if observation := version.drift_buffer.add(inputs, sum(sizes) if all(sizes) else 0):
        names = (field.name for field in version.model.signature.outputs)
        observation.add_result(dict(zip(names, outputs, strict=True)))


def _format_outputs(context: RequestContext, bound: ModelInput, values: list[Any]) -> object:
    """Return a model's outputs in the form of the request: tensors, columns or records."""
    feed, signature = bound.feed, bound.model.signature
    if context.wants_tensors:
        named = ModelOutputs(zip([x.name for x in signature.outputs], values, strict=True))
        named.signature, named.form = signature, bound.model.result_form
        return named
    outputs = {}
    for at, field in enumerate(signature.outputs):
        is_bytes = type(field.type) is TensorType and field.type.dtype is BYTES
        outputs[field.name] = text_or_base64(field.name, values[at]) if is_bytes else values[at]
    if feed.reply:
        context.to_track = outputs
        return feed.reply(values)
    if feed.records is None:
        return outputs
    return to_records(outputs, signature, feed.records, feed.values.values())


def _given_example(version: ModelVersion) -> object | None:
    """Return the first of a version's own examples, if its model accepts that."""
    try:
        if given := version.folder and first_example(examples_in(version.folder)):
            version.model.binder.bind(given)
    except (InputError, StartError):  # it may be meant for a predictor that lies beside the model
        return None
    return given


def _made_up_example(model: Model) -> object | None:
    """Return a made-up request that a model accepts, or None.

    Zeros need no trial. Text does, as the model may know only a few categories, and so does an
    example that the model's file supplies.
    """
    if model.task:  # It has answered its own example as it loaded.
        return model.example
    example: Mapping[str, object] | None = example_request(model.signature.inputs)
    if not example:
        return example
    supplied = model.example
    example = supplied or example
    if supplied or any(field.type.name == "string" for field in model.signature.inputs):
        try:
            model.run(model.binder.bind(example).values)
        except Exception:
            return None
    return example
