"""Random ONNX graphs that run on a batch of three rows, many of which mix those rows."""

import numpy as np
import onnxruntime
from onnx import helper

from tests.support import models

ROWS = 3  # Other sizes are 1 to 4, so that an axis often has the length of the batch by chance.
END = 2**63 - 1


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options)


class RandomGraph:
    """Grows by one step at a time. A step that ONNX Runtime refuses is taken back."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.batch = self.floats([ROWS, *self.sizes(self.pick([0, 1, 1, 1, 2, 2, 3]))])
        self.declared = ["N", *(self.pick([x, x, x, None]) for x in self.batch.shape[1:])]
        self.nodes, self.constants, self.last = [], {}, "x"
        self.shapes = {"x": self.batch.shape}
        wanted = self.pick([1, 2, 2, 3, 4])
        while len(self.shapes) <= wanted:
            self.grow()

    def model(self, output=None):
        inputs = [models.tensor("x", shape=self.declared)]
        outputs = [models.tensor(output or self.last)]
        return models.graph(self.nodes, inputs, outputs, **self.constants)

    def grow(self):
        count = len(self.nodes)
        try:
            name = self.pick(STEPS)(self, self.last, self.shapes[self.last])
            (result,) = session_of(self.model(name)).run(None, {"x": self.batch})
        except Exception:
            result = np.empty(0)
        if result.size:
            self.shapes[name], self.last = result.shape, name
        else:
            del self.nodes[count:]

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def sizes(self, rank):
        return self.random.integers(1, 5, rank).tolist()

    def floats(self, shape):
        return self.random.uniform(-2, 2, shape).astype(np.float32)

    def axis(self, shape):
        return self.pick(range(-len(shape), len(shape)))

    def axes(self, shape):
        return sorted({self.axis(shape) % len(shape) for _ in range(self.pick([1, 1, 2]))})

    def other(self, shape):
        """An earlier tensor, or weights that broadcast to the shape."""
        sizes = [self.pick([size, 1]) for size in shape[self.pick(range(len(shape) + 1)) :]]
        return self.pick([self.pick(list(self.shapes)), self.floats(sizes)])

    def add(self, operator, *inputs, outputs=1, **attributes):
        """An input is a tensor's name, an array, or integers. Gives the first output's name."""
        names = [f"t{len(self.nodes)}_{at}" for at in range(outputs)]
        node = helper.make_node(operator, list(map(self.named, inputs)), names, **attributes)
        self.nodes.append(node)
        return names[0]

    def named(self, value):
        if isinstance(value, str):
            return value
        name = f"c{len(self.constants)}"
        self.constants[name] = value if isinstance(value, np.ndarray) else np.array(value, np.int64)
        return name

    def size_of(self, axis, tensor=None):
        """The size of an axis as the graph computes it, in a list of one."""
        shape = self.add("Shape", tensor or self.last)
        if self.pick([True, False]):
            return self.add("Unsqueeze", self.add("Gather", shape, axis), [0])
        return self.add("Slice", shape, [axis], [axis + 1 or END])

    def target(self, sizes):
        """A shape, with some of its sizes taken from the last tensor's."""
        own = self.shapes[self.last]
        parts = []
        for size in sizes:
            axes = [at for at, each in enumerate(own) if each == size]
            parts.append(self.size_of(self.pick(axes)) if axes and self.pick([0, 1, 1]) else [size])
        return self.add("Concat", *parts, axis=0)


def elementwise(g, x, shape):
    return g.add(g.pick(["Add", "Mul", "Sub", "Max"]), x, g.other(shape))


def unary(g, x, shape):
    return g.add(g.pick(["Tanh", "Neg", "Sigmoid", "Identity", "Dropout"]), x)


def along_axis(g, x, shape):
    operator = g.pick(["Softmax", "LogSoftmax", "Hardmax", "LpNormalization", "Flatten"])
    return g.add(operator, x, **g.pick([{}, {"axis": g.axis(shape)}]))


def layer_normalization(g, x, shape):
    axis = g.axis(shape)
    return g.add("LayerNormalization", x, g.other(shape[g.pick([0, axis]) :]), axis=axis)


def reduce(g, x, shape):
    operator, axes = g.pick(["ReduceSum", "ReduceMax", "ReduceMean"]), g.axes(shape)
    options = {"keepdims": g.pick([0, 1]), "noop_with_empty_axes": g.pick([0, 1])}
    result = g.add(operator, x, *g.pick([[axes], [axes], []]), **options)
    return g.pick([result, g.add("Sub", x, result)])


def arg_max(g, x, shape):
    return g.add("Cast", g.add("ArgMax", x, axis=g.axis(shape), keepdims=g.pick([0, 1])), to=1)


def top_k(g, x, shape):
    return g.add("TopK", x, g.pick([[1], [2], g.size_of(0)]), axis=g.axis(shape), outputs=2)


def matmul(g, x, shape):
    weights = g.floats([*g.pick([[], [], shape[:-2]]), shape[-1], *g.sizes(g.pick([0, 1, 1]))])
    flipped = g.add("Transpose", x)
    pairs = [(x, weights), (x, weights), (weights, x), (x, flipped), (flipped, x), (x, x)]
    return g.add("MatMul", *g.pick(pairs))


def gemm(g, x, shape):
    left, right = g.pick([0, 0, 1]), g.pick([0, 1])
    weights = g.floats([shape[1 - left], 3][:: -1 if right else 1])
    inputs = g.pick([(x, weights), (x, weights), (weights, x), (x, x)])
    return g.add("Gemm", *inputs, g.other([shape[left], 3]), transA=left, transB=right)


