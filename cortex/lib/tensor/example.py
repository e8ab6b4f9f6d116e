"""A made-up request that fits a signature."""

import math

from cortex.lib.tensor.signature import Field, MapType, SequenceType, TensorType, ValueType

MAX_VALUES = 256

_CELLS: dict[str, object] = {"f": 0.0, "b": False, "O": "text", "S": "text"}


def made_up_request(inputs: tuple[Field, ...], limit: int = MAX_VALUES) -> dict[str, object] | None:
    """None if it would have more values than that."""
    required = [field for field in inputs if field.required] or list(inputs)
    if sum(_count(field.type) for field in required) > limit:
        return None
    if len(required) > 1 and all(_is_column(field.type) for field in required):
        return {field.name: _value(field.type, bare=True) for field in required}
    return {field.name: _value(field.type) for field in required}


def _sizes(kind: TensorType) -> list[int]:
    return [size if isinstance(size, int) else 1 for size in kind.shape or ()]


def _count(kind: ValueType) -> float:
    if isinstance(kind, TensorType):
        return math.prod(max(size, 1) for size in _sizes(kind))
    if isinstance(kind, SequenceType):
        return _count(kind.item)
    return 1 if isinstance(kind, MapType) else math.inf


def _is_column(kind: ValueType) -> bool:
    return isinstance(kind, TensorType) and (kind.shape or ())[1:] == (1,) and _sizes(kind)[0] == 1


def _value(kind: ValueType, bare: bool = False) -> object:
    if isinstance(kind, SequenceType):
        return [_value(kind.item)]
    if isinstance(kind, MapType):
        return {str(_value(kind.key)): _value(kind.value)}
    assert isinstance(kind, TensorType)
    value = _CELLS.get(kind.dtype.kind, 0)
    for size in () if bare else reversed(_sizes(kind)):
        value = [value] * size
    return value
