"""Reads and writes arrays in two binary formats: NumPy's .npy, and TensorFlow's TensorProto."""

import io
import math
from collections.abc import Mapping
from tokenize import TokenError
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.lib import format as npy

from cortex.lib.errors import InputError, NotAcceptable, TooLarge, UnwritableResult
from cortex.lib.protos.wire import encode_field
from cortex.lib.tensor.arrays import (
    BYTES,
    MAX_RANK,
    ConversionError,
    as_array,
    from_bfloat16_bits,
    to_array,
    to_bfloat16_bits,
)
from cortex.lib.tensor.inputs import (
    BodyLimits,
    count_elements,
    require_few_strings,
    too_many_elements,
)
from cortex.lib.tensor.results import Tensor
from cortex.lib.tensor.signature import Array
from cortex.lib.wording import listing, quote

_NPY_HEADERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}
# No body bounds the other sizes of an empty array, and writing it as JSON would take memory.
_MAX_EMPTY_LISTS = 65_536

MAX_MESSAGE_BYTES = 2**31 - 1  # protobuf's limit
_FLOAT_FIELDS = ("float_val", "double_val", "scomplex_val", "dcomplex_val")


def read_npy(data: bytes, max_elements: int | None = None) -> Array:
    """Return the array in a .npy body, as a read-only view of it. Raises InputError or TooLarge."""
    file = io.BytesIO(data)
    try:
        shape, fortran, dtype = _NPY_HEADERS[npy.read_magic(file)](file)
    except (ValueError, LookupError, TypeError, SyntaxError, TokenError, RecursionError):
        raise InputError("the body is not a .npy file; write it with numpy.save") from None
    if dtype.kind not in "biufUS" or not dtype.itemsize:
        raise InputError(f"a .npy body holds numbers or text, not {dtype}")
    if max_elements is not None and math.prod(shape) > max_elements:
        raise too_many_elements(max_elements)
    if max_elements is not None and dtype.kind in "US":
        require_few_strings(math.prod(shape))
    size, sent = math.prod(shape) * dtype.itemsize, len(data) - file.tell()
    if min(shape, default=0) < 0 or size != sent:
        raise InputError(f"the .npy header promises {size} bytes of data, and {sent} came")
    if not size and math.prod(filter(None, shape)) > _MAX_EMPTY_LISTS:
        raise InputError(f"an empty .npy array may have up to {_MAX_EMPTY_LISTS:,} rows")
    try:
        array = np.frombuffer(data, dtype, offset=file.tell())
        if dtype.kind == "U":  # NumPy does not check that text is valid Unicode
            data[file.tell() :].decode("utf-32-be" if dtype.str[0] == ">" else "utf-32-le")
        return array.reshape(shape, order="F" if fortran else "C")
    except (ValueError, TypeError) as error:
        raise InputError(f"the .npy body cannot be read: {error}") from None


def write_npy(value: object) -> bytes:
    """Return a result that is one array as a .npy file. Raises NotAcceptable."""
    if isinstance(value, Mapping):
        if len(value) != 1:
            raise NotAcceptable(f".npy holds one array, and the result has {listing(value)}")
        (value,) = value.values()
    try:
        array = as_array(value)
        if array.dtype.kind == "O" and all(type(cell) is str for cell in array.flat):
            array = array.astype(str)
        file = io.BytesIO()
        np.save(file, array, allow_pickle=False)
    except (ValueError, NotImplementedError):
        raise NotAcceptable("the result is not one array, so it has no .npy form") from None
    return file.getvalue()


class DataType(Struct, frozen=True):
    """Describes one of TensorFlow's types, and how a TensorProto holds it."""

    number: int
    name: str
    dtype: np.dtype[Any]  # as predictors see it
    packed: np.dtype[Any]  # in tensor_content
    field: str  # holds the values when tensor_content does not, such as "float_val"


def _type(number: int, name: str, field: str, dtype: Any = None, packed: Any = None) -> DataType:
    visible = np.dtype(name if dtype is None else dtype)
    return DataType(number, name, visible, np.dtype(packed or visible).newbyteorder("<"), field)


STRING = _type(7, "string", "string_val", BYTES, object)
BFLOAT16 = _type(14, "bfloat16", "half_val", "float32", "uint16")
DATA_TYPES = {
    each.number: each
    for each in (
        _type(1, "float32", "float_val"),
        _type(2, "float64", "double_val"),
        _type(3, "int32", "int_val"),
        _type(4, "uint8", "int_val"),
        _type(5, "int16", "int_val"),
        _type(6, "int8", "int_val"),
        STRING,
        _type(8, "complex64", "scomplex_val"),
        _type(9, "int64", "int64_val"),
        _type(10, "bool", "bool_val"),
        _type(11, "qint8", "int_val", "int8"),
        _type(12, "quint8", "int_val", "uint8"),
        _type(13, "qint32", "int_val", "int32"),
        BFLOAT16,
        _type(15, "qint16", "int_val", "int16"),
        _type(16, "quint16", "int_val", "uint16"),
        _type(17, "uint16", "int_val"),
        _type(18, "complex128", "dcomplex_val"),
        _type(19, "float16", "half_val"),
        _type(22, "uint32", "uint32_val"),
        _type(23, "uint64", "uint64_val"),
    )
}
DATA_TYPES_BY_NAME = {each.name: each for each in DATA_TYPES.values()}


