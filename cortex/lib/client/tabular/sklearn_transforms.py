"""Does what scikit-learn's commonest transformers do, with the same arithmetic and less overhead.

A ColumnTransformer spends milliseconds on checking one row, and microseconds on computing. The
functions made here take and return `Columns`, and raise ValueError for a value that they refuse.
"""

from collections.abc import Callable, Sequence
from importlib import import_module
from itertools import accumulate, pairwise, repeat
from typing import Any

import numpy as np
from msgspec import Struct

from cortex.lib.client.tabular.columns import Columns, is_missing
from cortex.lib.client.tabular.sklearn_columns import branches_of, steps_of
from cortex.lib.client.tabular.sklearn_independence import is_custom
from cortex.lib.tensor.arrays import object_column
from cortex.lib.tensor.signature import Array

Function = Callable[[Columns], Columns]

_MAX_ONE_HOT_WIDTH = 1000  # the outputs here are dense, so a wider one would need much memory
# The other transformers of these modules take numbers only.
_NUMERIC_MODULES = ("sklearn.decomposition", "sklearn.feature_selection", "sklearn.preprocessing")


class Unsupported(Exception):
    """There is no faster way to run a step."""


class Transform(Struct, frozen=True):
    """Holds a function that stands for one or more fitted transformers."""

    run: Function
    is_sparse: bool = False  # the real ones give a sparse matrix, which some models read otherwise


def transform_of(steps: Sequence[Any]) -> Transform:
    """Return the transform for steps that follow each other. Raises Unsupported."""
    transforms = list(map(_of_step, steps))
    if any(each.is_sparse for each in transforms[:-1]):  # a scaler's arithmetic would differ
        raise Unsupported
    functions = [each.run for each in transforms]

    def run(columns: Columns) -> Columns:
        for function in functions:
            columns = function(columns)
        return columns

    return Transform(run, bool(transforms) and transforms[-1].is_sparse)


def to_numbers(columns: Columns) -> Array:
    """Return columns as a matrix of floats. It may be the very array that was given."""
    numbers = np.asarray(columns)
    return numbers if numbers.dtype.kind == "f" else numbers.astype(np.float64)


def _of_step(step: Any) -> Transform:
    if not is_custom(step) and (make := _MAKERS.get(type(step).__name__)):
        return make(step)
    if type(step).__module__.startswith(_NUMERIC_MODULES):
        return _numeric_step(step)
    raise Unsupported


def as_rows(columns: Columns, step: Any) -> Any:
    """Return columns as the matrix or the data frame of numbers that a step was fitted on."""
    rows, names = to_numbers(columns).T.copy(), getattr(step, "feature_names_in_", None)
    return rows if names is None else import_module("pandas").DataFrame(rows, columns=names)


def _numeric_step(step: Any) -> Transform:
    """Return the transform that calls a step itself, which spares the steps around it."""
    if hasattr(step.transform(as_rows(np.ones((step.n_features_in_, 1)), step)), "toarray"):
        raise Unsupported
    return Transform(lambda columns: np.asarray(step.transform(as_rows(columns, step))).T)


def _column_transformer(step: Any) -> Transform:
    if step.transformer_weights:
        raise Unsupported
    branches = [(transform_of(steps_of(x)).run, list(at)) for _, x, at in branches_of(step)]

    def run(columns: Columns) -> Columns:
        blocks = [function([columns[at] for at in positions]) for function, positions in branches]
        if list not in map(type, blocks):
            return np.concatenate(blocks)
        return [column for block in blocks for column in block]

    return Transform(run, step.sparse_output_)


def _finite_numbers(columns: Columns) -> Array:
    if np.isinf(numbers := to_numbers(columns)).any():
        raise ValueError("the input contains infinity")
    return numbers


def _arithmetic(*operations: tuple[np.ufunc, Any], is_rounded: bool = False) -> Transform:
    """Return the transform that applies each operator, with its operand for each column.

    An operand of None is skipped. `is_rounded` first gives the operands the input's precision.
    """
    steps = [(x, np.reshape(operand, (-1, 1))) for x, operand in operations if operand is not None]

    def run(columns: Columns) -> Columns:
        numbers = _finite_numbers(columns).copy()
        for operator, operand in steps:
            operator(numbers, operand, out=numbers, dtype=numbers.dtype if is_rounded else None)
        return numbers

    return Transform(run)


def _standard_scaler(step: Any) -> Transform:
    mean = step.mean_ if step.with_mean else None
    return _arithmetic((np.subtract, mean), (np.divide, step.scale_), is_rounded=True)


def _robust_scaler(step: Any) -> Transform:
    return _arithmetic((np.subtract, step.center_), (np.divide, step.scale_))


def _min_max_scaler(step: Any) -> Transform:
    low, high = step.feature_range if step.clip else (None, None)
    scaling = (np.multiply, step.scale_), (np.add, step.min_)
    return _arithmetic(*scaling, (np.maximum, low), (np.minimum, high))


def _max_abs_scaler(step: Any) -> Transform:
    low, high = (-1.0, 1.0) if getattr(step, "clip", False) else (None, None)
    return _arithmetic((np.divide, step.scale_), (np.maximum, low), (np.minimum, high))


def _function_transformer(step: Any) -> Transform:
    if not isinstance(step.func, np.ufunc) or step.func.signature or step.kw_args or step.validate:
        raise Unsupported
    return Transform(lambda columns: step.func(to_numbers(columns)))


