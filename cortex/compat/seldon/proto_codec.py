"""Seldon's messages as protobufs."""

import threading
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from google.protobuf import any_pb2, descriptor_pb2, descriptor_pool, json_format, message_factory
from google.protobuf.message import DecodeError

from cortex.compat.seldon.messages import (
    AGGREGATE,
    FEEDBACK,
    Allowance,
    Feedback,
    Message,
    Whole,
    as_double,
    as_doubles,
    exact_array,
    no_array,
    no_payload,
    plain,
    require_count,
)
from cortex.config.spec import Limits
from cortex.lib.errors import InputError, UnwritableResult
from cortex.lib.protos import messages as fields
from cortex.lib.protos.messages import POOL, message
from cortex.lib.tensor.arrays import MAX_RANK, ConversionError, at_index
from cortex.lib.tensor.binary import write_output
from cortex.lib.tensor.results import Tensor
from cortex.lib.tensor.signature import Array
from cortex.lib.wording import one_line

MESSAGE = "seldon.protos.SeldonMessage"
_TAKES = {FEEDBACK: "seldon.protos.Feedback", AGGREGATE: "seldon.protos.SeldonMessageList"}
_VALUES = 2  # the field of a Tensor
_JSON_ERRORS = (json_format.Error, TypeError, ValueError, OverflowError, RecursionError)


def request_type(operation: str) -> str:
    return _TAKES.get(operation, MESSAGE)


class ProtoReader:
    """For one request. Raises HTTPError."""

    def __init__(self, limits: Limits) -> None:
        self._allowance = Allowance(limits)

    def read(self, operation: str, given: Any) -> Message | list[Message] | Feedback:
        if operation == FEEDBACK:
            request, truth = (self._message(x, True) for x in (given.request, given.truth))
            return Feedback(request, truth, given.reward, dict(given.response.meta.routing))
        if operation != AGGREGATE:
            return self._message(given, False)
        require_count(given.seldonMessages)
        return [self._message(each, False) for each in given.seldonMessages]

    def _message(self, given: Any, is_optional: bool) -> Message:
        form, meta = given.WhichOneof("data_oneof") or "", self._meta(given.meta)
        if not form and not is_optional:
            raise no_payload()
        value = getattr(given, form, None)
        if form == "data":
            if (form := given.data.WhichOneof("data_oneof")) is None and not is_optional:
                raise no_array()
            form = form or "ndarray"
            try:
                value = self._array(form, getattr(given.data, form))
            except ConversionError as misfit:
                raise InputError(f"data.{form}{at_index(misfit.index)}: {misfit.problem}") from None
        elif form == "jsonData":
            value = self._value(given.jsonData)
        elif form == "customData":  # of the class that user code imports
            value = any_pb2.Any.FromString(given.customData.SerializeToString())
        return Message(form, value, list(given.data.names), meta)

    def _meta(self, given: Any) -> dict[str, Any]:
        """protobuf's own JSON refuses a tag that is NaN."""
        if not given.ByteSize():
            return {}
        rest = type(given)()
        rest.CopyFrom(given)
        rest.ClearField("tags")
        tags = self._members(given.tags)
        return json_format.MessageToDict(rest) | ({"tags": tags} if tags else {})

    def _array(self, form: str, given: Any) -> Array:
        if form == "tftensor":
            return self._allowance.tftensor(given)
        if form == "tensor":
            return self._allowance.shaped(_tensor_values(given), given.shape)
        return exact_array(self._items(given))

    def _items(self, given: Any) -> list[Any]:
        items = list(map(self._value, given.values))
        self._allowance.take(sum(type(each) is not list for each in items))
        return items

    def _members(self, given: Any) -> dict[str, Any]:
        self._allowance.take(len(given))
        return {key: self._value(value) for key, value in given.items()}

    def _value(self, given: Any) -> Any:
        if (kind := given.WhichOneof("kind")) == "list_value":
            return self._items(given.list_value)
        if kind == "struct_value":
            return self._members(given.struct_value.fields)
        return None if kind in (None, "null_value") else getattr(given, kind)


def write_message(given: Message | Whole) -> Any:
    """Raises UnwritableResult."""
    if isinstance(given, Whole):
        is_built = hasattr(given.message, "SerializeToString")
        return given.message if is_built else result_from_json(MESSAGE, given.message)
    reply, form, value = message(MESSAGE)(), given.form, given.value
    try:
        if given.has_array:
            reply.data.names.extend(map(str, given.names or ()))
            _write_array(getattr(reply.data, form), form, value)
        elif form == "jsonData":
            _write_value(reply.jsonData, plain(value), 0)
        elif form == "customData":
            reply.customData.MergeFromString(value.SerializeToString())
        elif form == "binData":
            reply.binData = value.encode() if isinstance(value, str) else bytes(memoryview(value))
        elif form:
            reply.strData = value
        if given.meta is not None:
            _write_meta(reply.meta, plain(given.meta))
    except (DecodeError, *_JSON_ERRORS) as error:
        raise UnwritableResult(f"the result has no protobuf form: {one_line(str(error))}") from None
    return reply


