"""Translates Seldon's gRPC services, and reads and writes its messages as protobufs."""

import copy
import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import any_pb2, descriptor_pb2, descriptor_pool, json_format, message_factory
from google.protobuf.message import DecodeError

from cortex.compat.seldon import protocol
from cortex.compat.seldon.messages import (
    AGGREGATE,
    FEEDBACK,
    METADATA,
    NO_ARRAY,
    NO_PAYLOAD,
    ROUTE,
    Feedback,
    RawMessage,
    SeldonBody,
    SeldonMessage,
    TensorBudget,
    as_double,
    as_doubles,
    check_message_count,
    exact_array,
    in_json_types,
    is_protobuf,
)
from cortex.compat.seldon.protocol import answer_query, prepare_call, with_cause
from cortex.config.spec import Limits
from cortex.core.api import Api
from cortex.core.context import PREDICT
from cortex.core.grpc import grpc_error_reply, grpc_method, message_reply
from cortex.core.http import HttpRequest, Reply
from cortex.lib.errors import HTTPError, InputError, UnwritableResult
from cortex.lib.protos.messages import add_descriptors, message, parse
from cortex.lib.protos.wire import UnsupportedEncoding, encode_field, split_field
from cortex.lib.tensor.arrays import MAX_RANK, ConversionError, at_index
from cortex.lib.tensor.binary import write_output
from cortex.lib.tensor.results import Tensor
from cortex.lib.tensor.signature import Array
from cortex.lib.wording import one_line

DESCRIPTORS = Path(__file__).with_name("descriptors.binpb")  # seldon.proto, compiled
add_descriptors(DESCRIPTORS)

_MESSAGE, _TENSOR = "seldon.protos.SeldonMessage", "tensorflow.TensorProto"
_REQUEST_TYPES = {FEEDBACK: "seldon.protos.Feedback", AGGREGATE: "seldon.protos.SeldonMessageList"}
_VALUES_FIELD = 2  # the number of Tensor.values
_JSON_ERRORS = (json_format.Error, TypeError, ValueError, OverflowError, RecursionError)
_default_pool_lock = threading.Lock()  # so that the messages are added only once

# Each method's operation, and the services that have the method.
_SERVICES = {
    "Predict": (PREDICT, "Model", "Seldon"),
    "SendFeedback": (FEEDBACK, "Model", "Seldon", "Generic", "Router"),
    "TransformInput": ("transform_input", "Generic", "Transformer"),
    "TransformOutput": ("transform_output", "Generic", "OutputTransformer"),
    "Route": (ROUTE, "Generic", "Router"),
    "Aggregate": (AGGREGATE, "Generic", "Combiner"),
    "Metadata": (METADATA, "Model"),
    "ModelMetadata": (METADATA, "Seldon"),
}
METHODS = {
    f"/seldon.protos.{service}/{name}": grpc_method(
        __name__, operation, "query" if operation == METADATA else "call"
    )
    for name, (operation, *services) in _SERVICES.items()
    for service in services
}


addressed_name = protocol.addressed_name


def decode(http: HttpRequest, api: Api) -> Reply | None:
    """Prepare a call, or return its reply if it needs no predictor."""
    operation, reader = http.route.action, ProtoMessageReader(api.spec.limits)
    given = parse(message(_REQUEST_TYPES.get(operation, _MESSAGE)), http.data)
    body = SeldonBody(given, "grpc", partial(reader.read, operation, given))
    return prepare_call(
        http, api, body, lambda x: message_reply(write_proto(x)), *_model_and_version(http)
    )


def answer(http: HttpRequest, api: Api) -> Reply:
    """Answer a request for metadata. The request's `name`, a node of a graph, is ignored."""

    def write(metadata: dict[str, Any]) -> Reply:
        return message_reply(_result_from_json("seldon.protos.SeldonModelMetadata", metadata))

    return answer_query(http, api, write, *_model_and_version(http))


def encode_error(error: HTTPError, http: HttpRequest, api: Api) -> Reply:
    """Return the gRPC status for an error."""
    return grpc_error_reply(with_cause(error, api))


def _model_and_version(http: HttpRequest) -> tuple[str | None, str | None]:
    return http.headers.get("x-model"), http.headers.get("x-model-version")


