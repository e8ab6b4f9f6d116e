"""Follows the rows through the operators that move or select values, and those that make shapes.

Each public function describes the outputs of one operator, or raises Unproven.
"""

import numpy as np

from cortex.lib.client.onnx.independence.values import (
    INT32,
    INT64,
    ROWS,
    Node,
    Size,
    Sizes,
    Value,
    broadcast,
    constant,
    is_small,
    known,
    of_array,
    product,
    replaced,
    require,
    total,
)

_TO_THE_END = 2**31 - 1  # Exporters write this, or more, for a slice with no end.


def identity(node: Node) -> Value:
    return node.given[0]


def literal(node: Node) -> Value:
    ((name, attribute),) = node.attributes.items()
    if name == "value":
        return constant(attribute.t)
    if name in ("value_int", "value_float", "value_string"):
        return Value((), (attribute.i,) if name == "value_int" else None)
    require(name in ("value_ints", "value_floats", "value_strings"))
    return Value((node.length(name),), tuple(attribute.ints) or None)


def cast(node: Node) -> Value:
    source, to = node.given[0], node.integer("to", 0)
    fits = all(abs(x) <= _TO_THE_END for x in source.items or () if isinstance(x, int))
    if to == INT64 or (to == INT32 and fits):
        return source
    require(not source.has_row_count)
    return Value(source.shape)


def shape_of(node: Node) -> Value:
    sizes = node.shape[node.integer("start", 0) : node.integer("end", len(node.shape))]
    return Value((len(sizes),), sizes)


def constant_of_shape(node: Node) -> Value:
    shape, fill = node.given[0].listed(), node.attributes.get("value")
    items = fill and is_small(shape) and constant(fill.t).items
    return of_array(np.full(known(shape), items[0], object)) if items else Value(shape)


def expand(node: Node) -> Value:
    return Value(broadcast(node.shape, node.given[1].listed()))


def number_range(node: Node) -> Value:
    return Value((None,))


def reshape(node: Node) -> Value:
    """Describe a Reshape, which keeps the rows if as many elements lie before their axis."""
    source, target = node.shape, node.given[1].listed()
    if not node.integer("allowzero", 0):
        target = tuple(source[at] if size == 0 else size for at, size in enumerate(target))
    if -1 in target:
        target = replaced(target, target.index(-1), _remaining_size(source, target))
    if ROWS in source or ROWS in target:
        require(ROWS in source and ROWS in target)
        before = source[: source.index(ROWS)], target[: target.index(ROWS)]
        require(product(known(before[0])) == product(known(before[1])))
        # A size that is not known may be 0, which would copy the rows' axis from further back.
        require(source[0] is ROWS or None not in target)
    return Value(target, node.given[0].items)


def _remaining_size(source: Sizes, target: Sizes) -> Size:
    """Return what -1 stands for in the target of a Reshape."""
    have = product([size for size in source if size is not ROWS])
    taken = product([size for size in target if size not in (ROWS, -1)])
    if ROWS in source and ROWS not in target:
        require(have is not None and have == taken)
        return ROWS
    return have // taken if isinstance(have, int) and isinstance(taken, int) and taken else None


def flatten(node: Node) -> Value:
    axis = node.integer("axis", 1)
    return Value((product(node.shape[:axis]), product(node.shape[axis:])))


def squeeze(node: Node) -> Value:
    axes = set(map(node.axis, node.integers("axes", 1)))
    if not axes:  # Then every axis of size 1 goes, and so would that of a lone row.
        axes = {at for at, size in enumerate(known(node.shape)) if size == 1}
    return Value(tuple(x for at, x in enumerate(node.shape) if at not in axes), node.given[0].items)


def unsqueeze(node: Node) -> Value:
    axes, shape = node.integers("axes", 1), list(node.shape)
    for axis in sorted(each % (len(shape) + len(axes)) for each in axes):
        shape.insert(axis, 1)
    return Value(tuple(shape), node.given[0].items)


def transpose(node: Node) -> Value:
    order = node.integers("perm") or list(reversed(range(len(node.shape))))
    if node.given[0].items:
        return of_array(node.given[0].array().transpose(order))
    return Value(tuple(node.shape[axis] for axis in order))


def concat(node: Node) -> Value:
    axis, parts = node.axis(node.integer("axis", 0)), node.given
    require(len({tuple(size is ROWS for size in part.shape) for part in parts}) == 1)
    if any(part.has_row_count for part in parts) or all(is_small(x.shape) for x in parts):
        return of_array(np.concatenate([part.array() for part in parts], axis))
    return Value(replaced(node.shape, axis, total([part.shape[axis] for part in parts])))


def split(node: Node) -> list[Value]:
    axis = node.axis(node.integer("axis", 0))
    sizes = node.argument("split", 1) or (None,) * node.output_count
    return [Value(replaced(node.shape, axis, size)) for size in sizes]


def gather(node: Node) -> Value:
    source, indices = node.given
    axis = node.axis(node.integer("axis", 0))
    if source.items and indices.items and None not in indices.items:
        return of_array(source.array().take(indices.array().astype(np.int64), axis))
    require(not source.has_row_count)
    return Value(replaced(source.shape, axis, *indices.shape))


def slice_of(node: Node) -> Value:
    starts, ends = node.argument("starts", 1), node.argument("ends", 2)
    axes = node.integers("axes", 3) or range(len(starts))
    steps = node.integers("steps", 4) or [1] * len(starts)
    source, shape, chosen = node.given[0], list(node.shape), [slice(None)] * len(node.shape)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = shape[axis]
        if size is ROWS:
            require((start, step) == (0, 1) and isinstance(end, int) and end >= _TO_THE_END)
        elif size is not None and (taken := _as_slice(start, end, step, size)):
            shape[axis], chosen[axis] = len(range(size)[taken]), taken
        else:
            shape[axis] = None
    if source.items and None not in shape:
        return of_array(source.array()[tuple(chosen)])
    require(not source.has_row_count)
    return Value(tuple(shape))


def _as_slice(start: Size, end: Size, step: int, size: int) -> slice | None:
    """Return the bounds as a slice, unless they are unknown or ONNX reads them unlike Python."""
    if not (isinstance(start, int) and isinstance(end, int)):
        return None
    differs = step < 0 and (start < -size or end >= _TO_THE_END)
    return None if differs else slice(start, end, step)


def pad(node: Node) -> Value:
    pads, shape = node.integers("pads", 1), list(node.shape)
    axes = node.integers("axes", 3) or range(len(shape))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if before or after:
            shape[axis] = total([shape[axis], before, after])
    return Value(tuple(shape))
