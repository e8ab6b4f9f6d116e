"""Follows the rows through the operators that compute: those of networks, and of ai.onnx.ml.

Each public function describes the outputs of one kind of operator, or raises Unproven.
"""

from functools import partial

import numpy as np

from cortex.lib.client.onnx.independence.values import (
    ROWS,
    Node,
    Size,
    Sizes,
    Value,
    broadcast,
    is_small,
    of_array,
    product,
    replaced,
    require,
)


def elementwise(node: Node) -> Value:
    return Value(broadcast(*(each.shape for each in node.given)))


def integer_arithmetic(node: Node) -> Value:
    """Describe an elementwise result with its items, as exporters compute shapes this way."""
    result = elementwise(node)
    if is_small(result.shape) and all(each.items for each in node.given):
        compute = np.frompyfunc(partial(_item, node.operator), len(node.given), 1)
        return of_array(compute(*(each.array() for each in node.given)))
    require(not any(each.has_row_count for each in node.given))
    return result


def _item(operator: str, *operands: Size) -> Size:
    first, second = operands[:2]
    if operator == "Where" and first is not None:
        return second if first else operands[2]
    if operator == "Equal" and operands == (ROWS, -1):
        return 0
    require(ROWS not in operands)
    if isinstance(first, int) and isinstance(second, int):
        results = {"Add": first + second, "Sub": first - second, "Mul": first * second}
        return results.get(operator, int(first == second))
    return None


def dropout(node: Node) -> Value:
    require(not any(node.inputs[2:]))  # The third input may turn training on.
    return Value(node.shape)


def quantize(node: Node) -> Value:
    if node.given[0].has_rows and product(node.given[1].shape) != 1:
        require(len(node.given[1].shape) == 1)
        node.axis(node.integer("axis", 1))
    return Value(node.shape)


def matmul(node: Node) -> Value:
    left, right = (each.shape for each in node.given)
    inner, columns = (right[-2], right[-1:]) if len(right) > 1 else (right[0], ())
    require(ROWS not in (left[-1], inner))
    return Value((*broadcast(left[:-2], right[:-2]), *left[-2:-1], *columns))


def gemm(node: Node) -> Value:
    left, right, *bias = (each.shape for each in node.given)
    height, left_inner = reversed(left) if node.integer("transA", 0) else left
    right_inner, width = reversed(right) if node.integer("transB", 0) else right
    require(ROWS not in (left_inner, right_inner))
    require(broadcast((height, width), *bias).count(ROWS) == (height, width).count(ROWS))
    return Value((height, width))


def _reduced(node: Node, axes: list[int]) -> Value:
    chosen, keeps = set(map(node.axis, axes)), node.integer("keepdims", 1)
    sizes = enumerate(node.shape)
    return Value(tuple(1 if at in chosen else x for at, x in sizes if keeps or at not in chosen))


def reduce(node: Node) -> Value:
    axes = node.integers("axes", 1)
    if not axes and not node.integer("noop_with_empty_axes", 0):
        axes = list(range(len(node.shape)))
    return _reduced(node, axes)


def arg_extreme(node: Node) -> Value:
    return _reduced(node, [node.integer("axis", 0)])


def top_k(node: Node) -> list[Value]:
    count = node.given[1].listed()[0] if len(node.given) > 1 else node.integer("k", 0)
    return [Value(replaced(node.shape, node.axis(node.integer("axis", -1)), count))] * 2


def softmax(node: Node) -> Value:
    """Describe a softmax, which in old opsets covers every axis from its own to the last."""
    require(ROWS not in node.shape[node.integer("axis", min(1, len(node.shape) - 1)) :])
    return Value(node.shape)


def normalization(node: Node) -> Value:
    """Describe a normalization over one axis, or over every axis from that to the last."""
    require(ROWS not in node.shape[node.integer("axis", -1) :])
    return elementwise(node)


def _require_rows_first(node: Node) -> None:
    require(len(node.shape) > 1 and ROWS not in node.shape[1:])


