"""Defines the requests, replies and tensors of Open Inference (V2), apart from any transport."""

import math
import struct
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
from msgspec import Raw, Struct

from cortex.lib.errors import InputError, UnwritableResult
from cortex.lib.tensor.arrays import (
    ANY,
    BYTES,
    TEXT,
    ConversionError,
    from_bfloat16_bits,
    object_array,
    to_array,
    to_bfloat16_bits,
)
from cortex.lib.tensor.binding import UNDECLARED, DeclaredSignature, TensorBody
from cortex.lib.tensor.converters import decode_json_cells, decode_strings
from cortex.lib.tensor.inputs import (
    RequestTensors,
    count_elements,
    require_distinct,
    require_few_strings,
    too_many_elements,
)
from cortex.lib.tensor.json_codec import TensorReader, read_array, read_json
from cortex.lib.tensor.results import Tensor, as_tensor_fields
from cortex.lib.tensor.signature import Array, Field, TensorType
from cortex.lib.wording import quote, suggest
from cortex.models.registry import ModelDescription

MAX_TENSORS = 10_000
TOO_MANY_TENSORS = f"a request names at most {MAX_TENSORS:,} tensors"

Parameters = dict[str, Any]

# Clients mark a request that is a pandas frame, and a column of it whose cells are JSON text. They
# write JSON for any column of objects that are not all text, such as one of lists.
_FRAME, JSON_CELLS = "pd", "pd_json"
_STRING_LENGTH = struct.Struct("<I")  # comes before each string in the raw form


class Datatype(Struct, frozen=True):
    """Describes one of the protocol's datatypes."""

    name: str
    type: str  # its name in a TensorType
    dtype: np.dtype[Any]  # the type of an array that holds such values
    packed: np.dtype[Any]  # the type of the values in a binary tensor
    field: str | None  # the field of gRPC's `contents` that holds such values


def _datatype(name: str, kind: str, field: str | None) -> Datatype:
    dtype = np.dtype(kind)
    return Datatype(name, kind, dtype, dtype.newbyteorder("<"), field and f"{field}_contents")


STRINGS = Datatype("BYTES", "string", np.dtype(object), np.dtype(object), "bytes_contents")
BF16 = Datatype("BF16", "bfloat16", np.dtype("float32"), np.dtype("<u2"), None)
DATATYPES = {
    each.name: each
    for each in (
        _datatype("BOOL", "bool", "bool"),
        *(_datatype(f"INT{bits}", f"int{bits}", "int") for bits in (8, 16, 32)),
        _datatype("INT64", "int64", "int64"),
        *(_datatype(f"UINT{bits}", f"uint{bits}", "uint") for bits in (8, 16, 32)),
        _datatype("UINT64", "uint64", "uint64"),
        _datatype("FP16", "float16", None),
        BF16,
        _datatype("FP32", "float32", "fp32"),
        _datatype("FP64", "float64", "fp64"),
        STRINGS,
    )
}
BY_TYPE = {each.type: each for each in DATATYPES.values()}
BY_TYPE |= {f"q{name}": BY_TYPE[name] for name in ("int8", "uint8", "int16", "uint16", "int32")}
BY_TYPE["float8e4m3fn"] = BY_TYPE["float32"]  # its arrays are float32


