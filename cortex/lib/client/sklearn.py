"""Runs a scikit-learn estimator as a model, with a signature read from what it was fitted on."""

import os
import pickle
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from inspect import isroutine
from typing import Any

import numpy as np

from cortex.lib.client.model import Model, refused_input
from cortex.lib.client.settings import RuntimeSettings
from cortex.lib.errors import ModelError, ModelFailure
from cortex.lib.tensor.arrays import TEXT, ConversionError, as_array, to_array
from cortex.lib.tensor.signature import Field, MapType, SequenceType, Shape, Signature, TensorType
from cortex.lib.wording import one_line, quote

ROWS = "N"  # the name of the first dimension
INPUT, PREDICTION = "input", "prediction"

_NUMBER = np.dtype(np.float64)
# An estimator made only of objects from these packages has no custom code.
_KNOWN_PACKAGES = {"sklearn", "xgboost", "lightgbm", "_loss"}  # _loss is a part of scikit-learn
_KNOWN_PACKAGES |= {"numpy", "scipy", "pandas", "joblib", "builtins", "collections", "copyreg"}
# These steps draw a random number for each row in turn, or iterate over the whole table.
_MIXING_STEPS = {"DummyClassifier", "IterativeImputer", "MiniBatchNMF", "NMF"}
_USED_ONLY_TO_FIT = {"score_func", "scoring"}  # parameters whose functions never see a request


class TableModel(Model):
    """A Python object that predicts from rows. A ValueError from it means a bad input.

    If its inputs are the `columns` of a table, they may also come as a matrix, in that order.
    """

    def __init__(
        self, signature: Signature, settings: RuntimeSettings, columns: Sequence[str]
    ) -> None:
        super().__init__(signature, settings, columns=columns)

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        try:
            return self._predict(feed)
        except ValueError as error:  # as for NaN, or a category that it has not seen
            raise refused_input(one_line(str(error).partition("\n")[0])) from None

    @abstractmethod
    def _predict(self, feed: Mapping[str, Any]) -> list[Any]:
        """Call the object, and return its outputs in the signature's order."""


class EstimatorModel(TableModel):
    """A fitted estimator or pipeline, run through `predict` or else `transform`."""

    def __init__(self, estimator: Any, settings: RuntimeSettings) -> None:
        method = getattr(estimator, "predict", None) or getattr(estimator, "transform", None)
        if method is None or not hasattr(estimator, "get_params"):
            raise ModelError(
                f"it holds a {type(estimator).__name__}, and not a scikit-learn estimator; "
                "load it in a PythonPredictor"
            )
        self._estimator, self._method = estimator, method
        columns = [str(name) for name in getattr(estimator, "feature_names_in_", ())]
        self._pandas = import_module("pandas") if columns else None  # only a frame needs it
        self.example = example = _example_row(estimator, columns)
        self.batching_obstacle = find_obstacle(estimator)
        inputs = tuple(map(_input_field, example, example.values()))
        super().__init__(Signature(inputs, _output_fields(estimator)), settings, columns)

    def _predict(self, feed: Mapping[str, Any]) -> list[Any]:
        if self._pandas:
            rows = self._pandas.DataFrame({x.name: feed[x.name] for x in self.signature.inputs})
        else:
            rows = feed[INPUT]
        values = [cast_output(self._method(rows), self.signature.outputs[0])]
        if len(self.signature.outputs) > 1:
            classes = np.asarray(self._estimator.classes_).tolist()
            probabilities = self._estimator.predict_proba(rows).tolist()
            values.append([dict(zip(classes, row, strict=True)) for row in probabilities])
        return values


def tensor_type(dtype: Any, shape: Shape | None = (ROWS,)) -> TensorType:
    """Return the type of a tensor with that NumPy dtype. By default it is one column."""
    dtype = np.dtype(dtype)
    if dtype.kind in "OUT":
        return TensorType("string", TEXT, shape)
    return TensorType(dtype.name, dtype, shape)


