"""Translates TF Serving's gRPC services, PredictionService and ModelService."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from cortex.config.spec import ApiSpec, Limits
from cortex.core.api import Api
from cortex.core.context import Served, call
from cortex.core.grpc import grpc_error_reply, grpc_method, message_reply
from cortex.core.http import HttpRequest, Reply, set_call
from cortex.lib.errors import HTTPError, InputError
from cortex.lib.protos.messages import message, parse
from cortex.lib.protos.wire import MIN_SPLIT_BYTES, UnsupportedEncoding, encode_field, split_field
from cortex.lib.tensor.arrays import ANY, ConversionError
from cortex.lib.tensor.binary import DATA_TYPES, check_tensor_sizes, read_tensor, write_output
from cortex.lib.tensor.binding import DeclaredSignature, TensorBody
from cortex.lib.tensor.converters import decode_strings
from cortex.lib.tensor.inputs import DEFAULT_SIGNATURE, RequestTensors
from cortex.lib.tensor.json_codec import TensorReader
from cortex.lib.tensor.results import select_outputs, to_tensors
from cortex.lib.tensor.signature import Array, TensorType
from cortex.lib.wording import listing, quote
from cortex.serve.protocols.tf_serving import (
    chosen_version,
    reword_error,
    shown_version,
    version_statuses,
)
from cortex.serve.protocols.tf_serving_messages import ExamplesBody, signature_map

MAX_TASKS = 100  # in one MultiInference

_PREDICT_REQUEST = message("tensorflow.serving.PredictRequest")
_INPUTS, _MAP_VALUE, _TENSOR_CONTENT = 2, 2, 4  # field numbers, from the request down
_UNKNOWN = 2  # the number of that gRPC status code
_TASKS = {
    "tensorflow/serving/classify": "Classification",
    "tensorflow/serving/regress": "Regression",
}

# A route's action is the name of its messages, without "Request" or "Response".
_method = partial(grpc_method, __name__)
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


def addressed_name(http: HttpRequest, spec: ApiSpec, apis: Sequence[Api]) -> str | None:
    """Return the model that a message names. Raises InputError."""
    if http.route.action == "ReloadConfig":
        return None
    if http.route.action == "MultiInference":
        tasks = parse(_message("MultiInferenceRequest"), http.data).tasks
        model_spec = tasks[0].model_spec if tasks else _message("ModelSpec")()
    else:  # Every other request starts with the same field, so its tensors need not be parsed.
        model_spec = parse(_message("GetModelStatusRequest"), http.data).model_spec
    _set_model(http, model_spec)
    return str(model_spec.name)


def decode(http: HttpRequest, api: Api) -> None:
    """Prepare a call for Predict, Classify or Regress."""
    if (action := http.route.action) != "Predict":
        given = parse(_message(f"{action}Request"), http.data)
        _prepare_examples(http, api, action, given.model_spec, given.input, message_reply)
        return
    spec, served = api.spec, Served()
    given, contents = parse_predict(http.data)
    name, version, declared = _find_model(http, api, given.model_spec)
    wanted = given.output_filter[:]

    def serialise(value: Any) -> Reply:
        reply = _message("PredictResponse")()
        for each in select_outputs(to_tensors(value, declared.outputs), wanted):
            write_output(reply.outputs[each.name], each, as_content=spec.protocols.tensor_content)
        _write_model_spec(reply.model_spec, given.model_spec, served.version)
        return message_reply(reply)

    body = TensorProtoBody(given, contents, spec.limits, declared)
    set_call(http, spec, body, serialise, name, version, served)


def answer(http: HttpRequest, api: Api) -> Reply:
    """Answer MultiInference, a request for status or metadata, or a reload of the configuration."""
    action = http.route.action
    given, reply = parse(_message(f"{action}Request"), http.data), _message(f"{action}Response")()
    if action == "ReloadConfig":
        api.admin.reconfigure(given.config.SerializeToString())
        reply.status.SetInParent()
    elif action == "MultiInference":
        _run_tasks(http, api, given, reply)
    elif action == "GetModelStatus":
        _set_model(http, given.model_spec)
        for each in version_statuses(api, http.route):
            error = each["status"]["error_message"]
            status = {"error_code": _UNKNOWN if error else 0, "error_message": error}
            reply.model_version_status.add(
                version=int(each["version"]), state=each["state"], status=status
            )
    else:
        if set(given.metadata_field) != {"signature_def"}:
            got = listing(given.metadata_field)
            raise InputError(f'metadata_field: expected "signature_def", got {got}')
        name, version, _ = _find_model(http, api, given.model_spec)
        found = api.repository.describe(name, version)
        reply.metadata["signature_def"].Pack(signature_map(found))
        reply.model_spec.name = found.name
        reply.model_spec.version.value = shown_version(found.version)
    return message_reply(reply)


def encode_error(error: HTTPError, http: HttpRequest, api: Api) -> Reply:
    """Return the gRPC status for an error."""
    is_status = http.route.action == "GetModelStatus"
    return grpc_error_reply(reword_error(error, http.route, is_status))


def _message(name: str) -> Any:
    return message(f"tensorflow.serving.{name}")


def _set_model(http: HttpRequest, model_spec: Any) -> None:
    """Put the model, version and label on the route, where a REST request has them."""
    if not model_spec.name:
        raise InputError("Missing ModelSpec: the request names no model")
    choice = model_spec.WhichOneof("version_choice")
    version = str(model_spec.version.value) if choice == "version" else None
    label = model_spec.version_label if choice == "version_label" else None
    http.route = replace(http.route, model=model_spec.name, version=version, label=label)


def _find_model(
    http: HttpRequest, api: Api, model_spec: Any
) -> tuple[str, str | None, DeclaredSignature]:
    _set_model(http, model_spec)
    version = chosen_version(api, http.route, http.may_block)
    return model_spec.name, version, api.predictor(model_spec.name, version).declared


def _write_model_spec(target: Any, given: Any, version: str | None) -> None:
    target.name, target.signature_name = given.name, given.signature_name or DEFAULT_SIGNATURE
    target.version.value = shown_version(version)


def _prepare_examples(
    http: HttpRequest, api: Api, action: str, model_spec: Any, given: Any, finish: Any
) -> None:
    """Prepare a call for Classify or Regress. `finish` turns the response into its result."""
    name, version, declared = _find_model(http, api, model_spec)
    served = Served()
    listed = getattr(given, given.WhichOneof("kind") or "example_list")
    key, limit = model_spec.signature_name or DEFAULT_SIGNATURE, api.spec.limits.max_tensor_elements
    body = ExamplesBody(listed.examples, getattr(listed, "context", None), key, declared, limit)

    def serialise(value: Any) -> Any:
        reply = _message(f"{action}Response")()
        if action == "Regression":
            for each in body.regressions(value).tolist():
                reply.result.regressions.add(value=each)
        else:
            for labels, scores in zip(*body.classifications(value), strict=True):
                classes = reply.result.classifications.add().classes
                for label, score in zip(labels, scores.tolist(), strict=True):
                    classes.add(label=label, score=score)
        _write_model_spec(reply.model_spec, model_spec, served.version)
        return finish(reply)

    set_call(http, api.spec, body, serialise, name, version, served)


def _run_tasks(http: HttpRequest, api: Api, given: Any, reply: Any) -> None:
    """Run the tasks of a MultiInference in turn, all on the version that answers the first."""
    if not 0 < len(given.tasks) <= MAX_TASKS:
        raise InputError(f"expected 1 to {MAX_TASKS} tasks, got {len(given.tasks)}")
    if len(names := {task.model_spec.name for task in given.tasks}) > 1:
        raise InputError(f"all tasks must name the same model, got {listing(sorted(names))}")
    version = None
    for task in given.tasks:
        if (action := _TASKS.get(task.method_name)) is None:
            problem = f"expected one of {listing(_TASKS)}, got {quote(task.method_name)}"
            raise InputError(f"method_name: {problem}")
        _set_model(http, task.model_spec)
        child = http.child()
        _prepare_examples(child, api, action, task.model_spec, given.input, lambda x: x)
        child.version = version or child.version
        result = call(api.submit, child)
        version, response = result.version, result.value
        field = f"{action.lower()}_result"
        reply.results.add(model_spec=response.model_spec, **{field: response.result})


def parse_predict(data: bytes) -> tuple[Any, dict[str, memoryview]]:
    """Return a PredictRequest. If it is large, each `tensor_content` is left as a view of it."""
    if len(data) >= MIN_SPLIT_BYTES:
        with suppress(UnsupportedEncoding):
            return _split_contents(memoryview(data))
    return parse(_PREDICT_REQUEST, data), {}


def _split_contents(data: memoryview) -> tuple[Any, dict[str, memoryview]]:
    """Parse a PredictRequest without its `tensor_content` fields, and return those by input."""
    rest, entries = split_field(data, _INPUTS)
    request, contents = parse(_PREDICT_REQUEST, rest), {}
    for entry in entries:
        key, values = split_field(entry, _MAP_VALUE)
        if len(values) != 1:
            raise UnsupportedEncoding
        tensor, content = split_field(values[0], _TENSOR_CONTENT)
        one_input = parse(
            _PREDICT_REQUEST, encode_field(_INPUTS, key + encode_field(_MAP_VALUE, tensor))
        )
        for name, proto in one_input.inputs.items():
            request.inputs[name].CopyFrom(proto)
            contents[name] = content[-1] if content else memoryview(b"")
    return request, contents


class TensorProtoBody(TensorBody):
    """Gives a predictor the tensors of a PredictRequest, which must have the signature's types."""

    __slots__ = ("_contents", "_limits", "_request", "declared")

    def __init__(
        self, request: Any, contents: Mapping[str, Any], limits: Limits, declared: DeclaredSignature
    ) -> None:
        self._request, self._contents = request, contents
        self._limits, self.declared = limits, declared

    def tensors(self, reader: TensorReader) -> RequestTensors:
        protos, key = self._request.inputs, self._request.model_spec.signature_name
        check_tensor_sizes(protos, self._limits)
        values = {name: (proto, self._contents.get(name)) for name, proto in protos.items()}
        return RequestTensors(values, _array, key or DEFAULT_SIGNATURE, keeps_shapes=True)


def _array(value: tuple[Any, memoryview | None], kind: TensorType | None, fill: object) -> Array:
    proto, content = value
    given = DATA_TYPES.get(proto.dtype)
    if kind and given and kind.dtype is not ANY and given.name != kind.name:
        raise ConversionError(f"expected {kind.name}, got {given.name}")
    try:
        array = read_tensor(proto, content)
    except ValueError as error:
        raise ConversionError(str(error)) from None
    return decode_strings(array, kind) if kind and kind.dtype is ANY else array
