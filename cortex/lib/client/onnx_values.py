"""Describes what is known of an ONNX graph's tensors before it runs, and where their rows lie.

The requests of one batch have the same shape after the first axis. So a tensor either has one axis
that holds the rows, each computed from its own row of input, or is the same for every request.
"""

import math
from collections.abc import Sequence
from enum import Enum
from itertools import zip_longest
from typing import Any

import numpy as np
from msgspec import Struct

MAX_ITEMS = 64  # A larger tensor of integers is data, and not a shape or a list of axes.
INT32, INT64 = 6, 7  # in ONNX's numbering of types


class RowCount(Enum):
    """The number of rows in a run, which differs between a batch and its requests."""

    ROWS = "rows"


ROWS = RowCount.ROWS

# None is a number that is not known here, but depends neither on the rows nor on their count.
Size = int | RowCount | None
Sizes = tuple[Size, ...]


class Unproven(Exception):
    """The rows may affect each other, or too little is known to rule that out."""


def require(condition: object) -> None:
    """Raise Unproven unless the condition holds."""
    if not condition:
        raise Unproven


class Value(Struct, frozen=True):
    """A tensor's shape and, if it is a few integers such as a shape, its items in order."""

    shape: Sizes
    items: Sizes | None = None

    @property
    def has_rows(self) -> bool:
        return ROWS in self.shape

    @property
    def has_row_count(self) -> bool:
        return ROWS in (self.items or ())

    def flat_items(self) -> Sizes:
        """Return the items of a small tensor, with None for each that is not known."""
        require(is_small(self.shape))
        return self.items or (None,) * math.prod(known_sizes(self.shape))

    def array(self) -> Any:
        """Return the items of a small tensor as a NumPy array of its shape."""
        return np.array(self.flat_items(), object).reshape(known_sizes(self.shape))


def from_array(items: Any) -> Value:
    """Describe a tensor whose items are those of a NumPy array."""
    array = np.asarray(items, object)
    require(is_small(array.shape) or ROWS not in array.flat)
    return Value(array.shape, tuple(array.flat) if is_small(array.shape) else None)


def is_small(shape: Sizes) -> bool:
    """Return whether a tensor of that shape has few enough items to keep track of them."""
    return (
        all(isinstance(size, int) for size in shape) and math.prod(known_sizes(shape)) <= MAX_ITEMS
    )


def constant(tensor: Any) -> Value:
    """Describe a TensorProto."""
    shape = tuple(tensor.dims)
    if not is_small(shape) or tensor.data_type not in (INT32, INT64):
        return Value(shape)
    raw = np.frombuffer(tensor.raw_data, "<i4" if tensor.data_type == INT32 else "<i8")
    items = (*raw.tolist(), *tensor.int32_data, *tensor.int64_data)
    return Value(shape, items or None)  # None: the items are in an external file


class Node:
    """One use of an operator, with what is known of its inputs. An omitted input is None."""

    def __init__(self, proto: Any, inputs: Sequence[Value | None]) -> None:
        self.operator: str = proto.op_type
        self.inputs = inputs
        self.given = [each for each in inputs if each is not None]
        self.output_count = len(proto.output)
        self.attributes = {each.name: each for each in proto.attribute}

    @property
    def shape(self) -> Sizes:
        """Return the shape of the first input."""
        return self.given[0].shape

    def integer(self, name: str, default: int) -> int:
        """Return an attribute that is one integer."""
        return int(self.attributes[name].i) if name in self.attributes else default

    def argument(self, name: str, position: int | None = None) -> Sizes:
        """Return a list that is an attribute in older opsets and an input in newer ones."""
        if name in self.attributes:
            return tuple(self.attributes[name].ints)
        value = self.inputs[position] if position and position < len(self.inputs) else None
        return () if value is None else value.flat_items()

    def integers(self, name: str, position: int | None = None) -> list[int]:
        """Return a list as `argument` does, or raise Unproven if an item is not known."""
        return known_sizes(self.argument(name, position))

    def length(self, *names: str) -> int:
        """Return how many items the named list attributes have in all."""
        lists = (self.attributes[name] for name in names if name in self.attributes)
        return sum(len(each.ints) + len(each.floats) + len(each.strings) for each in lists)

    def axis(self, axis: int) -> int:
        """Return an axis of the first input, counted from 0. Raises Unproven for the rows' axis."""
        require(self.shape[axis] is not ROWS)
        return axis % len(self.shape)


def known_sizes(sizes: Sequence[Size]) -> list[int]:
    """Return the sizes as integers, or raise Unproven if one is not known."""
    numbers = [size for size in sizes if isinstance(size, int)]
    require(len(numbers) == len(sizes))
    return numbers


def product(sizes: Sequence[Size]) -> Size:
    """Return the size of axes that are merged. The rows may merge only with axes of size 1."""
    factors = [size for size in sizes if size != 1]
    if ROWS in factors:
        require(len(factors) == 1)
        return ROWS
    return None if None in factors else math.prod(known_sizes(factors))


def total(sizes: Sequence[Size]) -> Size:
    """Return the sum of sizes, none of which may be the number of rows."""
    require(ROWS not in sizes)
    return None if None in sizes else sum(known_sizes(sizes))


def replace_axis(shape: Sizes, axis: int, *sizes: Size) -> Sizes:
    """Return the shape with `sizes`, of any number, in place of the size at `axis`."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def broadcast(*shapes: Sizes) -> Sizes:
    """Return the shape that NumPy's rules give. The rows may meet only rows or a size of 1."""
    result: list[Size] = []
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):
        others = set(sizes) - {1}
        if ROWS not in others and len(others) > 1:
            others.discard(None)
        require(len(others) <= 1)
        result.insert(0, others.pop() if others else 1)
    return tuple(result)