class InferInput(Struct):
    """Holds one tensor of a request, with its data not yet converted."""

    name: str
    datatype: str
    shape: list[int]
    # JSON gives a value, or if it is long its text as Raw. gRPC's `contents` gives a list or an
    # array. The raw form gives a memoryview.
    data: Any = None
    parameters: Parameters | None = None

    @property
    def kind(self) -> Datatype:
        """Return the datatype, which may be named in any letter case. Raises InputError."""
        if kind := DATATYPES.get(self.datatype) or DATATYPES.get(self.datatype.upper()):
            return kind
        problem = f"unknown datatype {quote(self.datatype)}; {suggest(self.datatype, DATATYPES)}"
        raise InputError(f"input {quote(self.name)}: {problem}")

    def values(self) -> Any:
        """Return the data, with any JSON text parsed."""
        return read_json(bytes(self.data)) if type(self.data) is Raw else self.data

    def array(self, wanted: TensorType | None = None, fill: object = None) -> Array:
        """Return an array of the tensor's own type and shape. Raises ConversionError.

        Numbers in the raw form are not copied. `fill` replaces each null.
        """
        kind = self.kind
        return self._array(BYTES if kind is STRINGS else kind.dtype, fill)

    def model_input(self, wanted: TensorType | None, fill: object) -> Array:
        """Return the array for a model with no code, to which BYTES may carry cells of any type."""
        if wanted is None or self.kind is not STRINGS:
            return self.array(wanted, fill)
        if self.parameters and self.parameters.get("content_type") == JSON_CELLS:
            return decode_json_cells(self._array(ANY, fill))
        if wanted.dtype is ANY:
            return decode_strings(self._array(ANY, fill), wanted)
        is_text = wanted.dtype is TEXT and type(self.data) is list
        return self._array(TEXT if is_text and set(map(type, self.data)) == {str} else BYTES, fill)

    def _array(self, dtype: np.dtype[Any], fill: object) -> Array:
        kind, data, count = self.kind, self.data, math.prod(self.shape)
        if type(data) is memoryview:
            return _from_raw(data, kind, count).reshape(self.shape)
        if type(data) is Raw:
            data = read_array(bytes(data), kind.dtype)
        elif data is None:
            raise ConversionError('has no "data"')
        if fill is None and kind.dtype.kind == "f":
            fill = math.nan
        array = object_array(data) if dtype is ANY else to_array(data, dtype, fill)
        if array.size != count or (array.ndim > 1 and count and list(array.shape) != self.shape):
            got = f"{array.size} values" if array.ndim < 2 else f"the shape {list(array.shape)}"
            raise ConversionError(f"its data has {got}, and its shape {self.shape} needs {count}")
        if kind is BF16:
            array = from_bfloat16_bits(to_bfloat16_bits(self.name, array))
        return array.reshape(self.shape)


class RequestedOutput(Struct):
    """Names an output that a request asks for."""

    name: str
    parameters: Parameters | None = None


class InferRequest(Struct):
    """Holds an inference request. JSON is decoded straight into it."""

    inputs: list[InferInput]
    id: str | None = None
    parameters: Parameters | None = None
    outputs: list[RequestedOutput] | None = None

    def check(self, limit: int, *, open_sizes: bool = False) -> None:
        """Hold the shapes to the limits, before any array is made. `open_sizes` allows -1."""
        if len(self.inputs) + len(self.outputs or ()) > MAX_TENSORS:
            raise InputError(TOO_MANY_TENSORS)
        total = strings = 0
        for each in self.inputs:
            each.datatype = each.kind.name
            shape = [1 if size == -1 else size for size in each.shape] if open_sizes else each.shape
            try:
                count = count_elements(shape, limit)
            except ConversionError as error:
                raise error.in_input(each.name) from None
            total += count
            strings += count if each.datatype == STRINGS.name else 0
        if total > limit:
            raise too_many_elements(limit)
        require_few_strings(strings)


class InferBody(TensorBody):
    """Gives a predictor the tensors of an inference request."""

    __slots__ = ("declared", "limit", "more", "request")

    def __init__(
        self,
        request: InferRequest,
        limit: int,
        declared: DeclaredSignature = UNDECLARED,
        more: Iterator[InferRequest] | None = None,
    ) -> None:
        self.request, self.limit, self.declared = request, limit, declared
        self.more = more  # the rest of a stream, for a predictor that takes it all in one call

    def tensors(self, reader: TensorReader) -> RequestTensors:
        self.request.check(self.limit)
        inputs = self.request.inputs
        if len(named := {each.name: each for each in inputs}) < len(inputs):
            require_distinct([each.name for each in inputs], "input")
        parameters = self.request.parameters
        if reader is self.declared.reader:  # a predictor with code gets the tensors as they are
            return RequestTensors(named, InferInput.array, parameters=parameters)
        is_frame = parameters is not None and parameters.get("content_type") == _FRAME
        return RequestTensors(
            named, InferInput.model_input, parameters=parameters, is_frame=is_frame
        )


