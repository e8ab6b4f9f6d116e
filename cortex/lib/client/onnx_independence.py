"""Works out whether each row of an ONNX model's output depends on one row of its input alone.

It follows the rows from the graph's inputs, through each operator, to its outputs. The tables
at the end give a rule for each operator that can keep rows apart. Any other is taken to mix them.
"""

from collections.abc import Callable, Container
from functools import partial
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np
from msgspec import Struct

from cortex.lib.client.onnx_values import (
    INT32,
    INT64,
    ROWS,
    Node,
    Size,
    Sizes,
    Unproven,
    Value,
    broadcast,
    constant,
    from_array,
    is_small,
    known_sizes,
    product,
    replace_axis,
    require,
    total,
)
from cortex.lib.wording import quote

_TO_THE_END = 2**31 - 1  # Exporters write this, or more, for a slice with no end.
_ALL_INPUTS = range(2**31)


def find_obstacle(graph: Any) -> str | None:
    """Return what may let the rows of a GraphProto affect each other, or None if nothing can."""
    try:
        values = follow_rows(graph)
    except Unproven as obstacle:
        return str(obstacle)
    except (CycleError, ValueError):
        return "its graph cannot be read"
    for output in graph.output:
        if output.name not in values or values[output.name].shape[:1] != (ROWS,):
            return f"the output {quote(output.name)} is not known to have a row for each input row"
    return None


def follow_rows(graph: Any) -> dict[str, Value]:
    """Describe the tensors of a GraphProto by name, or raise Unproven with the reason."""
    values = {tensor.name: constant(tensor) for tensor in graph.initializer}
    for each in graph.input:
        if each.name not in values:
            values[each.name] = _input(each)
    for node in _in_order(graph.node):
        try:
            values.update(zip(node.output, _outputs(node, values), strict=False))
        # The built-in errors come from a malformed node, which ONNX Runtime then refuses.
        except (Unproven, LookupError, ArithmeticError, ValueError):
            name = f" (node {quote(node.name)})" if node.name else ""
            problem = f"the operator {quote(node.op_type)}{name} is not known to keep rows apart"
            raise Unproven(problem) from None
    return values


def _input(declared: Any) -> Value:
    sizes = [x.dim_value if x.dim_value > 0 else None for x in declared.type.tensor_type.shape.dim]
    if sizes[:1] != [None]:
        raise Unproven(f"the input {quote(declared.name)} has no open first axis")
    return Value((ROWS, *sizes[1:]))


def _in_order(nodes: Any) -> list[Any]:
    """Sort the nodes so that each follows its inputs, as some exporters do not."""
    producers = {name: at for at, node in enumerate(nodes) for name in node.output if name}
    needs = {
        at: [producers[x] for x in node.input if x in producers] for at, node in enumerate(nodes)
    }
    return [nodes[at] for at in TopologicalSorter(needs).static_order()]


def _outputs(proto: Any, values: dict[str, Value]) -> list[Value]:
    """Describe a node's outputs by its operator's rule. Raises Unproven."""
    rule = RULES_BY_DOMAIN.get(proto.domain, {}).get(proto.op_type)
    if rule is None:
        raise Unproven
    node = Node(proto, [values[name] if name else None for name in proto.input])
    for at, value in enumerate(node.inputs):
        if value is not None:
            require(at in rule.rows or not value.has_rows)
            require(at in rule.row_count or not value.has_row_count)
    outputs = rule.outputs(node)
    outputs = outputs if isinstance(outputs, list) else [outputs]
    must_keep_rows = node.operator != "Shape" and any(value.has_rows for value in node.given)
    for output in outputs:
        require(output.has_rows or not must_keep_rows)  # or the operator has merged the rows
        require(output.shape.count(ROWS) <= 1)  # or it has paired the rows with each other
    return outputs


class Rule(Struct, frozen=True):
    """How to follow the rows through an operator.

    `outputs` describes the first outputs, or raises Unproven. Any that it leaves out, such as
    MaxPool's indices into the whole batch, must go unused.
    """

    outputs: Callable[[Node], Value | list[Value]]
    rows: Container[int] = (0,)  # the inputs that may have rows
    row_count: Container[int] = ()  # the inputs that may be shapes that hold the number of rows


def _elementwise(node: Node) -> Value:
    return Value(broadcast(*(each.shape for each in node.given)))


def _integer_arithmetic(node: Node) -> Value:
    """Describe an elementwise result with its items, as exporters compute shapes this way."""
    result = _elementwise(node)
    if is_small(result.shape) and all(each.items for each in node.given):
        compute = np.frompyfunc(partial(_compute_item, node.operator), len(node.given), 1)
        return from_array(compute(*(each.array() for each in node.given)))
    require(not any(each.has_row_count for each in node.given))
    return result