def check_tensor_sizes(protos: Mapping[str, Any], limits: BodyLimits) -> None:
    """Raise TooLarge if a caller's TensorProtos, by name, would be over the limits once read.

    A short list of values is padded to fill its shape, so call this before `read_tensor`.
    """
    elements = size = texts = 0
    for name, proto in protos.items():
        try:
            count = count_elements(
                [x.size for x in proto.tensor_shape.dim], limits.max_tensor_elements
            )
        except ConversionError as error:
            raise error.in_input(name) from None
        elements += count
        if (kind := DATA_TYPES.get(proto.dtype)) is STRING:
            strings, texts = proto.string_val, texts + count
            size += (count - len(strings)) * (len(strings[-1]) + 1 if strings else 1)
        elif kind and not proto.tensor_content:
            given = len(getattr(proto, kind.field))
            size += max(count - given, 0) * kind.packed.itemsize
    if elements > limits.max_tensor_elements:
        raise too_many_elements(limits.max_tensor_elements)
    if size > limits.max_body_size:
        raise TooLarge(
            f"the shapes ask for over {limits.max_body_size} bytes (limits.max_body_size)"
        )
    require_few_strings(texts)


def read_tensor(proto: Any, view: memoryview | None = None) -> Array:
    """Return a TensorProto as a writable array. Raises ValueError.

    A `view` replaces `tensor_content`. It is not copied, so the array may then be read-only.
    """
    kind = DATA_TYPES.get(proto.dtype)
    if kind is None:
        raise ValueError(f"its type, number {proto.dtype}, has no form in NumPy")
    shape = [dim.size for dim in proto.tensor_shape.dim]
    if len(shape) > MAX_RANK or min(shape, default=0) < 0:
        raise ValueError(f"its shape has a negative size or over {MAX_RANK} dimensions")
    count = math.prod(shape)
    if count * kind.packed.itemsize > MAX_MESSAGE_BYTES:
        raise ValueError(f"its shape {shape} is over the limit of 2 GiB")
    if content := view or proto.tensor_content:
        if kind is STRING or len(content) != count * kind.packed.itemsize:
            raise ValueError(f"its {len(content)} bytes are not {count} values of {kind.name}")
        values = np.frombuffer(content, kind.packed)
        if kind.dtype.kind == "b" and values.view(np.uint8).max() > 1:
            raise ValueError("each of its bytes must be 0 or 1")
        values = values if view else values.copy()
    else:
        values = _padded(_typed_values(getattr(proto, kind.field), kind), count)
    return unpack(values.reshape(shape), kind)


def write_tensor(proto: Any, packed: Array, kind: DataType) -> None:
    """Fill a TensorProto with packed values, in the form that is quickest to write."""
    _set_type_and_shape(proto, packed, kind)
    if kind is STRING:
        proto.string_val.extend(packed.flat)
    else:
        proto.tensor_content = packed.tobytes()


def write_output(proto: Any, tensor: Tensor, *, as_content: bool) -> None:
    """Fill a TensorProto for a caller: in typed fields, which all clients read, or `as_content`."""
    kind = DATA_TYPES_BY_NAME.get(tensor.type) or DATA_TYPES_BY_NAME.get(tensor.array.dtype.name)
    if kind is None:
        raise UnwritableResult(f"TensorFlow has no type for the output {quote(tensor.name)}")
    array = to_array(tensor.array, BYTES) if kind is STRING else tensor.array
    packed = pack(tensor.name, array, kind)
    if as_content or kind is STRING:
        write_tensor(proto, packed, kind)
        return
    _set_type_and_shape(proto, packed, kind)
    if kind.field in _FLOAT_FIELDS:  # their encoding is the array's own bytes
        number = proto.DESCRIPTOR.fields_by_name[kind.field].number
        proto.MergeFromString(encode_field(number, packed.tobytes()))
    else:
        flat = packed.ravel()
        getattr(proto, kind.field).extend(
            (flat.view("<u2") if kind.field == "half_val" else flat).tolist()
        )


def pack(name: str, array: Array, kind: DataType) -> Array:
    """Return the input `name`, which is of `kind.dtype` already, as TensorFlow holds it."""
    return to_bfloat16_bits(name, array) if kind is BFLOAT16 else np.asarray(array, kind.packed)


def unpack(packed: Array, kind: DataType) -> Array:
    """Return values that TensorFlow holds as an array of `kind.dtype`."""
    return from_bfloat16_bits(packed) if kind is BFLOAT16 else packed


def _set_type_and_shape(proto: Any, packed: Array, kind: DataType) -> None:
    proto.dtype = kind.number
    proto.tensor_shape.SetInParent()
    for size in packed.shape:
        proto.tensor_shape.dim.add(size=size)


def _typed_values(field: Any, kind: DataType) -> Array:
    if kind is STRING:
        return np.fromiter(field, object, len(field))
    if kind.dtype.kind == "c":
        if len(field) % 2:
            raise ValueError("its complex values are not in pairs")
        return np.array(field, np.finfo(kind.packed).dtype).view(kind.packed)
    if kind.field not in ("int_val", "half_val"):
        return np.array(field, kind.packed)
    wide = np.array(field, np.int32)
    narrow = wide.astype(np.uint16 if kind.field == "half_val" else kind.packed)
    if (narrow != wide).any():
        raise ValueError(f"it has values that do not fit {kind.name}")
    return narrow.view(kind.packed)


def _padded(values: Array, count: int) -> Array:
    """Return `count` values. A short list repeats its last value, and an empty one means zeros."""
    if len(values) > count:
        raise ValueError(f"it has {len(values)} values for a shape that holds {count}")
    if len(values) == count:
        return values
    whole = np.empty(count, values.dtype)
    whole[: len(values)] = values
    whole[len(values) :].fill(values[-1] if len(values) else b"" if values.dtype == object else 0)
    return whole