def from_json(name: str, given: Any) -> Any:
    """A caller's."""
    try:
        return json_format.ParseDict(given, message(name)())
    except _JSON_ERRORS as error:
        raise InputError(f"the JSON is not a {name}: {one_line(str(error))}") from None


def result_from_json(name: str, given: Any) -> Any:
    try:
        return from_json(name, plain(given))
    except InputError as error:
        raise UnwritableResult(f"the result has no protobuf form: {error.message}") from None


def to_json(result: Any) -> dict[str, Any]:
    try:
        return json_format.MessageToDict(result)
    except _JSON_ERRORS as error:
        raise UnwritableResult(f"the result has no JSON form: {one_line(str(error))}") from None


def tftensor_json(array: Array) -> dict[str, Any]:
    _write_array(proto := message("tensorflow.TensorProto")(), "tftensor", array)
    return to_json(proto)


def _tensor_values(tensor: Any) -> Array:
    """Written again they are one packed run, which is far quicker to take than each value."""
    with suppress(fields.UnsupportedEncoding):
        _, runs = fields.split(memoryview(tensor.SerializeToString()), _VALUES)
        if len(runs) == 1:
            return np.frombuffer(runs[0], "<f8").copy()
    return np.array(tensor.values, np.float64)


def _write_array(proto: Any, form: str, array: Array) -> None:
    proto.SetInParent()
    if form == "tftensor":  # in the field that TensorFlow would choose
        as_content = array.size > 1 and array.dtype.kind != "c" and array.dtype != np.uint16
        write_output(proto, Tensor("data", array.dtype.name, array), as_content=as_content)
    elif form == "tensor":
        proto.shape.extend(array.shape)
        proto.MergeFromString(fields.sized(_VALUES, as_doubles(array).tobytes()))
    else:
        array = np.atleast_1d(array)
        for item in as_doubles(array).tolist() if array.dtype.kind in "iufc" else plain(array):
            _write_value(proto.values.add(), item, 1)


def _write_value(proto: Any, value: Any, depth: int) -> None:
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


def _write_meta(proto: Any, meta: dict[str, Any]) -> None:
    proto.SetInParent()
    for key, value in meta.pop("tags", {}).items():
        _write_value(proto.tags[key], value, 1)
    json_format.ParseDict(meta, proto, ignore_unknown_fields=True)


# Seldon's messages in protobuf's default pool, for hooks that build their own.
#
# Those of the private pool would refuse the `ListValue` or `Any` that user code imports.

_TENSOR = "tensorflow.TensorProto"
_lock = threading.Lock()  # guards the look into the pool, and what is then added


@cache
def public(name: str) -> Any:
    """seldon-core's own class, if user code has imported that."""
    pool: Any = descriptor_pool.Default()
    with _lock:
        if _file_of(pool, MESSAGE) is None:
            _add_to(pool)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


def _add_to(pool: Any) -> None:
    """TensorFlow may yet be imported, so a TensorProto that is not its own takes another name."""
    seldon, tensors = (_copy(_file_of(POOL, name)) for name in (MESSAGE, _TENSOR))
    seldon.dependency.remove(tensors.name)
    if theirs := _file_of(pool, _TENSOR):
        seldon.dependency.append(theirs.name)
    else:
        tensors.name, tensors.package = "cortex/seldon_tensors.proto", "seldon.tensorflow"
        for each in (*tensors.message_type, *seldon.message_type):
            _rename(each)
        pool.AddSerializedFile(tensors.SerializeToString())
        seldon.dependency.append(tensors.name)
    seldon.name = "cortex/seldon.proto"
    pool.AddSerializedFile(seldon.SerializeToString())


def _rename(message: Any) -> None:
    for field in message.field:
        if field.type_name.startswith(".tensorflow."):
            field.type_name = ".seldon" + field.type_name
    for each in message.nested_type:
        _rename(each)


def _file_of(pool: Any, name: str) -> Any:
    try:
        return pool.FindMessageTypeByName(name).file
    except KeyError:
        return None


def _copy(file: Any) -> Any:
    return descriptor_pb2.FileDescriptorProto.FromString(file.serialized_pb)
