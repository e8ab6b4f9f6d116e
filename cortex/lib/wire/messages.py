"""Message classes for the `.proto` files here.

They stay out of protobuf's default pool, where a predictor that imports TensorFlow would find
their names taken. Messages cross between pools as bytes.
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
from cortex.lib.wire.fields import Unsplit, has_more_fields

DESCRIPTORS = Path(__file__).with_name("descriptors.binpb")
# A field of two bytes may take a hundred once it is parsed.
MAX_FIELDS = 4_000_000

POOL: Any = descriptor_pool.DescriptorPool()
for _known in (any_pb2, empty_pb2, struct_pb2, wrappers_pb2):
    POOL.AddSerializedFile(_known.DESCRIPTOR.serialized_pb)
for _file in descriptor_pb2.FileDescriptorSet.FromString(DESCRIPTORS.read_bytes()).file:
    POOL.AddSerializedFile(_file.SerializeToString())


@cache
def message(full_name: str) -> Any:
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(full_name))


def parse(kind: Any, data: bytes) -> Any:
    """A caller's message, of the class `kind`."""
    try:
        if len(data) > 2 * MAX_FIELDS and has_more_fields(data, kind.DESCRIPTOR, MAX_FIELDS):
            raise TooLarge(
                f"the message has more than {MAX_FIELDS:,} fields; "
                "send fewer rows, or numbers as a tensor"
            )
        return kind.FromString(data)
    except (DecodeError, Unsplit):
        raise InputError(f"the message cannot be read as {kind.DESCRIPTOR.full_name}") from None