def per_sample(node: Node) -> Value:
    """Describe an operator that takes each item of the first axis alone, and keeps the shape."""
    _require_rows_first(node)
    return Value(node.shape)


def batch_normalization(node: Node) -> Value:
    require(node.output_count == 1 and not node.integer("training_mode", 0))
    return per_sample(node)


def global_pool(node: Node) -> Value:
    _require_rows_first(node)
    return Value((*node.shape[:2], *(1 for _ in node.shape[2:])))


def pool(node: Node) -> Value:
    _require_rows_first(node)
    return Value((*node.shape[:2], *_window_counts(node, node.argument("kernel_shape"))))


def convolution(node: Node) -> Value:
    _require_rows_first(node)
    filters, _, *kernel = node.given[1].shape
    return Value((node.shape[0], filters, *_window_counts(node, tuple(kernel))))


def transposed_convolution(node: Node) -> Value:
    _require_rows_first(node)
    return Value((node.shape[0], *(None for _ in node.shape[1:])))


def _window_counts(node: Node, kernel: Sizes) -> list[Size]:
    """Return the output's size along each axis of an image, or None where runtimes differ."""
    rank = len(kernel)
    mode = node.attributes["auto_pad"].s if "auto_pad" in node.attributes else b""
    strides = node.integers("strides") or [1] * rank
    dilations = node.integers("dilations") or [1] * rank
    pads = (mode != b"VALID" and node.integers("pads")) or [0] * 2 * rank
    counts: list[Size] = [None] * rank
    for at, (size, window) in enumerate(zip(node.shape[2:], kernel, strict=True)):
        if not (isinstance(size, int) and isinstance(window, int)):
            continue
        stride, rounds_up = strides[at], node.integer("ceil_mode", 0)
        room = size + pads[at] + pads[at + rank] - dilations[at] * (window - 1) - 1
        if mode.startswith(b"SAME"):
            counts[at] = -(-size // stride) if dilations[at] == 1 and not rounds_up else None
        elif room >= 0:
            steps = -(-room // stride) if rounds_up else room // stride
            counts[at] = steps + 1 if steps * stride < size + pads[at] else None
    return counts


def _table_height(node: Node) -> Size:
    """Return the first axis of an input that must be a table, with a feature in each column."""
    require(len(node.shape) == 2 and node.shape[1] is not ROWS)
    return node.shape[0]


def per_feature(node: Node) -> Value:
    """Describe an operator that takes a table, and gives one of the same shape."""
    return Value((_table_height(node), node.shape[1]))


def tree_classifier(node: Node) -> list[Value]:
    classes = node.length("classlabels_int64s", "classlabels_strings")
    return [Value((height := _table_height(node),)), Value((height, classes))]


def linear_classifier(node: Node) -> list[Value]:
    classes = node.length("classlabels_ints", "classlabels_strings")
    width = classes if classes == node.length("intercepts") else None
    return [Value((height := _table_height(node),)), Value((height, width))]


def svm_classifier(node: Node) -> list[Value]:
    return [Value((height := _table_height(node),)), Value((height, None))]


def regressor(node: Node) -> Value:
    return Value((_table_height(node), node.integer("n_targets", node.integer("targets", 1))))


def zip_map(node: Node) -> Value:
    return Value((_table_height(node),))


def one_hot_encoder(node: Node) -> Value:
    return Value((*node.shape, node.length("cats_int64s", "cats_strings")))


def feature_vectorizer(node: Node) -> Value:
    require(all(len(each.shape) == 2 and each.shape[0] is ROWS for each in node.given))
    return Value((ROWS, sum(node.integers("inputdimensions"))))


def array_feature_extractor(node: Node) -> Value:
    """Describe a choice from the last axis. From a list, the result is a table of one line."""
    source, indices = node.given
    node.axis(-1)
    return Value((*(source.shape[:-1] or (1,)), product(indices.shape)))