class InferOutput(Struct):
    """Holds one tensor of a reply."""

    name: str
    datatype: str
    shape: list[int]
    data: Any  # an array, or JSON's values from a predictor that is written for this protocol
    parameters: Parameters | None = None

    def array(self) -> Array:
        """Return the data as a flat array, with strings as bytes. Raises UnwritableResult."""
        kind = DATATYPES[self.datatype]
        try:
            fill = math.nan if kind.dtype.kind == "f" else None
            return to_array(self.data, BYTES if kind is STRINGS else kind.dtype, fill).ravel()
        except ConversionError as error:
            problem = f"the output {quote(self.name)} is not {kind.name}: {error.problem}"
            raise UnwritableResult(problem) from None

    def raw(self) -> bytes | memoryview:
        """Return the data in the raw form, which may be a view of the array."""
        array, kind = self.array(), DATATYPES[self.datatype]
        if kind is STRINGS:
            return b"".join(_STRING_LENGTH.pack(len(cell)) + cell for cell in array)
        packed = to_bfloat16_bits(self.name, array) if kind is BF16 else array
        return packed.astype(kind.packed, copy=False).view(np.uint8).data


class InferReply(Struct):
    """Holds the reply to an inference request."""

    model_name: str
    model_version: str | None
    id: str
    outputs: list[InferOutput]
    parameters: Parameters | None = None
    headers: dict[str, str] = {}  # for HTTP's headers, or gRPC's trailing metadata


def output_of(tensor: Tensor) -> InferOutput:
    """Return a result's tensor as an output. Raises UnwritableResult."""
    if (kind := BY_TYPE.get(tensor.type)) is None:
        problem = f"the output {quote(tensor.name)} is {tensor.type}, which V2 cannot carry"
        raise UnwritableResult(problem)
    return InferOutput(tensor.name, kind.name, list(tensor.array.shape), tensor.array)


def model_metadata(model: ModelDescription) -> dict[str, Any]:
    """Return a model's metadata as this protocol has it. An unknown rank is shown as [-1]."""
    return model.message or {
        "name": model.name,
        "versions": model.versions,
        "platform": model.platform,
        "inputs": _tensor_metadata(model.signature.inputs, outputs=False),
        "outputs": _tensor_metadata(model.signature.outputs, outputs=True),
    }


def _tensor_metadata(fields: tuple[Field, ...], *, outputs: bool) -> list[dict[str, Any]]:
    described = []
    for name, kind in as_tensor_fields(fields, outputs=outputs):
        sizes = (None,) if kind.shape is None else kind.shape
        if datatype := BY_TYPE.get(kind.name):
            shape = [size if isinstance(size, int) else -1 for size in sizes]
            described.append({"name": name, "datatype": datatype.name, "shape": shape})
    return described


def raw_strings(data: memoryview) -> Iterator[bytes]:
    """Yield the strings of a tensor in the raw form. Raises ConversionError."""
    at, size = 0, len(data)
    while at < size:
        start = at + _STRING_LENGTH.size
        if start > size or (at := start + _STRING_LENGTH.unpack_from(data, at)[0]) > size:
            raise ConversionError("its last string is cut short")
        yield bytes(data[start:at])


def _from_raw(data: memoryview, kind: Datatype, count: int) -> Array:
    if kind is STRINGS:
        cells = list(islice(raw_strings(data), count + 1))
        if len(cells) != count:
            raise ConversionError(f"its bytes are not the {count} strings that its shape needs")
        return np.fromiter(cells, object, count)
    if len(data) != count * kind.packed.itemsize:
        raise ConversionError(
            f"its {len(data)} bytes are not the {count} of {kind.name} that its shape needs"
        )
    array = np.frombuffer(data, kind.packed)
    if kind.dtype.kind == "b" and array.view(np.uint8).max(initial=0) > 1:
        raise ConversionError("each of its bytes must be 0 or 1")
    return from_bfloat16_bits(array) if kind is BF16 else array
