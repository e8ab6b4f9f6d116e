"""One array in NumPy's `.npy` format."""

import io
import math
from collections.abc import Mapping
from tokenize import TokenError

import numpy as np
from numpy.lib import format as npy

from cortex.lib.errors import InputError, NotAcceptable
from cortex.lib.tensor.array_likes import as_array
from cortex.lib.tensor.bounds import require_few_strings, too_many_elements
from cortex.lib.tensor.signature import Array
from cortex.lib.wording import listing

_HEADERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}
# No body bounds the other sizes of an empty array, and writing it as JSON would take memory.
_MAX_EMPTY_LISTS = 65_536


def read_npy(data: bytes, max_elements: int | None = None) -> Array:
    """A read-only view of `data`. The header is held to the body's length before it is used."""
    file = io.BytesIO(data)
    try:
        shape, fortran, dtype = _HEADERS[npy.read_magic(file)](file)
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
        if dtype.kind == "U":
            data[file.tell() :].decode("utf-32-be" if dtype.str[0] == ">" else "utf-32-le")
        return array.reshape(shape, order="F" if fortran else "C")
    except (ValueError, TypeError) as error:
        raise InputError(f"the .npy body cannot be read: {error}") from None


def write_npy(value: object) -> bytes:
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
