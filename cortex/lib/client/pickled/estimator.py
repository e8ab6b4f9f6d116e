"""A scikit-learn estimator. Its signature is read from what it was fitted on."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from cortex.config.spec import ApiSpec
from cortex.lib.client.pickled.independence import find_obstacle
from cortex.lib.client.pickled.model import INPUT, PREDICTION, ROWS, ObjectModel, output, tensor
from cortex.lib.errors import ModelError
from cortex.lib.tensor.signature import Field, MapType, SequenceType, Signature, TensorType

_NUMBER, _TEXT = np.dtype(np.float64), np.dtype(object)


def estimator_model(estimator: Any, spec: ApiSpec) -> ObjectModel:
    """Raises ModelError."""
    method = getattr(estimator, "predict", None) or getattr(estimator, "transform", None)
    if method is None or not hasattr(estimator, "get_params"):
        raise ModelError(
            f"it holds a {type(estimator).__name__}, and not a scikit-learn estimator; "
            "load it in a PythonPredictor"
        )
    order = [str(name) for name in getattr(estimator, "feature_names_in_", ())]
    example = _example(estimator, order)
    inputs, outputs = tuple(map(_field, example, example.values())), _outputs(estimator)
    if order:
        from pandas import DataFrame

    def call(feed: Mapping[str, Any]) -> list[Any]:
        rows = DataFrame({x.name: feed[x.name] for x in inputs}) if order else feed[INPUT]
        values = [output(method(rows), outputs[0])]
        if len(outputs) > 1:
            classes, odds = np.asarray(estimator.classes_).tolist(), estimator.predict_proba(rows)
            values.append([dict(zip(classes, row, strict=True)) for row in odds.tolist()])
        return values

    obstacle = find_obstacle(estimator)
    return ObjectModel(Signature(inputs, outputs), call, spec, obstacle, order, example)


def _example(estimator: Any, names: list[str]) -> dict[str, list[Any]]:
    """One row that it takes, by input. That also shows each input's type and shape."""
    if names:
        cells = _cells(estimator, names)
        return {name: [cells[name]] for name in names if name in cells}
    if any(hasattr(step, "build_analyzer") for step in _steps(estimator)):
        return {INPUT: ["text"]}
    if (width := getattr(estimator, "n_features_in_", None)) is None:
        raise ModelError("the estimator has not been fitted, or does not say what it takes")
    cells = _cells(estimator, places := [str(at) for at in range(width)])
    if len(kinds := {isinstance(cell, str) for cell in cells.values()}) > 1:
        raise ModelError("its columns are of text and numbers, with no names; fit it on a frame")
    row = [cells.get(x, "") if True in kinds else float(cells.get(x, 0)) for x in places]
    return {INPUT: [row]}


def _field(name: str, rows: list[Any]) -> Field:
    (row,) = rows
    if isinstance(row, list):
        return Field(name, tensor(_type_of(row), (ROWS, len(row))))
    return Field(name, tensor(_type_of(rows)))


def _cells(estimator: Any, names: list[str]) -> dict[str, Any]:
    """A value for each column that it uses. The first step that has seen their values tells."""
    for step in _steps(estimator):
        if hasattr(step, "build_analyzer"):
            return dict.fromkeys(names, "text")
        if getattr(step, "n_features_in_", len(names)) != len(names):
            break  # an earlier step has made other columns of them
        if hasattr(step, "transformers_"):
            return _split_cells(step, names)
        if hasattr(step, "categories_"):
            return dict(zip(names, map(_a_category, step.categories_), strict=True))
    return dict.fromkeys(names, 0.0)


def _a_category(values: Any) -> Any:
    known = [x for x in np.asarray(values).tolist() if x is not None and x == x]
    return np.array(known[:1] or [0.0], _type_of(values)).item()


def _split_cells(splitter: Any, names: list[str]) -> dict[str, Any]:
    """Of a ColumnTransformer. Of two uses of a column, the one that is no plain number wins."""
    cells: dict[str, Any] = {}
    for label, transformer, _ in splitter.transformers_:
        if not (isinstance(transformer, str) and transformer == "drop"):
            taken = [names[at] for at in splitter._transformer_to_input_indices[label]]
            found = _cells(transformer, taken) if taken else {}
            cells = found | cells | {k: x for k, x in found.items() if x or type(x) is not float}
    return cells


def _steps(estimator: Any) -> Iterator[Any]:
    """In the order in which a row meets them. Of an ensemble, those of its first member."""
    members = getattr(estimator, "estimators_", None)
    if hasattr(estimator, "steps"):
        inner = [step for _, step in estimator.steps]
    elif hasattr(estimator, "calibrated_classifiers_"):
        inner = [estimator.calibrated_classifiers_[0].estimator]
    else:
        wrapped = ("best_estimator_", "regressor_", "_preprocessor")
        inner = [x for name in wrapped if (x := getattr(estimator, name, None)) is not None]
        inner += members[:1] if isinstance(members, list) else []
        if not inner and hasattr(getattr(estimator, "estimator_", None), "n_features_in_"):
            inner = [estimator.estimator_]
    yield estimator
    for each in inner:
        yield from _steps(each)


def _type_of(values: Any) -> np.dtype[Any]:
    kinds = {type(x) for x in np.asarray(values).tolist() if x is not None and x == x}
    if kinds in ({bool}, {int}):
        return np.dtype(bool if kinds == {bool} else np.int64)
    return _TEXT if any(issubclass(kind, str) for kind in kinds) else _NUMBER


def _outputs(estimator: Any) -> tuple[Field, ...]:
    if not hasattr(estimator, "predict"):
        return (Field("output", tensor(_NUMBER, (ROWS, None))),)
    if (classes := getattr(estimator, "classes_", None)) is None:
        from sklearn.base import is_regressor

        gives_groups = hasattr(estimator, "fit_predict") and not is_regressor(estimator)
        return (Field(PREDICTION, tensor(np.int64) if gives_groups else tensor(_NUMBER, None)),)
    if isinstance(classes, list):  # of each of several targets
        return (Field(PREDICTION, tensor(_type_of(np.concatenate(classes)), None)),)
    label = tensor(_type_of(classes), None)
    if not hasattr(estimator, "predict_proba"):
        return (Field(PREDICTION, label),)
    odds = MapType("map", label, TensorType("float64", _NUMBER, None))
    name = f"seq(map({label.name},float64))"
    return Field(PREDICTION, label), Field("probabilities", SequenceType(name, odds))
