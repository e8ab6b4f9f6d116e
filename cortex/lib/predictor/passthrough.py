"""The predictor of a bare model: inputs by name in, outputs by name out."""

from cortex.lib.call import PREDICT, Request
from cortex.lib.client.run import run_model
from cortex.lib.context import CallContext
from cortex.lib.errors import ModelError, SpecError
from cortex.lib.model.catalogue import Catalogue, Runnable
from cortex.lib.model.examples import first_example
from cortex.lib.predictor.base import Hook, Predictor
from cortex.lib.tensor.binding import Feed
from cortex.lib.tensor.example import made_up_request
from cortex.lib.tensor.json_reader import TensorReader
from cortex.lib.tensor.records import to_records
from cortex.lib.tensor.signature import OpaqueType
from cortex.lib.wording import quote, suggest


def passthrough(catalogue: Catalogue, name: str, tracked: str | None) -> Predictor:
    version = catalogue.find(name)
    assert version.model is not None
    signature = version.model.signature
    for field in (*signature.inputs, *signature.outputs):
        if isinstance(field.type, OpaqueType) and field.required:
            raise ModelError(
                f"{quote(field.name)} is of type {field.type.name}, which has no JSON form; "
                "convert it in the graph, or write a predictor that uses onnx_client.session"
            )
    reader = TensorReader(signature.inputs)
    output_names = [field.name for field in signature.outputs]
    if tracked is not None and tracked not in output_names:
        hint = suggest(tracked, output_names)
        raise SpecError(f"tracker.key: the model has no output {quote(tracked)}; {hint}")

    def read(request: Request, context: CallContext) -> tuple[Runnable, Feed, CallContext]:
        model = context.lease(catalogue, name).model
        assert model is not None
        payload = request.body.tensors(reader)
        context.show("payload", payload)
        return model, model.binder.bind(payload), context

    def run(arguments: tuple[Runnable, Feed, CallContext]) -> object:
        outputs = dict(zip(output_names, run_model(*arguments), strict=True))
        records = arguments[1].records
        return outputs if records is None else to_records(outputs, records)

    example = first_example(version.folder) or _made_up_example(version.model)
    return Predictor({PREDICT: Hook(read, run)}, None, name, signature, example)


def _made_up_example(model: Runnable) -> object | None:
    """Made-up text is tried first, since a model may take only the categories that it knows."""
    example = made_up_request(model.signature.inputs)
    if example and any(field.type.name == "string" for field in model.signature.inputs):
        try:
            model.run(model.binder.bind(example).values)
        except Exception:
            return None
    return example
