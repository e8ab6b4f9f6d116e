"""Lists the operators that can keep rows apart. Any other is taken to mix them."""

from collections.abc import Callable, Container

from msgspec import Struct

from cortex.lib.client.onnx.independence import arithmetic, layout
from cortex.lib.client.onnx.independence.values import Node, Value

ALL = range(2**31)


class Rule(Struct, frozen=True):
    """How to follow the rows through an operator.

    `outputs` describes the first outputs, or raises Unproven. Any that it leaves out, such as
    MaxPool's indices into the whole batch, must go unused.
    """

    outputs: Callable[[Node], Value | list[Value]]
    rows: Container[int] = (0,)  # the inputs that may have rows
    row_count: Container[int] = ()  # the inputs that may be shapes that hold the number of rows


def _each(names: str, rule: Rule) -> dict[str, Rule]:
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
    **_each(_ELEMENTWISE, Rule(arithmetic.elementwise, ALL)),
    **_each(_REDUCTIONS, Rule(arithmetic.reduce)),
    **_each("Add Equal Mul Sub Where", Rule(arithmetic.integer_arithmetic, ALL, row_count=ALL)),
    **_each("ArgMax ArgMin", Rule(arithmetic.arg_extreme)),
    **_each("AveragePool MaxPool", Rule(arithmetic.pool)),
    **_each("DequantizeLinear QuantizeLinear", Rule(arithmetic.quantize)),
    **_each("GlobalAveragePool GlobalMaxPool", Rule(arithmetic.global_pool)),
    **_each("GroupNormalization InstanceNormalization LRN", Rule(arithmetic.per_sample)),
    **_each("Hardmax LogSoftmax Softmax", Rule(arithmetic.softmax)),
    **_each("LayerNormalization LpNormalization", Rule(arithmetic.normalization)),
    "BatchNormalization": Rule(arithmetic.batch_normalization),
    "Cast": Rule(layout.cast, row_count=(0,)),
    "Concat": Rule(layout.concat, ALL, row_count=ALL),
    "Constant": Rule(layout.literal),
    "ConstantOfShape": Rule(layout.constant_of_shape, (), row_count=(0,)),
    "Conv": Rule(arithmetic.convolution),
    "ConvTranspose": Rule(arithmetic.transposed_convolution),
    "Dropout": Rule(arithmetic.dropout),
    "Expand": Rule(layout.expand, row_count=(1,)),
    "Flatten": Rule(layout.flatten),
    "Gather": Rule(layout.gather, ALL, row_count=(0,)),
    "Gemm": Rule(arithmetic.gemm, ALL),
    "Identity": Rule(layout.identity, row_count=(0,)),
    "MatMul": Rule(arithmetic.matmul, ALL),
    "Pad": Rule(layout.pad),
    "Range": Rule(layout.number_range, ()),
    "Reshape": Rule(layout.reshape, row_count=ALL),
    "Shape": Rule(layout.shape_of, row_count=(0,)),
    "Slice": Rule(layout.slice_of, row_count=(0,)),
    "Split": Rule(layout.split),
    "Squeeze": Rule(layout.squeeze, row_count=(0,)),
    "TopK": Rule(arithmetic.top_k),
    "Transpose": Rule(layout.transpose, row_count=(0,)),
    "Unsqueeze": Rule(layout.unsqueeze, row_count=(0,)),
}

_MACHINE_LEARNING = {
    **_each("Binarizer CategoryMapper LabelEncoder", Rule(arithmetic.elementwise)),
    **_each("Imputer Normalizer Scaler", Rule(arithmetic.per_feature)),
    **_each(
        "LinearRegressor SVMRegressor TreeEnsemble TreeEnsembleRegressor",
        Rule(arithmetic.regressor),
    ),
    "ArrayFeatureExtractor": Rule(arithmetic.array_feature_extractor, ALL),
    "FeatureVectorizer": Rule(arithmetic.feature_vectorizer, ALL),
    "LinearClassifier": Rule(arithmetic.linear_classifier),
    "OneHotEncoder": Rule(arithmetic.one_hot_encoder),
    "SVMClassifier": Rule(arithmetic.svm_classifier),
    "TreeEnsembleClassifier": Rule(arithmetic.tree_classifier),
    "ZipMap": Rule(arithmetic.zip_map),
}

RULES_BY_DOMAIN = {"": _STANDARD, "ai.onnx": _STANDARD, "ai.onnx.ml": _MACHINE_LEARNING}