def _compute_item(operator: str, *operands: Size) -> Size:
    """Return one item of the result of Add, Sub, Mul, Equal or Where, or None if not known."""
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


def _dropout(node: Node) -> Value:
    require(not any(node.inputs[2:]))  # The third input may turn training on.
    return Value(node.shape)


def _quantize(node: Node) -> Value:
    if node.given[0].has_rows and product(node.given[1].shape) != 1:
        require(len(node.given[1].shape) == 1)
        node.axis(node.integer("axis", 1))
    return Value(node.shape)


def _matmul(node: Node) -> Value:
    left, right = (each.shape for each in node.given)
    inner, columns = (right[-2], right[-1:]) if len(right) > 1 else (right[0], ())
    require(ROWS not in (left[-1], inner))
    return Value((*broadcast(left[:-2], right[:-2]), *left[-2:-1], *columns))


def _gemm(node: Node) -> Value:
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


def _reduce(node: Node) -> Value:
    axes = node.integers("axes", 1)
    if not axes and not node.integer("noop_with_empty_axes", 0):
        axes = list(range(len(node.shape)))
    return _reduced(node, axes)


def _arg_extreme(node: Node) -> Value:
    return _reduced(node, [node.integer("axis", 0)])


def _top_k(node: Node) -> list[Value]:
    count = node.given[1].flat_items()[0] if len(node.given) > 1 else node.integer("k", 0)
    return [Value(replace_axis(node.shape, node.axis(node.integer("axis", -1)), count))] * 2


def _softmax(node: Node) -> Value:
    """Describe a softmax, which in old opsets covers every axis from its own to the last."""
    require(ROWS not in node.shape[node.integer("axis", min(1, len(node.shape) - 1)) :])
    return Value(node.shape)


def _normalization(node: Node) -> Value:
    """Describe a normalization over one axis, or over every axis from that to the last."""
    require(ROWS not in node.shape[node.integer("axis", -1) :])
    return _elementwise(node)


def _require_rows_first(node: Node) -> None:
    require(len(node.shape) > 1 and ROWS not in node.shape[1:])


def _per_sample(node: Node) -> Value:
    """Describe an operator that takes each item of the first axis alone, and keeps the shape."""
    _require_rows_first(node)
    return Value(node.shape)


def _batch_normalization(node: Node) -> Value:
    require(node.output_count == 1 and not node.integer("training_mode", 0))
    return _per_sample(node)


def _global_pool(node: Node) -> Value:
    _require_rows_first(node)
    return Value((*node.shape[:2], *(1 for _ in node.shape[2:])))


def _pool(node: Node) -> Value:
    _require_rows_first(node)
    return Value((*node.shape[:2], *_window_counts(node, node.argument("kernel_shape"))))


def _convolution(node: Node) -> Value:
    _require_rows_first(node)
    filters, _, *kernel = node.given[1].shape
    return Value((node.shape[0], filters, *_window_counts(node, tuple(kernel))))


def _transposed_convolution(node: Node) -> Value:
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


def _per_feature(node: Node) -> Value:
    """Describe an operator that takes a table, and gives one of the same shape."""
    return Value((_table_height(node), node.shape[1]))


def _tree_classifier(node: Node) -> list[Value]:
    classes = node.length("classlabels_int64s", "classlabels_strings")
    return [Value((height := _table_height(node),)), Value((height, classes))]


def _linear_classifier(node: Node) -> list[Value]:
    classes = node.length("classlabels_ints", "classlabels_strings")
    width = classes if classes == node.length("intercepts") else None
    return [Value((height := _table_height(node),)), Value((height, width))]


def _svm_classifier(node: Node) -> list[Value]:
    return [Value((height := _table_height(node),)), Value((height, None))]


def _regressor(node: Node) -> Value:
    return Value((_table_height(node), node.integer("n_targets", node.integer("targets", 1))))


def _zip_map(node: Node) -> Value:
    return Value((_table_height(node),))


def _one_hot_encoder(node: Node) -> Value:
    return Value((*node.shape, node.length("cats_int64s", "cats_strings")))


def _feature_vectorizer(node: Node) -> Value:
    require(all(len(each.shape) == 2 and each.shape[0] is ROWS for each in node.given))
    return Value((ROWS, sum(node.integers("inputdimensions"))))


