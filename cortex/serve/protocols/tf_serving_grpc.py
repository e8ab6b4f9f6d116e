"""The tensors of a gRPC Predict."""

from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from cortex.config.spec import Limits
from cortex.core.api import Api
from cortex.core.context import Served, call
from cortex.core.grpc import GrpcMethod, grpc_error_reply, grpc_method, message_reply
from cortex.core.http import HttpRequest, Kind, Reply, set_call
from cortex.lib.errors import HTTPError, InputError
from cortex.lib.protos import messages as fields
from cortex.lib.protos.messages import message, parse
from cortex.lib.tensor.arrays import ConversionError
from cortex.lib.tensor.binary import DATA_TYPES, read_tensor, require_within, write_output
from cortex.lib.tensor.declared import DeclaredSignature, TensorBody
from cortex.lib.tensor.inputs import DEFAULT_SIGNATURE, RequestTensors
from cortex.lib.tensor.json_codec import TensorReader
from cortex.lib.tensor.results import select_outputs, to_row_tensors, to_tensors
from cortex.lib.tensor.signature import Array, TensorType
from cortex.lib.wording import listing, quote
from cortex.serve.protocols import tf_serving_examples as examples
from cortex.serve.protocols.tf_serving import chosen_version, number_of, statuses, worded
from cortex.serve.protocols.tf_serving_metadata import signature_map

_REQUEST = message("tensorflow.serving.PredictRequest")
_INPUTS, _ENTRY_VALUE, _CONTENT = 2, 2, 4


def read_predict(data: bytes) -> tuple[Any, dict[str, memoryview]]:
    """The message, less the large `tensor_content`s, which stay where they lie."""
    if len(data) >= fields.LEAST_BYTES:
        with suppress(fields.UnsupportedEncoding):
            return _without_contents(memoryview(data))
    return parse(_REQUEST, data), {}


class ProtoBody(TensorBody):
    __slots__ = ("_contents", "_limits", "_request", "declared")

    def __init__(
        self,
        request: Any,
        contents: dict[str, memoryview],
        limits: Limits,
        declared: DeclaredSignature,
    ) -> None:
        self._request, self._contents = request, contents
        self._limits, self.declared = limits, declared

    def tensors(self, reader: TensorReader) -> RequestTensors:
        protos, key = self._request.inputs, self._request.model_spec.signature_name
        require_within(protos, self._limits)
        values = {name: (proto, self._contents.get(name)) for name, proto in protos.items()}
        return RequestTensors(values, _read, key or DEFAULT_SIGNATURE, False, True)


def _read(value: tuple[Any, memoryview | None], kind: TensorType | None, fill: object) -> Array:
    proto, content = value
    if kind and (given := DATA_TYPES.get(proto.dtype)) and given.name != kind.name:
        raise ConversionError(f"expected {kind.name}, got {given.name}")
    try:
        return read_tensor(proto, content)
    except ValueError as error:
        raise ConversionError(str(error)) from None


def _without_contents(data: memoryview) -> tuple[Any, dict[str, memoryview]]:
    rest, entries = fields.split(data, _INPUTS)
    request, contents = parse(_REQUEST, rest), {}
    for entry in entries:
        key, values = fields.split(entry, _ENTRY_VALUE)
        if len(values) != 1:
            raise fields.UnsupportedEncoding
        tensor, content = fields.split(values[0], _CONTENT)
        lighter = parse(_REQUEST, fields.sized(_INPUTS, key + fields.sized(_ENTRY_VALUE, tensor)))
        for name, proto in lighter.inputs.items():
            request.inputs[name].CopyFrom(proto)
            contents[name] = content[-1] if content else memoryview(b"")
    return request, contents


# Translates the Prediction and Model services.

MAX_TASKS = 100
_UNKNOWN = 2  # gRPC's code
_TASKS = {
    "tensorflow/serving/classify": "Classification",
    "tensorflow/serving/regress": "Regression",
}


def _method(stem: str, kind: Kind, **more: Any) -> GrpcMethod:
    return grpc_method("cortex.serve.protocols.tf_serving_grpc", stem, kind, **more)


_PREDICTIONS, _MODELS = "/tensorflow.serving.PredictionService", "/tensorflow.serving.ModelService"
METHODS = {
    f"{_PREDICTIONS}/Predict": _method("Predict", "call"),
    f"{_PREDICTIONS}/Classify": _method("Classification", "call"),
    f"{_PREDICTIONS}/Regress": _method("Regression", "call"),
    f"{_PREDICTIONS}/MultiInference": _method("MultiInference", "query", is_counted=True),
    f"{_PREDICTIONS}/GetModelMetadata": _method("GetModelMetadata", "query"),
    f"{_MODELS}/GetModelStatus": _method("GetModelStatus", "query"),
    f"{_MODELS}/HandleReloadConfigRequest": _method("ReloadConfig", "admin"),
}