def cast_output(value: Any, field: Field) -> Any:
    """Return an output as an array of its declared type. Raises ModelFailure if it does not fit."""
    array = as_array(value.toarray() if hasattr(value, "toarray") else value)
    try:
        return to_array(array, field.type.dtype) if isinstance(field.type, TensorType) else array
    except ConversionError as error:
        raise ModelFailure(f"the output {quote(field.name)}: {error.problem}") from None


def _example_row(estimator: Any, columns: list[str]) -> dict[str, list[Any]]:
    """Return one row that the estimator takes, by input. It shows each input's type and shape."""
    if columns:
        cells = _example_cells(estimator, columns)
        return {name: [cells[name]] for name in columns if name in cells}
    if any(hasattr(step, "build_analyzer") for step in _steps(estimator)):
        return {INPUT: ["text"]}
    if (width := getattr(estimator, "n_features_in_", None)) is None:
        raise ModelError("the estimator has not been fitted, or does not say what it takes")
    positions = [str(at) for at in range(width)]
    cells = _example_cells(estimator, positions)
    are_text = {isinstance(cell, str) for cell in cells.values()}
    if len(are_text) > 1:
        raise ModelError("its columns are of text and numbers, with no names; fit it on a frame")
    row = [cells.get(x, "") if True in are_text else float(cells.get(x, 0)) for x in positions]
    return {INPUT: [row]}


def _example_cells(estimator: Any, names: list[str]) -> dict[str, Any]:
    """Return an example for each column in use, from the first step that shows their types."""
    for step in _steps(estimator):
        if hasattr(step, "build_analyzer"):  # a text vectoriser
            return dict.fromkeys(names, "text")
        if getattr(step, "n_features_in_", len(names)) != len(names):
            break  # an earlier step has made other columns of them
        if hasattr(step, "transformers_"):
            return _column_transformer_cells(step, names)
        if hasattr(step, "categories_"):
            return dict(zip(names, map(_first_category, step.categories_), strict=True))
    return dict.fromkeys(names, 0.0)


def _first_category(values: Any) -> Any:
    known = [x for x in np.asarray(values).tolist() if x is not None and x == x]
    return np.array(known[:1] or [0.0], _dtype_of(values)).item()


def _column_transformer_cells(step: Any, names: list[str]) -> dict[str, Any]:
    """Return example cells for a ColumnTransformer.

    If several transformers use a column, a text or a category wins over the default of 0.0.
    """
    cells: dict[str, Any] = {}
    for _, transformer, selection in step.transformers_:
        if not (isinstance(transformer, str) and transformer == "drop"):
            selected = [names[at] for at in _selected_positions(step, selection)]
            found = _example_cells(transformer, selected) if selected else {}
            cells = found | cells | {k: x for k, x in found.items() if x or type(x) is not float}
    return cells


def _selected_positions(step: Any, selection: Any) -> Sequence[int]:
    """Return the columns that a ColumnTransformer selects by names, positions, mask or slice."""
    names = list(getattr(step, "feature_names_in_", ()))
    if isinstance(selection, slice):
        start, stop = selection.start, selection.stop
        start = names.index(start) if isinstance(start, str) else start
        stop = names.index(stop) + 1 if isinstance(stop, str) else stop
        return range(step.n_features_in_)[start : stop : selection.step]
    keys = [] if selection is None else np.atleast_1d(selection).tolist()
    if keys and isinstance(keys[0], bool):
        return [at for at, is_selected in enumerate(keys) if is_selected]
    return [names.index(key) if isinstance(key, str) else key for key in keys]


def _steps(estimator: Any) -> Iterator[Any]:
    """Yield an estimator and its parts in the order in which a row meets them.

    Of an ensemble, only the first member is looked at.
    """
    members = getattr(estimator, "estimators_", None)
    if hasattr(estimator, "steps"):
        inner = [step for _, step in estimator.steps]
    elif hasattr(estimator, "calibrated_classifiers_"):
        inner = [estimator.calibrated_classifiers_[0].estimator]
    else:
        # Only the private `_preprocessor` of HistGradientBoosting shows its categories.
        wrapped = ("best_estimator_", "regressor_", "_preprocessor")
        inner = [x for name in wrapped if (x := getattr(estimator, name, None)) is not None]
        inner += members[:1] if isinstance(members, list) else []
        if not inner and hasattr(getattr(estimator, "estimator_", None), "n_features_in_"):
            inner = [estimator.estimator_]
    yield estimator
    for each in inner:
        yield from _steps(each)