def _array_feature_extractor(node: Node) -> Value:
    """Describe a choice from the last axis. From a list, the result is a table of one line."""
    source, indices = node.given
    node.axis(-1)
    return Value((*(source.shape[:-1] or (1,)), product(indices.shape)))


def _identity(node: Node) -> Value:
    return node.given[0]


def _constant_node(node: Node) -> Value:
    ((name, attribute),) = node.attributes.items()
    if name == "value":
        return constant(attribute.t)
    if name in ("value_int", "value_float", "value_string"):
        return Value((), (attribute.i,) if name == "value_int" else None)
    require(name in ("value_ints", "value_floats", "value_strings"))
    return Value((node.length(name),), tuple(attribute.ints) or None)


def _cast(node: Node) -> Value:
    source, to = node.given[0], node.integer("to", 0)
    fits = all(abs(x) <= _TO_THE_END for x in source.items or () if isinstance(x, int))
    if to == INT64 or (to == INT32 and fits):
        return source
    require(not source.has_row_count)
    return Value(source.shape)


def _shape_of(node: Node) -> Value:
    sizes = node.shape[node.integer("start", 0) : node.integer("end", len(node.shape))]
    return Value((len(sizes),), sizes)


def _constant_of_shape(node: Node) -> Value:
    shape, fill = node.given[0].flat_items(), node.attributes.get("value")
    items = fill and is_small(shape) and constant(fill.t).items
    return from_array(np.full(known_sizes(shape), items[0], object)) if items else Value(shape)


def _expand(node: Node) -> Value:
    return Value(broadcast(node.shape, node.given[1].flat_items()))


def _number_range(node: Node) -> Value:
    return Value((None,))


def _reshape(node: Node) -> Value:
    """Describe a Reshape, which keeps the rows if as many elements lie before their axis."""
    source, target = node.shape, node.given[1].flat_items()
    if not node.integer("allowzero", 0):
        target = tuple(source[at] if size == 0 else size for at, size in enumerate(target))
    if -1 in target:
        target = replace_axis(target, target.index(-1), _remaining_size(source, target))
    if ROWS in source or ROWS in target:
        require(ROWS in source and ROWS in target)
        before = source[: source.index(ROWS)], target[: target.index(ROWS)]
        require(product(known_sizes(before[0])) == product(known_sizes(before[1])))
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


def _flatten(node: Node) -> Value:
    axis = node.integer("axis", 1)
    return Value((product(node.shape[:axis]), product(node.shape[axis:])))


def _squeeze(node: Node) -> Value:
    axes = set(map(node.axis, node.integers("axes", 1)))
    if not axes:  # Then every axis of size 1 goes, and so would that of a single row.
        axes = {at for at, size in enumerate(known_sizes(node.shape)) if size == 1}
    return Value(tuple(x for at, x in enumerate(node.shape) if at not in axes), node.given[0].items)


def _unsqueeze(node: Node) -> Value:
    axes, shape = node.integers("axes", 1), list(node.shape)
    for axis in sorted(each % (len(shape) + len(axes)) for each in axes):
        shape.insert(axis, 1)
    return Value(tuple(shape), node.given[0].items)


def _transpose(node: Node) -> Value:
    order = node.integers("perm") or list(reversed(range(len(node.shape))))
    if node.given[0].items:
        return from_array(node.given[0].array().transpose(order))
    return Value(tuple(node.shape[axis] for axis in order))


def _concat(node: Node) -> Value:
    axis, parts = node.axis(node.integer("axis", 0)), node.given
    require(len({tuple(size is ROWS for size in part.shape) for part in parts}) == 1)
    if any(part.has_row_count for part in parts) or all(is_small(x.shape) for x in parts):
        return from_array(np.concatenate([part.array() for part in parts], axis))
    return Value(replace_axis(node.shape, axis, total([part.shape[axis] for part in parts])))


def _split(node: Node) -> list[Value]:
    axis = node.axis(node.integer("axis", 0))
    sizes = node.argument("split", 1) or (None,) * node.output_count
    return [Value(replace_axis(node.shape, axis, size)) for size in sizes]


def _gather(node: Node) -> Value:
    source, indices = node.given
    axis = node.axis(node.integer("axis", 0))
    if source.items and indices.items and None not in indices.items:
        return from_array(source.array().take(indices.array().astype(np.int64), axis))
    require(not source.has_row_count)
    return Value(replace_axis(source.shape, axis, *indices.shape))


def _slice_of(node: Node) -> Value:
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
        return from_array(source.array()[tuple(chosen)])
    require(not source.has_row_count)
    return Value(tuple(shape))