class ProtoMessageReader:
    """Reads the messages of one request from a parsed protobuf."""

    def __init__(self, limits: Limits) -> None:
        self._budget = TensorBudget(limits)

    def read(self, operation: str, given: Any) -> SeldonMessage | list[SeldonMessage] | Feedback:
        """Return what the operation takes. Raises HTTPError."""
        if operation == FEEDBACK:
            request = self._message(given.request, is_optional=True)
            truth = self._message(given.truth, is_optional=True)
            return Feedback(request, truth, given.reward, dict(given.response.meta.routing))
        if operation != AGGREGATE:
            return self._message(given)
        check_message_count(given.seldonMessages)
        return list(map(self._message, given.seldonMessages))

    def _message(self, given: Any, *, is_optional: bool = False) -> SeldonMessage:
        form, meta = given.WhichOneof("data_oneof") or "", self._meta(given.meta)
        if not form and not is_optional:
            raise InputError(NO_PAYLOAD)
        value = getattr(given, form, None)
        if form == "data":
            if (form := given.data.WhichOneof("data_oneof")) is None and not is_optional:
                raise InputError(NO_ARRAY)
            form = form or "ndarray"
            try:
                value = self._array(form, getattr(given.data, form))
            except ConversionError as error:
                raise InputError(f"data.{form}{at_index(error.index)}: {error.problem}") from None
        elif form == "jsonData":
            value = self._value(given.jsonData)
        elif form == "customData":  # convert it to the Any class that user code imports
            value = any_pb2.Any.FromString(given.customData.SerializeToString())
        return SeldonMessage(form, value, list(given.data.names), meta)

    def _meta(self, given: Any) -> dict[str, Any]:
        if not given.ByteSize():
            return {}
        others = copy.deepcopy(given)
        others.ClearField("tags")  # MessageToDict refuses a tag that is NaN
        tags = self._members(given.tags)
        return json_format.MessageToDict(others) | ({"tags": tags} if tags else {})

    def _array(self, form: str, given: Any) -> Array:
        if form == "tftensor":
            return self._budget.tftensor(given)
        if form == "tensor":
            return self._budget.reshape(_tensor_values(given), given.shape)
        return exact_array(self._items(given))

    def _items(self, given: Any) -> list[Any]:
        items = list(map(self._value, given.values))
        self._budget.spend(sum(type(each) is not list for each in items))
        return items

    def _members(self, given: Any) -> dict[str, Any]:
        self._budget.spend(len(given))
        return {key: self._value(value) for key, value in given.items()}

    def _value(self, given: Any) -> Any:
        if (kind := given.WhichOneof("kind")) == "list_value":
            return self._items(given.list_value)
        if kind == "struct_value":
            return self._members(given.struct_value.fields)
        return None if kind in (None, "null_value") else getattr(given, kind)


def _tensor_values(tensor: Any) -> Array:
    """Return a Tensor's values. Copying their packed bytes is far quicker than iterating."""
    with suppress(UnsupportedEncoding):
        _, packed = split_field(memoryview(tensor.SerializeToString()), _VALUES_FIELD)
        if len(packed) == 1:
            return np.frombuffer(packed[0], "<f8").copy()
    return np.array(tensor.values, np.float64)


def write_proto(given: SeldonMessage | RawMessage) -> Any:
    """Return a reply as a protobuf. Raises UnwritableResult."""
    if isinstance(given, RawMessage):
        raw = given.message
        return raw if is_protobuf(raw) else _result_from_json(_MESSAGE, raw)
    reply, form, value = message(_MESSAGE)(), given.form, given.value
    try:
        if given.has_array:
            reply.data.names.extend(map(str, given.names or ()))
            _write_array(getattr(reply.data, form), form, value)
        elif form == "jsonData":
            _write_value(reply.jsonData, in_json_types(value), 0)
        elif form == "customData":
            reply.customData.MergeFromString(value.SerializeToString())
        elif form == "binData":
            reply.binData = value.encode() if isinstance(value, str) else bytes(memoryview(value))
        elif form:
            reply.strData = value
        if given.meta is not None:
            reply.meta.SetInParent()
            meta = in_json_types(given.meta)
            for key, tag in meta.pop("tags", {}).items():
                _write_value(reply.meta.tags[key], tag, 1)
            json_format.ParseDict(meta, reply.meta, ignore_unknown_fields=True)
    except (DecodeError, *_JSON_ERRORS) as error:
        raise UnwritableResult(f"the result has no protobuf form: {one_line(str(error))}") from None
    return reply


