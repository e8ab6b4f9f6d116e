"""Finds the axis on which an output has its rows, before it is cut into one record for each.

An axis's length proves nothing: an output of [2 targets, 2 rows, 3 classes] has two such axes.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from msgspec.structs import replace

from cortex.lib.errors import InputError
from cortex.lib.tensor.signature import Dimension, Field, Shape, Signature, TensorType
from cortex.lib.wording import quote

Sizes = tuple[int, ...]


def rows_first(
    name: str, value: Any, signature: Signature, count: int, inputs: Iterable[Any] = ()
) -> Any | None:
    """Return an output with its `count` rows on the first axis, or None if they cannot be found.

    `inputs` are the values that the output was computed from.
    """
    sizes = sizes_of(value)
    declared = _declared_shape(name, signature.outputs, sizes)
    axis = _row_axis(sizes, declared, signature, count)
    if axis is None:
        # An output that nothing describes, of the very shape of an input, is laid out like it.
        is_like_input = declared is None and sizes in map(sizes_of, inputs)
        return value if is_like_input and sizes[:1] == (count,) else None
    return np.moveaxis(value, axis, 0) if axis else value


def has_rows_first(name: str, value: Any, signature: Signature, count: int) -> bool:
    """Return whether a batch's output has its `count` rows first, as far as its shapes tell."""
    sizes = sizes_of(value)
    declared = _declared_shape(name, signature.outputs, sizes)
    if sizes[:1] != (count,) or declared is None:
        return sizes[:1] == (count,)
    return _row_axis(sizes, declared, replace(signature, has_rows_first=True), count) == 0


def no_rows_error(name: str, value: Any, count: int, way_out: str) -> InputError:
    """Return the error for an output whose rows `rows_first` could not find."""
    return InputError(
        f"output {quote(name)} has the shape {list(sizes_of(value))}, and no axis of it is known "
        f"to have one row for each of the {count} sent; {way_out}"
    )


def sizes_of(value: Any) -> Sizes:
    """Return the shape of an array, or that of nested lists as their first items show it."""
    if isinstance(value, list):
        return (len(value), *sizes_of(value[0])) if value else (0,)
    return getattr(value, "shape", ())


def _declared_shape(name: str, fields: tuple[Field, ...], sizes: Sizes) -> Shape | None:
    """Return an output's declared shape, unless its real shape shows that to be wrong."""
    kind = next((field.type for field in fields if field.name == name), None)
    if not isinstance(kind, TensorType) or kind.shape is None or len(kind.shape) != len(sizes):
        return None
    pairs = zip(kind.shape, sizes, strict=True)
    return None if any(isinstance(x, int) and x != size for x, size in pairs) else kind.shape


def _row_axis(sizes: Sizes, declared: Shape | None, signature: Signature, count: int) -> int | None:
    shapes = [x.type.shape for x in signature.inputs if x.required and type(x.type) is TensorType]
    of_rows = {shape[0] for shape in shapes if shape}
    of_others = {each for shape in shapes if shape for each in shape[1:]}

    def may_be_rows(dimension: Dimension) -> bool:
        if dimension is None or dimension in of_rows:
            return True
        return isinstance(dimension, str) and dimension not in of_others

    dimensions = declared or (None,) * len(sizes)
    axes = [at for at, size in enumerate(sizes) if size == count and may_be_rows(dimensions[at])]
    named = [at for at in axes if isinstance(dimensions[at], str) and dimensions[at] in of_rows]
    if len(named) == 1:
        return named[0]
    if named[:1] == [0] or (count == 1 and sizes[:1] == (1,)):
        return 0
    if axes[:1] != [0]:
        return None
    if not signature.has_rows_first:
        return 0 if len(axes) == 1 else None
    # scikit-learn itself breaks the convention, with a matrix of probabilities for each target.
    may_be_stacked = declared is None and len(sizes) > 2 and 1 in axes
    return None if may_be_stacked else 0
