"""Seldon's messages in protobuf's default pool, for hooks that build their own.

Those of the private pool would refuse the `ListValue` or `Any` that user code imports.
"""

import threading
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from cortex.lib.protos.messages import POOL
from cortex.lib.wire.seldon_proto import MESSAGE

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