def _write_array(proto: Any, form: str, array: Array) -> None:
    proto.SetInParent()
    if form == "tftensor":  # TensorFlow chooses between tensor_content and a list in the same way
        as_content = array.size > 1 and array.dtype.kind != "c" and array.dtype != np.uint16
        write_output(proto, Tensor("data", array.dtype.name, array), as_content=as_content)
    elif form == "tensor":
        proto.shape.extend(array.shape)
        proto.MergeFromString(encode_field(_VALUES_FIELD, as_doubles(array).tobytes()))
    else:
        array = np.atleast_1d(array)
        is_numeric = array.dtype.kind in "iufc"
        for item in as_doubles(array).tolist() if is_numeric else in_json_types(array):
            _write_value(proto.values.add(), item, 1)


def _write_value(proto: Any, value: Any, depth: int) -> None:
    """Fill in a protobuf Value. Unlike ParseDict, this refuses to round a whole number."""
    if isinstance(value, list | dict) and depth >= MAX_RANK:  # a caller's parser would refuse it
        raise ValueError(f"it is more than {MAX_RANK} levels deep")
    if isinstance(value, float):
        proto.number_value = value
    elif isinstance(value, list):
        proto.list_value.SetInParent()
        add = proto.list_value.values.add
        for item in value:
            _write_value(add(), item, depth + 1)
    elif isinstance(value, dict):
        proto.struct_value.SetInParent()
        for key, item in value.items():
            _write_value(proto.struct_value.fields[key], item, depth + 1)
    elif isinstance(value, bool):
        proto.bool_value = value
    elif isinstance(value, int):
        proto.number_value = as_double(value)
    elif value is None:
        proto.null_value = 0
    else:
        proto.string_value = value


def proto_from_json(name: str, given: Any) -> Any:
    """Return a caller's JSON as the message of that name. Raises InputError."""
    try:
        return json_format.ParseDict(given, message(name)())
    except _JSON_ERRORS as error:
        raise InputError(f"the JSON is not a {name}: {one_line(str(error))}") from None


def _result_from_json(name: str, given: Any) -> Any:
    try:
        return proto_from_json(name, in_json_types(given))
    except InputError as error:
        raise UnwritableResult(f"the result has no protobuf form: {error.message}") from None


def proto_to_json(result: Any) -> dict[str, Any]:
    """Return a protobuf in JSON's types. Raises UnwritableResult."""
    try:
        return json_format.MessageToDict(result)
    except _JSON_ERRORS as error:
        raise UnwritableResult(f"the result has no JSON form: {one_line(str(error))}") from None


def tftensor_json(array: Array) -> dict[str, Any]:
    """Return an array as a TensorProto in JSON's types."""
    _write_array(proto := message(_TENSOR)(), "tftensor", array)
    return proto_to_json(proto)


def request_for_hook(body: SeldonBody, operation: str) -> Any:
    """Return a request as the protobuf that a class's raw hook takes."""
    name = _REQUEST_TYPES.get(operation, _MESSAGE)
    given = proto_from_json(name, body.value) if body.transport == "rest" else body.value
    return user_message_class(name).FromString(given.SerializeToString())


@cache
def user_message_class(name: str) -> Any:
    """Return a message's class in protobuf's default pool: seldon-core's own, if that is imported.

    A class of our private pool would refuse the `ListValue` or `Any` that user code imports.
    """
    pool: Any = descriptor_pool.Default()
    with _default_pool_lock:
        if _file_of(pool, _MESSAGE) is None:
            _add_messages(pool)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


def _add_messages(pool: Any) -> None:
    """Add Seldon's messages to a pool, with TensorFlow's TensorProto if the pool has that."""
    seldon, tensors = (
        descriptor_pb2.FileDescriptorProto.FromString(message(name).DESCRIPTOR.file.serialized_pb)
        for name in (_MESSAGE, _TENSOR)
    )
    seldon.dependency.remove(tensors.name)
    if tensorflow_file := _file_of(pool, _TENSOR):
        seldon.dependency.append(tensorflow_file.name)
    else:  # TensorFlow may yet be imported, so our TensorProto must not take its name
        tensors.name, tensors.package = "cortex/seldon_tensors.proto", "seldon.tensorflow"
        _rename_tensor_types((*tensors.message_type, *seldon.message_type))
        pool.AddSerializedFile(tensors.SerializeToString())
        seldon.dependency.append(tensors.name)
    seldon.name = "cortex/seldon.proto"
    pool.AddSerializedFile(seldon.SerializeToString())


def _rename_tensor_types(messages: Iterable[Any]) -> None:
    for each in messages:
        for field in each.field:
            if field.type_name.startswith(".tensorflow."):
                field.type_name = ".seldon" + field.type_name
        _rename_tensor_types(each.nested_type)


def _file_of(pool: Any, name: str) -> Any:
    try:
        return pool.FindMessageTypeByName(name).file
    except KeyError:
        return None
