"""The predictor of a bare model: inputs by name in, outputs by name out."""

from cortex.lib.call import PREDICT, Request
from cortex.lib.client.run import run_model
from cortex.lib.context import CallContext
from cortex.lib.errors import ModelError
from cortex.lib.model.catalogue import Catalogue, Runnable
from cortex.lib.model.examples import first_example
from cortex.lib.predictor.base import Hook, Predictor
from cortex.lib.tensor.binding import Feed
from cortex.lib.tensor.example import made_up_request
from cortex.lib.tensor.json_reader import TensorReader
from cortex.lib.tensor.records import to_records
from cortex.lib.tensor.signature import OpaqueType
from cortex.lib.wording import quote


def passthrough(catalogue: Catalogue, name: str) -> Predictor:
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

    example = first_example(version.folder) or made_up_request(signature.inputs)
    return Predictor({PREDICT: Hook(read, run)}, None, name, signature, example)
