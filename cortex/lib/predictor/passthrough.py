"""The predictor of a bare model: inputs by name in, outputs by name out."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from cortex.lib.call import PREDICT, Request
from cortex.lib.client.base import Client
from cortex.lib.client.run import run_model, using_model
from cortex.lib.context import CallContext
from cortex.lib.errors import InputError, ModelError, SpecError, StartError
from cortex.lib.examples.format import first_example
from cortex.lib.model.catalogue import LATEST, Catalogue, ModelVersion, Runnable
from cortex.lib.predictor.base import Hook, Predictor
from cortex.lib.tensor.arrays import BYTES
from cortex.lib.tensor.binding import Feed
from cortex.lib.tensor.declared import require_default_signature
from cortex.lib.tensor.example import made_up_request
from cortex.lib.tensor.given import Given
from cortex.lib.tensor.json_writer import text_or_base64
from cortex.lib.tensor.records import to_records
from cortex.lib.tensor.results import ModelOutputs
from cortex.lib.tensor.signature import OpaqueType, TensorType
from cortex.lib.wording import listing, quote, suggest

Bound = tuple[Request, CallContext, ModelVersion, Feed, Runnable]


def passthrough(catalogue: Catalogue, client: Client, lone: str | None) -> Predictor:
    """Of several models, the request chooses one."""

    def read(request: Request, context: CallContext) -> Bound:
        if (name := lone or context.model) is None:
            names = listing(catalogue.names)
            raise InputError(f"the API has the models {names}; choose one with ?model=")
        return using_model(catalogue, name, LATEST, context, _bind, (request, context))

    def run(bound: Bound) -> object:
        bound[1].used.clear()  # only the version that answers counts
        return using_model(catalogue, bound[2].name, LATEST, bound[1], _answer, bound)

    examples = WeakKeyDictionary[ModelVersion, object]()

    def example() -> object | None:
        version = catalogue.of(lone).latest() if lone else None
        if version and version not in examples:
            examples[version] = _given_example(version) or _made_up_example(version.model)
        return version and examples[version]

    hook = Hook(read, run, inputs=_inputs)
    return Predictor({PREDICT: hook}, None, lone, client, example)


def require_json_form(tracked: str | None, version: ModelVersion) -> None:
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


def _bind(version: ModelVersion, call: tuple[Request, CallContext]) -> Bound:
    (request, context), model = call, version.model
    payload = request.body.tensors(model.binder.reader)
    if type(payload) is Given and payload.signature:
        if (under := getattr(model, "under", None)) is None:
            require_default_signature(payload)
        elif (chosen := under(payload.signature)) is not model:
            model, payload = chosen, request.body.tensors(chosen.binder.reader)
    if type(payload) is Given and not payload.values and hasattr(model, "for_examples"):
        model = model.for_examples()  # no feature has an input's name
        payload = request.body.tensors(model.binder.reader)
    if context.debug and type(payload) is not Given:
        context.show("payload", payload)
    return request, context, version, model.binder.bind(payload), model


def _answer(version: ModelVersion, bound: Bound) -> object:
    request, context, bound_to, feed, model = bound
    if version is not bound_to:
        feed, model = _bind(version, (request, context))[3:]
    values, fields = run_model(version, feed, context, model), model.signature.outputs
    if request.wants_tensors:
        named = ModelOutputs(zip([field.name for field in fields], values, strict=True))
        named.signature = model.signature
        return named
    outputs = {}
    for at, field in enumerate(fields):
        is_bytes = type(field.type) is TensorType and field.type.dtype is BYTES
        outputs[field.name] = text_or_base64(field.name, values[at]) if is_bytes else values[at]
    if feed.records is None:
        return outputs
    return to_records(outputs, model.signature, feed.records, feed.values.values())


def _inputs(bound: Bound) -> tuple[ModelVersion, Mapping[str, Any]] | None:
    return (bound[2], bound[3].values) if bound[4] is bound[2].loaded else None


def _given_example(version: ModelVersion) -> object | None:
    try:
        if given := version.folder and first_example(version.folder):
            version.model.binder.bind(given)
    except (InputError, StartError):  # it may be meant for a predictor that lies beside the model
        return None
    return given


def _made_up_example(model: Runnable) -> object | None:
    """Made-up text is tried first, since a model may take only the categories that it knows."""
    example = made_up_request(model.signature.inputs)
    own = example and getattr(model, "example", None)
    example = own or example
    if own or (example and any(field.type.name == "string" for field in model.signature.inputs)):
        try:
            model.run(model.binder.bind(example).values)
        except Exception:
            return None
    return example