def reshape(g, x, shape):
    at = g.pick(range(len(shape) + 1))
    merged = [*shape[:at], int(np.prod(shape[at:]))]
    sizes = g.pick([merged, g.random.permutation(merged).tolist(), [1, *shape], list(shape[::-1])])
    for special in (0, -1, -1):
        if g.pick([True, False]):
            sizes[g.pick([0, g.axis(sizes)])] = special
    return g.add("Reshape", x, g.target(sizes))


def transpose(g, x, shape):
    return g.add("Transpose", x, perm=g.random.permutation(len(shape)).tolist())


def squeeze(g, x, shape):
    return g.add("Squeeze", x, *g.pick([[], [g.axes(shape)]]))


def unsqueeze(g, x, shape):
    return g.add("Unsqueeze", x, [g.axis([1, *shape])])


def concat(g, x, shape):
    return g.add("Concat", x, g.pick([x, g.other(shape), g.floats(shape)]), axis=g.axis(shape))


def split(g, x, shape):
    axis = g.axis(shape)
    return g.add("Split", x, [1, shape[axis] - 1], axis=axis, outputs=2)


def slice_of(g, x, shape):
    start = g.pick([[0], [0], [1], [-1], [-9]])
    end = g.pick([[END], [END], [-END], [2], [3], [-1], g.size_of(g.axis(shape))])
    return g.add("Slice", x, start, end, [g.axis(shape)], [g.pick([1, 1, 2, -1])])


def gather(g, x, shape):
    places = g.add("Cast", g.add("Greater", x, g.floats([])), to=7)
    source = g.pick([x, g.floats([2, 3])])
    return g.add("Gather", source, g.pick([0, [1, 0, 0], places]), axis=g.axis(shape))


def pad(g, x, shape):
    pads = [g.pick([0, 0, 0, 1, -1]) for _ in range(2 * len(shape))]
    return g.add("Pad", x, pads, mode=g.pick(["constant", "edge"]))


def expand(g, x, shape):
    """As PyTorch exports it, with -1 for a size that stays."""
    target = g.target([g.pick([size, size, -1]) for size in shape])
    one = helper.make_tensor("one", 7, [1], [1])
    ones = g.add("ConstantOfShape", g.add("Shape", target), value=one)
    target = g.add("Where", g.add("Equal", target, g.add("Mul", ones, -1)), ones, target)
    return g.add("Concat", x, g.add("Expand", g.other(shape), target), axis=g.axis(shape))


def use_of_a_size(g, x, shape):
    size = g.size_of(g.axis(shape), g.pick(list(g.shapes)))
    size = g.pick([size, g.add(g.pick(["Add", "Mul", "Equal"]), size, [g.pick([1, 3])])])
    count = g.add("Range", 0, g.add("Squeeze", g.add("Cast", size, to=7)), 1)
    return g.add("Add", x, g.add("Cast", g.pick([size, count]), to=1))


def window(g, x, shape):
    kernel = [g.pick([1, 2]) for _ in shape[2:]]
    options = {"kernel_shape": kernel, "strides": [g.pick([1, 2, 3]) for _ in kernel]}
    pads = {"pads": [g.pick(range(size)) for size in kernel * 2]}
    options |= g.pick([pads, pads, {"auto_pad": g.pick(["VALID", "SAME_UPPER"])}])
    if g.pick([True, False]):
        result = g.add("Conv", x, g.floats([2, shape[1], *kernel]), **options)
    else:
        result = g.add(g.pick(["MaxPool", "AveragePool"]), x, ceil_mode=g.pick([0, 1]), **options)
    return g.pick([result, g.add("GlobalAveragePool", result)])


def channel_normalization(g, x, shape):
    scale = np.abs(g.floats(shape[1:2]))
    if g.pick([True, False]):
        return g.add("InstanceNormalization", x, scale, scale)
    training = g.pick([0, 1])
    return g.add(
        "BatchNormalization", x, *[scale] * 4, training_mode=training, outputs=1 + 2 * training
    )


def quantize(g, x, shape):
    axis = g.axis(shape)
    scale = np.abs(g.floats(g.pick([[], [shape[axis]]]))) / 50 + 0.01
    scale = np.asarray(scale, np.float32)
    return g.add("DequantizeLinear", g.add("QuantizeLinear", x, scale, axis=axis), scale, axis=axis)


def tabular(g, x, shape):
    numbers, domain = g.floats(shape[-1]).tolist(), "ai.onnx.ml"
    operator, attributes = g.pick(
        [
            ("Scaler", {"offset": numbers, "scale": numbers}),
            ("Normalizer", {"norm": "L1"}),
            ("LinearRegressor", {"coefficients": numbers * 2, "targets": 2}),
        ]
    )
    return g.add(operator, x, domain=domain, **attributes)


def feature_extractor(g, x, shape):
    places = g.add("Cast", g.add("Greater", x, g.floats([])), to=7)
    inputs = g.pick([(x, [1, 0]), (g.floats([2]), places), (x, places)])
    picked = g.add("ArrayFeatureExtractor", *inputs, domain="ai.onnx.ml")
    return g.pick([picked, g.add("Reshape", picked, [-1])])


STEPS = [
    *(elementwise, unary, along_axis, layer_normalization, reduce, arg_max, top_k, matmul, gemm),
    *(reshape, reshape, transpose, transpose, squeeze, unsqueeze, concat, split, slice_of, gather),
    *(pad, expand, use_of_a_size, window, window, channel_normalization, quantize, tabular),
    feature_extractor,
]