def _imputer(step: Any) -> Transform:
    statistics = step.statistics_
    if not isinstance(step.missing_values, float) or step.missing_values == step.missing_values:
        raise Unsupported
    if any(map(is_missing, statistics.tolist())):  # it drops the columns that were empty in the fit
        raise Unsupported
    flagged = step.indicator_.features_.tolist() if step.add_indicator else []
    if step._fit_dtype.kind == "O":  # nothing public has that dtype

        def fill_objects(columns: Columns) -> Columns:
            gaps = [each != each for each in columns]
            filled = [
                np.where(gap, object_column([fill]), each) if gap.any() else each
                for each, gap, fill in zip(columns, gaps, statistics, strict=True)
            ]
            return filled + [gaps[at] for at in flagged]

        return Transform(fill_objects)
    fills = statistics.astype(np.float64).reshape(-1, 1)

    def fill_numbers(columns: Columns) -> Columns:
        gaps = np.isnan(numbers := _finite_numbers(columns))
        filled = np.where(gaps, fills.astype(numbers.dtype, copy=False), numbers)
        return np.concatenate([filled, gaps[flagged]]) if flagged else filled

    return Transform(fill_numbers)


def _encoder(step: Any) -> Transform:
    """Return the transform that looks up what the encoder itself gives for each category."""
    categories = step.categories_
    widths = _output_widths(step)
    longest = max(map(len, categories))
    if any(each.dtype.kind not in "biufOU" for each in categories):
        raise Unsupported
    outputs = _encode(step, [np.resize(each, longest) for each in categories])
    unseen = None
    if getattr(step, "handle_unknown", None) != "error":
        unseen = _encode(step, list(map(_unseen_category, categories)))
    if outputs.shape[1] != sum(widths):
        raise Unsupported
    lookups = []
    spans = pairwise(accumulate(widths, initial=0))
    for known, (start, end) in zip(categories, spans, strict=True):
        rows = [outputs[: len(known)], *([] if unseen is None else [unseen])]
        table = np.concatenate([each[:, start:end] for each in rows])
        lookups.append(_lookup(known.tolist(), np.ascontiguousarray(table.T)))

    def run(columns: Columns) -> Columns:
        return np.concatenate([find(x) for find, x in zip(lookups, columns, strict=True)])

    return Transform(run, getattr(step, "sparse_output", False))


def _output_widths(step: Any) -> list[int]:
    """Return how many columns an encoder makes of each that it gets."""
    count = len(step.categories_)
    if type(step).__name__ != "OneHotEncoder":
        is_multiclass = getattr(step, "target_type_", None) == "multiclass"
        return [len(step.classes_) if is_multiclass else 1] * count
    if sum(map(len, step.categories_)) > _MAX_ONE_HOT_WIDTH:
        raise Unsupported
    infrequent = getattr(step, "infrequent_categories_", [None] * count)
    dropped = [None] * count if step.drop_idx_ is None else step.drop_idx_
    return [
        len(known) - (0 if rare is None else len(rare) - 1) - (drop is not None)
        for known, rare, drop in zip(step.categories_, infrequent, dropped, strict=True)
    ]


def _unseen_category(known: Array) -> Array:
    """Return a column of one value that is like the known categories, and is none of them."""
    present = [each for each in known.tolist() if not is_missing(each)]
    if present and all(isinstance(each, str) for each in present):
        return object_column([max(present) + "?"])
    if not all(isinstance(each, int | float) for each in present):
        raise Unsupported
    larger = abs(max(present, default=0)) * 2.0 + 2
    return np.array([larger], object if known.dtype == object else None)


def _encode(step: Any, columns: list[Array]) -> Array:
    pandas = import_module("pandas")
    names = getattr(step, "feature_names_in_", range(len(columns)))
    pairs = zip(names, columns, strict=True)
    frame = pandas.DataFrame({name: pandas.Series(x, dtype=x.dtype) for name, x in pairs})
    encoded = step.transform(frame)
    return np.asarray(encoded.toarray() if hasattr(encoded, "toarray") else encoded)


def _lookup(known: list[Any], table: Array) -> Callable[[Array], Array]:
    """Return the function that encodes one column.

    `table` has a column for each known category, and then perhaps one for any other value.
    """
    codes, unseen = {each: at for at, each in enumerate(known)}, len(known)
    nan = next((at for at, each in enumerate(known) if each != each), unseen)

    def find(cells: Array) -> Array:
        found = list(map(codes.get, values := cells.tolist(), repeat(unseen)))
        if unseen in found:
            found = [nan if x != x else code for x, code in zip(values, found, strict=True)]
            if table.shape[1] == unseen and unseen in found:
                raise ValueError("the input has a category that the model has not seen")
        return table.take(found, 1)

    return find


_MAKERS: dict[str, Callable[[Any], Transform]] = {
    "ColumnTransformer": _column_transformer,
    "FunctionTransformer": _function_transformer,
    "SimpleImputer": _imputer,
    "StandardScaler": _standard_scaler,
    "RobustScaler": _robust_scaler,
    "MinMaxScaler": _min_max_scaler,
    "MaxAbsScaler": _max_abs_scaler,
    **dict.fromkeys(("OneHotEncoder", "OrdinalEncoder", "TargetEncoder"), _encoder),
}
