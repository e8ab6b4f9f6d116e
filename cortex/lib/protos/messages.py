"""Gives the message classes of the .proto files here, which `make descriptors` compiles.

The classes stay out of protobuf's default pool, where a predictor that imports TensorFlow would
find their names taken. Messages cross between pools as bytes.
"""

from functools import cache
from pathlib import Path
from typing import Any

from google.protobuf import (
    any_pb2,
    descriptor_pb2,
    descriptor_pool,
    empty_pb2,
    message_factory,
    struct_pb2,
    wrappers_pb2,
)
from google.protobuf.message import DecodeError

from cortex.lib.errors import InputError, TooLarge
from cortex.lib.protos.wire import UnsupportedEncoding, has_more_fields

DESCRIPTORS = Path(__file__).with_name("descriptors.binpb")
# The limit for a caller's message. A field of two bytes may take a hundred once it is parsed.
MAX_FIELDS = 4_000_000

POOL: Any = descriptor_pool.DescriptorPool()


def add_descriptors(path: Path) -> None:
    """Make the messages of a compiled descriptor set available to `message`."""
    for file in descriptor_pb2.FileDescriptorSet.FromString(path.read_bytes()).file:
        POOL.AddSerializedFile(file.SerializeToString())


for _well_known in (any_pb2, empty_pb2, struct_pb2, wrappers_pb2):
    POOL.AddSerializedFile(_well_known.DESCRIPTOR.serialized_pb)
add_descriptors(DESCRIPTORS)


@cache
def message(full_name: str) -> Any:
    """Return the class of a message, such as "tensorflow.TensorProto"."""
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(full_name))


def parse(kind: Any, data: bytes) -> Any:
    """Return a caller's message, of the class `kind`. Raises InputError or TooLarge."""
    try:
        if len(data) > 2 * MAX_FIELDS and has_more_fields(data, kind.DESCRIPTOR, MAX_FIELDS):
            raise TooLarge(
                f"the message has more than {MAX_FIELDS:,} fields; "
                "send fewer rows, or numbers as a tensor"
            )
        return kind.FromString(data)
    except (DecodeError, UnsupportedEncoding):
        raise InputError(f"the message cannot be read as {kind.DESCRIPTOR.full_name}") from None