def decode(http: HttpRequest, api: Api) -> None:
    if (stem := http.route.action) != "Predict":
        given = parse(_message(f"{stem}Request"), http.data)
        _of_examples(http, api, stem, given.model_spec, given.input, message_reply)
        return
    (given, contents), spec, served = read_predict(http.data), api.spec, Served()
    name, version, declared = _choose(http, api, given.model_spec)
    wanted = given.output_filter[:]

    def serialise(value: Any) -> Reply:
        reply = _message("PredictResponse")()
        for each in select_outputs(to_tensors(value, declared.outputs), wanted):
            write_output(reply.outputs[each.name], each, as_content=spec.protocols.tensor_content)
        _name(reply.model_spec, given.model_spec, served.version)
        return message_reply(reply)

    body = ProtoBody(given, contents, spec.limits, declared)
    set_call(http, spec, body, serialise, name, version, served)


def answer(http: HttpRequest, api: Api) -> Reply:
    stem = http.route.action
    given, reply = parse(_message(f"{stem}Request"), http.data), _message(f"{stem}Response")()
    if stem == "ReloadConfig":
        api.admin.reconfigure(given.config.SerializeToString())
        reply.status.SetInParent()
    elif stem == "MultiInference":
        _run_tasks(http, api, given, reply)
    elif stem == "GetModelStatus":
        _note(http, given.model_spec)
        for each in statuses(api, http.route):
            status = {"error_code": _UNKNOWN if each.error else 0, "error_message": each.error}
            reply.model_version_status.add(version=each.version, state=each.state, status=status)
    else:
        if set(given.metadata_field) != {"signature_def"}:
            got = listing(given.metadata_field)
            raise InputError(f'metadata_field: expected "signature_def", got {got}')
        found = api.repository.describe(*_choose(http, api, given.model_spec)[:2])
        reply.metadata["signature_def"].Pack(signature_map(found))
        reply.model_spec.name = found.name
        reply.model_spec.version.value = number_of(found.version)
    return message_reply(reply)


def encode_error(error: HTTPError, http: HttpRequest, api: Api) -> Reply:
    return grpc_error_reply(worded(error, http.route, http.route.action == "GetModelStatus"))


def _message(name: str) -> Any:
    return message(f"tensorflow.serving.{name}")


def _note(http: HttpRequest, wanted: Any) -> None:
    """On the route, where REST has them, and an error looks for them."""
    if not wanted.name:
        raise InputError("Missing ModelSpec: the request names no model")
    choice = wanted.WhichOneof("version_choice")
    version = str(wanted.version.value) if choice == "version" else None
    label = wanted.version_label if choice == "version_label" else None
    http.route = replace(http.route, model=wanted.name, version=version, label=label)


def _choose(http: HttpRequest, api: Api, wanted: Any) -> tuple[str, str | None, DeclaredSignature]:
    _note(http, wanted)
    version = chosen_version(api, http.route, http.may_block)
    return wanted.name, version, api.predictor(wanted.name, version).declared


def _name(target: Any, wanted: Any, version: str | None) -> None:
    target.name, target.signature_name = wanted.name, wanted.signature_name or DEFAULT_SIGNATURE
    target.version.value = number_of(version)


def _of_examples(
    http: HttpRequest, api: Api, stem: str, wanted: Any, given: Any, finish: Any
) -> None:
    """`finish` gets the response."""
    (name, version, declared), served = _choose(http, api, wanted), Served()
    listed = getattr(given, given.WhichOneof("kind") or "example_list")
    key, limit = wanted.signature_name or DEFAULT_SIGNATURE, api.spec.limits.max_tensor_elements
    context = getattr(listed, "context", None)
    body = examples.ExamplesBody(listed.examples, context, key, declared, limit)

    def serialise(value: Any) -> Any:
        tensors = to_row_tensors(value, declared.signature, len(body))
        reply = _message(f"{stem}Response")()
        if stem == "Regression":
            for each in examples.regressions(tensors, len(body)).tolist():
                reply.result.regressions.add(value=each)
        else:
            for labels, scores in zip(*examples.classifications(tensors, len(body)), strict=True):
                classes = reply.result.classifications.add().classes
                for label, score in zip(labels, scores.tolist(), strict=True):
                    classes.add(label=label, score=score)
        _name(reply.model_spec, wanted, served.version)
        return finish(reply)

    set_call(http, api.spec, body, serialise, name, version, served)


def _run_tasks(http: HttpRequest, api: Api, given: Any, reply: Any) -> None:
    """One after another, and all with the version that answers the first."""
    if not 0 < len(given.tasks) <= MAX_TASKS:
        raise InputError(f"expected 1 to {MAX_TASKS} tasks, got {len(given.tasks)}")
    if len(names := {task.model_spec.name for task in given.tasks}) > 1:
        raise InputError(f"all tasks must name the same model, got {listing(sorted(names))}")
    version = None
    for task in given.tasks:
        if (stem := _TASKS.get(task.method_name)) is None:
            problem = f"expected one of {listing(_TASKS)}, got {quote(task.method_name)}"
            raise InputError(f"method_name: {problem}")
        _note(http, task.model_spec)
        _of_examples(child := http.child(), api, stem, task.model_spec, given.input, lambda x: x)
        child.version = version or child.version
        result = call(api.submit, child)
        version, done = result.version, result.value
        field = f"{stem.lower()}_result"
        reply.results.add(model_spec=done.model_spec, **{field: done.result})