def _as_slice(start: Size, end: Size, step: int, size: int) -> slice | None:
    """Return the bounds as a slice, unless they are unknown or ONNX reads them unlike Python."""
    if not (isinstance(start, int) and isinstance(end, int)):
        return None
    differs = step < 0 and (start < -size or end >= _TO_THE_END)
    return None if differs else slice(start, end, step)


def _pad(node: Node) -> Value:
    pads, shape = node.integers("pads", 1), list(node.shape)
    axes = node.integers("axes", 3) or range(len(shape))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if before or after:
            shape[axis] = total([shape[axis], before, after])
    return Value(tuple(shape))


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    """Return a table that gives one rule to each of the space-separated operators."""
    return dict.fromkeys(names.split(), rule)


_ELEMENTWISE = """
    Abs Acos Acosh And Asin Asinh Atan Atanh Ceil Celu Clip Cos Cosh Div Elu Erf Exp Floor Gelu
    Greater GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN LeakyRelu Less LessOrEqual Log Max
    Mean Min Mish Mod Neg Not Or Pow PRelu Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh
    Softplus Softsign Sqrt Sum Tan Tanh ThresholdedRelu Xor
"""
_REDUCTIONS = """
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare
"""

_STANDARD = {
    **_each(_ELEMENTWISE, Rule(_elementwise, _ALL_INPUTS)),
    **_each(_REDUCTIONS, Rule(_reduce)),
    **_each(
        "Add Equal Mul Sub Where", Rule(_integer_arithmetic, _ALL_INPUTS, row_count=_ALL_INPUTS)
    ),
    **_each("ArgMax ArgMin", Rule(_arg_extreme)),
    **_each("AveragePool MaxPool", Rule(_pool)),
    **_each("DequantizeLinear QuantizeLinear", Rule(_quantize)),
    **_each("GlobalAveragePool GlobalMaxPool", Rule(_global_pool)),
    **_each("GroupNormalization InstanceNormalization LRN", Rule(_per_sample)),
    **_each("Hardmax LogSoftmax Softmax", Rule(_softmax)),
    **_each("LayerNormalization LpNormalization", Rule(_normalization)),
    "BatchNormalization": Rule(_batch_normalization),
    "Cast": Rule(_cast, row_count=(0,)),
    "Concat": Rule(_concat, _ALL_INPUTS, row_count=_ALL_INPUTS),
    "Constant": Rule(_constant_node),
    "ConstantOfShape": Rule(_constant_of_shape, (), row_count=(0,)),
    "Conv": Rule(_convolution),
    "ConvTranspose": Rule(_transposed_convolution),
    "Dropout": Rule(_dropout),
    "Expand": Rule(_expand, row_count=(1,)),
    "Flatten": Rule(_flatten),
    "Gather": Rule(_gather, _ALL_INPUTS, row_count=(0,)),
    "Gemm": Rule(_gemm, _ALL_INPUTS),
    "Identity": Rule(_identity, row_count=(0,)),
    "MatMul": Rule(_matmul, _ALL_INPUTS),
    "Pad": Rule(_pad),
    "Range": Rule(_number_range, ()),
    "Reshape": Rule(_reshape, row_count=_ALL_INPUTS),
    "Shape": Rule(_shape_of, row_count=(0,)),
    "Slice": Rule(_slice_of, row_count=(0,)),
    "Split": Rule(_split),
    "Squeeze": Rule(_squeeze, row_count=(0,)),
    "TopK": Rule(_top_k),
    "Transpose": Rule(_transpose, row_count=(0,)),
    "Unsqueeze": Rule(_unsqueeze, row_count=(0,)),
}

_MACHINE_LEARNING = {
    **_each("Binarizer CategoryMapper LabelEncoder", Rule(_elementwise)),
    **_each("Imputer Normalizer Scaler", Rule(_per_feature)),
    **_each(
        "LinearRegressor SVMRegressor TreeEnsemble TreeEnsembleRegressor",
        Rule(_regressor),
    ),
    "ArrayFeatureExtractor": Rule(_array_feature_extractor, _ALL_INPUTS),
    "FeatureVectorizer": Rule(_feature_vectorizer, _ALL_INPUTS),
    "LinearClassifier": Rule(_linear_classifier),
    "OneHotEncoder": Rule(_one_hot_encoder),
    "SVMClassifier": Rule(_svm_classifier),
    "TreeEnsembleClassifier": Rule(_tree_classifier),
    "ZipMap": Rule(_zip_map),
}

RULES_BY_DOMAIN = {"": _STANDARD, "ai.onnx": _STANDARD, "ai.onnx.ml": _MACHINE_LEARNING}