def _dtype_of(values: Any) -> np.dtype[Any]:
    """Return the dtype that holds all the values, ignoring None and NaN."""
    kinds = {type(x) for x in np.asarray(values).tolist() if x is not None and x == x}
    if kinds in ({bool}, {int}):
        return np.dtype(bool if kinds == {bool} else np.int64)
    return TEXT if any(issubclass(kind, str) for kind in kinds) else _NUMBER


def _input_field(name: str, rows: list[Any]) -> Field:
    (row,) = rows
    if isinstance(row, list):
        return Field(name, tensor_type(_dtype_of(row), (ROWS, len(row))))
    return Field(name, tensor_type(_dtype_of(rows)))


def _output_fields(estimator: Any) -> tuple[Field, ...]:
    if not hasattr(estimator, "predict"):
        return (Field("output", tensor_type(_NUMBER, (ROWS, None))),)
    if (classes := getattr(estimator, "classes_", None)) is None:
        from sklearn.base import is_regressor  # lazy: an MLflow model may not need scikit-learn

        if hasattr(estimator, "fit_predict") and not is_regressor(estimator):  # it finds clusters
            return (Field(PREDICTION, tensor_type(np.int64)),)
        return (Field(PREDICTION, tensor_type(_NUMBER, None)),)
    if isinstance(classes, list):  # it has several targets
        return (Field(PREDICTION, tensor_type(_dtype_of(np.concatenate(classes)), None)),)
    label = tensor_type(_dtype_of(classes), None)
    if not hasattr(estimator, "predict_proba"):
        return (Field(PREDICTION, label),)
    by_class = MapType("map", label, tensor_type(_NUMBER, None))
    probabilities = SequenceType(f"seq(map({label.name},float64))", by_class)
    return Field(PREDICTION, label), Field("probabilities", probabilities)


def find_obstacle(estimator: Any) -> str | None:
    """Return what may let an estimator's rows affect each other, or None if nothing can."""
    try:
        with open(os.devnull, "wb") as nowhere:
            _Inspector(nowhere, protocol=5).dump(estimator)
    except _MayMixRows as obstacle:
        return str(obstacle)
    except Exception as error:
        return f"its steps cannot be listed ({type(error).__name__})"
    return None


class _MayMixRows(Exception):
    """A part of an estimator is not known to keep rows apart."""


class _Inspector(pickle.Pickler):
    """Checks every object that an estimator holds, however deeply, by pickling it again."""

    def reducer_override(self, part: Any) -> Any:
        """Check one object, and let pickle go on into it. Raises _MayMixRows."""
        named = part if isinstance(part, type) or isroutine(part) else type(part)
        package = (getattr(named, "__module__", None) or "builtins").partition(".")[0]
        if package not in _KNOWN_PACKAGES:
            raise _MayMixRows(f"{quote(named.__name__)} is custom code, which may mix rows")
        if hasattr(part, "get_params") and not isinstance(part, type):
            _check_step(part)
        return NotImplemented


def _check_step(step: Any) -> None:
    name = type(step).__name__
    is_constant_dummy = getattr(step, "strategy", None) in ("prior", "most_frequent")
    if name in _MIXING_STEPS and not is_constant_dummy:
        raise _MayMixRows(f"the step {quote(name)} does not keep rows apart")
    for parameter, value in step.get_params(deep=False).items():
        if parameter not in _USED_ONLY_TO_FIT and _may_see_all_rows(value):
            function = getattr(value, "__name__", type(value).__name__)
            raise _MayMixRows(f"the step {quote(name)} calls {quote(function)}, which may mix rows")


def _may_see_all_rows(value: Any) -> bool:
    """Return whether a value is a function, other than a NumPy one that works cell by cell."""
    if isinstance(value, np.ufunc):
        return value.signature is not None
    return callable(value) and not isinstance(value, type) and not hasattr(value, "get_params")
