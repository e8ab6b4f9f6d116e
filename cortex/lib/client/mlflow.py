"""Runs an MLflow model through its pyfunc flavour, with the signature that it was logged with."""

import threading
import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import mlflow.pyfunc
import numpy as np
import pandas
from mlflow.exceptions import MlflowException
from msgspec.structs import replace

from cortex.lib.client.files import ModelFiles
from cortex.lib.client.model import Model
from cortex.lib.client.settings import RuntimeSettings
from cortex.lib.client.tabular.booster import Boosters, booster_model
from cortex.lib.client.tabular.columns import UNKNOWN, FittedColumn, plain_name
from cortex.lib.client.tabular.mlflow_binding import ArrayBinder, ParamsBinder
from cortex.lib.client.tabular.mlflow_types import (
    example_cell,
    input_fields,
    output_fields,
    to_plain,
    to_series,
)
from cortex.lib.client.tabular.model import (
    DATA_ERRORS,
    INPUT,
    ROWS,
    UNDECLARED_OUTPUT,
    TableModel,
    cast_output,
    find_nullable,
    first_answer,
    reason_of,
    untyped,
)
from cortex.lib.client.tabular.sklearn_independence import find_obstacle
from cortex.lib.errors import BadRows, InputError, ModelError, ModelFailure
from cortex.lib.tensor.arrays import TEXT, ConversionError
from cortex.lib.tensor.binding import PARAMS
from cortex.lib.tensor.names import match_keys
from cortex.lib.tensor.results import ResultForm, as_mapping, by_name
from cortex.lib.tensor.signature import Array, Field, Signature, TensorType, example_request
from cortex.lib.tensor.untyped import Untyped
from cortex.lib.wording import quote

Fields = tuple[Field, ...]

_ESTIMATOR_FLAVOURS = ("mlflow.sklearn", "mlflow.xgboost", "mlflow.lightgbm")


def load_pyfunc(files: ModelFiles, settings: RuntimeSettings) -> Model:
    """Load the model that an MLmodel file describes. Raises whatever its code raises."""
    model = mlflow.pyfunc.load_model(str(files.folder))
    method, is_signed = _method_of(model), model.metadata.get_input_schema() is not None
    raw = model.get_raw_model() if model.loader_module in _ESTIMATOR_FLAVOURS else None
    booster = Boosters(settings.threads).of(raw)
    is_estimator = hasattr(raw, "get_params")
    fitted = _fitted_columns(raw, settings) if is_estimator and is_signed and not booster else {}
    # MLflow's signatures and saved examples lose the dtype `category`, so its pyfunc cannot answer.
    has_categories = any(x.is_typed and x.is_categorical for x in fitted.values())
    has_categories |= bool(booster and booster.codes)
    if is_estimator and method == "predict" and (has_categories or not is_signed):
        from cortex.lib.client.sklearn import load_estimator  # lazy: it imports scikit-learn

        return load_estimator(raw, files, settings)
    if booster and has_categories and not is_estimator:
        booster.classes = None  # A Booster's `predict` gives scores, and no labels.
        return booster_model(booster, files, settings)
    outputs = output_fields(model.metadata.get_output_schema())
    # MLflow does not hold a model to its outputs, and infers those of `predict` for any method.
    is_misdeclared = method != "predict" and not outputs[0].type.name.startswith("float")
    if not _answers_saved_example(model, outputs, files) or is_misdeclared:
        outputs = output_fields(None)
    if is_signed:
        return SignedPyfunc(model, outputs, fitted, files, settings)
    return UnsignedPyfunc(model, raw, outputs, settings)


def _method_of(model: Any) -> str:
    """Return the name of the method that a model was logged to answer with."""
    return str(model.metadata.flavors["python_function"].get("predict_fn", "predict"))


def _fitted_columns(estimator: Any, settings: RuntimeSettings) -> dict[str, FittedColumn]:
    """Return what a scikit-learn estimator shows of its columns, by their `plain_name`."""
    from cortex.lib.client.tabular.sklearn_columns import find_inputs  # lazy, as above

    inputs = find_inputs(estimator, Boosters(settings.threads))
    return {plain_name(x): inputs.columns.get(at, UNKNOWN) for at, x in enumerate(inputs.names)}


def _saved_example(model: Any, files: ModelFiles) -> Any:
    """Return a new copy of the input example that was saved with a model, or None."""
    with suppress(Exception):  # MLflow too goes on without one that it cannot read.
        return model.metadata.load_input_example(str(files.folder))
    return None


def _answers_saved_example(model: Any, outputs: Fields, files: ModelFiles) -> bool:
    """Return whether a model's answer to its saved input example, if it has one, fits the outputs.

    Raises ModelError if it gives no answer.
    """
    if (example := _saved_example(model, files)) is None:
        return True
    params = model.metadata.load_input_example_params(str(files.folder))
    try:
        result = model.predict(example, params)
    except Exception as error:
        raise ModelError(
            f"it cannot answer its own input example ({reason_of(error)}); "
            "install its requirements.txt, or log it again with an example that it answers"
        ) from None
    try:
        _to_outputs(result, outputs)
    except ModelFailure:
        return False
    return True


class _Pyfunc(TableModel):
    """An MLflow pyfunc model. It may be anyone's code, so calls take turns."""

    def __init__(self, model: Any, outputs: Fields) -> None:
        self._model, self._outputs, self._lock = model, outputs, threading.Lock()
        self._is_estimator = model.loader_module in _ESTIMATOR_FLAVOURS
        flavour = quote(model.loader_module)
        self.batching_obstacle = f"a model of {flavour} is not known to keep rows apart"

    def _set_inputs(self, inputs: Fields, settings: RuntimeSettings, columns: list[str]) -> None:
        """Set the signature and the binder for these inputs."""
        declared = self._model.metadata.get_output_schema()
        has_rows = self._is_estimator or (declared is not None and not declared.is_tensor_spec())
        super().__init__(Signature(inputs, self._outputs, has_rows), settings, columns=columns)
        if self._model.metadata.get_input_schema() is None:
            self.binder = ArrayBinder(self.binder)
        if params := self._model.metadata.get_params_schema():
            self.binder = ParamsBinder(self.binder, params)

    def _result(self, data: Any, params: Mapping[str, Any] | None) -> Any:
        return self._model.predict(data, params)

    def _call(self, data: Any, feed: Mapping[str, Any]) -> list[Any]:
        try:
            with self._lock:
                result = self._result(data, feed.get(PARAMS))
        except MlflowException as error:
            if error.error_code == "INVALID_PARAMETER_VALUE":
                raise ValueError(error.message.rpartition("Error: ")[2]) from None
            raise
        self.result_form = _form_of(result, self.signature.outputs)  # No signature tells it.
        return _to_outputs(result, self.signature.outputs)


class UnsignedPyfunc(_Pyfunc):
    """A model with no signature. It gets a data frame for a table, and otherwise an array."""

    input_errors = DATA_ERRORS

    def __init__(
        self, model: Any, booster: Any, outputs: Fields, settings: RuntimeSettings
    ) -> None:
        super().__init__(model, outputs)
        self._set_inputs((Field(INPUT, untyped(Untyped.OBJECT)),), settings, [])
        # LightGBM takes columns by position, which must not depend on the order of JSON's keys.
        names = booster.feature_name() if hasattr(booster, "feature_name") else None
        self._order: list[str] = names or getattr(booster, "feature_names", None) or []

    def _predict(self, feed: Mapping[str, Any]) -> list[Any]:
        if not all(isinstance(row, dict) for row in feed[INPUT]):
            return self._call(feed[INPUT], feed)
        rows = feed[INPUT].tolist()
        is_columns = len(rows) == 1 and all(isinstance(x, list) for x in rows[0].values())
        frame = pandas.DataFrame(rows[0] if is_columns else rows)
        if self._order and self._order[0] != "Column_0":
            try:
                keys = match_keys(frame, self._order)
            except ConversionError as error:
                raise InputError(error.problem) from None
            frame = frame[[keys[name] for name in self._order]]
        return self._call(frame, feed)


class SignedPyfunc(_Pyfunc):
    """A model with a signature. Runs on one row show which of its inputs take a missing value.

    `fitted` has the columns of a scikit-learn estimator, and is empty for any other model.
    """

    def __init__(
        self,
        model: Any,
        outputs: Fields,
        fitted: Mapping[str, FittedColumn],
        files: ModelFiles,
        settings: RuntimeSettings,
    ) -> None:
        super().__init__(model, outputs)
        self._fitted = fitted
        self._schema = schema = model.metadata.get_input_schema()
        self._is_table = not schema.is_tensor_spec()
        self._has_type_hints = model.metadata.to_dict().get("is_signature_from_type_hint")
        inputs = input_fields(schema)
        columns = [field.name for field in inputs if self._is_table]
        # A first signature, in which any input may have a gap, serves for the trial runs.
        lenient = tuple(replace(field, nullable=True) for field in inputs)
        self._set_inputs(lenient, RuntimeSettings(), columns)
        self.example = self._made_up_request()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they would be about rows that no caller has sent
            nullable = self._find_nullable(inputs, files)
        inputs = tuple(replace(x, nullable=x.nullable or x.name in nullable) for x in inputs)
        self._set_inputs(inputs, settings, columns)
        if self._is_estimator:
            self.batching_obstacle = find_obstacle(model.get_raw_model())
        elif not all(field.required for field in inputs):
            self.input_errors = (ValueError, KeyError)  # It may need a column that is left out.

    def _predict(self, feed: Mapping[str, Any]) -> list[Any]:
        given = {x.name: feed[x.name] for x in self.signature.inputs if x.name in feed}
        if self._has_type_hints and self.signature.inputs[0].type.name in (
            Untyped.LIST,
            Untyped.OBJECT,
        ):
            return self._call(given[INPUT].tolist(), feed)  # Its hints check and convert the cells.
        if self._is_table:
            return self._call(self._frame(given), feed)
        return self._call(given if self._schema.has_input_names() else given[INPUT], feed)

    def _result(self, data: Any, params: Mapping[str, Any] | None) -> Any:
        if not (self._fitted and self._is_table):
            return super()._result(data, params)
        # The frame has the signature's types. MLflow would refuse booleans that are all NaN.
        return getattr(self._model.get_raw_model(), _method_of(self._model))(data)

    def _frame(self, given: Mapping[str, Array]) -> Any:
        """Return the data frame of a feed's columns. Raises BadRows."""
        columns, problems = {}, dict[int, str]()
        specs = zip(self.signature.inputs, self._schema.inputs, strict=True)
        for at, (field, spec) in enumerate(specs):
            if (cells := given.get(field.name)) is None and self._is_estimator:
                # MLflow calls a column optional if it had a gap, but the estimator needs them all.
                raise InputError(
                    f"missing column {quote(field.name)}; send null if it has no value"
                )
            if cells is not None:
                key = at if spec.name is None else spec.name
                fitted = self._fitted.get(plain_name(field.name))
                columns[key] = to_series(cells, spec, fitted, field.name, problems)
        if problems:
            raise BadRows(problems)
        return pandas.DataFrame(columns)

    def _explain(self, feed: Mapping[str, Any], error: Exception) -> InputError:
        """Name the rows with NaN where none is taken, which the binder does not look for."""
        problems: dict[int, str] = {}
        for field in self.signature.inputs if self._is_table else ():
            if not field.nullable and (cells := feed[field.name]).dtype.kind == "f":
                problem = f"column {quote(field.name)}: is NaN, which the model does not take"
                problems |= dict.fromkeys(np.flatnonzero(np.isnan(cells)).tolist(), problem)
        return BadRows(problems) if problems else super()._explain(feed, error)

    def _made_up_request(self) -> Mapping[str, object] | None:
        if not self._is_table:
            return example_request(self.signature.inputs)
        specs = zip(self.signature.inputs, self._schema.inputs, strict=True)
        return {field.name: [example_cell(spec.type)] for field, spec in specs}

    def _find_nullable(self, inputs: Fields, files: ModelFiles) -> list[str]:
        """Return the required inputs in which the model takes a missing value."""
        dtypes = {x.name: x.type.dtype for x in inputs if x.required and type(x.type) is TensorType}
        takes_text = self._is_estimator and self._is_table  # Other code may print a gap as "nan".
        names = [k for k, x in dtypes.items() if x.kind == "f" or (x is TEXT and takes_text)]
        saved = _saved_example(self._model, files)
        if isinstance(saved, pandas.DataFrame):
            saved = saved.head(1).rename(columns=str).to_dict("records")
        payloads = [each for each in (saved, self.example) if each is not None]
        if (found := first_answer(self._try, payloads, files, are_valid=False)) is None:
            return names if self._is_estimator else []  # An estimator refuses a gap by itself.
        feed, answer = found[1]
        takes_missing = partial(self._takes_missing, feed, _count_gaps(answer))
        return find_nullable(takes_missing, [[name] for name in names]) if names else []

    def _try(self, payload: Any) -> tuple[dict[str, Array], list[Any]]:
        """Run the model on the first row of a payload, and return that feed and the answer."""
        feed = self.binder.bind(payload).values
        shapes = (getattr(field.type, "shape", None) or () for field in self.signature.inputs)
        if all(shape[:1] == (ROWS,) for shape in shapes):
            feed = {name: cells[:1] for name, cells in feed.items()}
        return feed, self._predict(feed)

    def _takes_missing(self, feed: dict[str, Array], usual_gaps: int, names: list[str]) -> bool:
        """Return whether the model answers, with no new NaN, when these inputs are missing."""
        try:
            answer = self._predict(feed | {name: np.full_like(feed[name], None) for name in names})
        except Exception:
            return False
        return _count_gaps(answer) <= usual_gaps


def _count_gaps(outputs: list[Any]) -> int:
    return sum(int(pandas.isna(np.asarray(each, object)).sum()) for each in outputs)


def _form_of(result: Any, outputs: Fields) -> ResultForm:
    """Return the form in which the outputs give this result back, as MLflow's server writes it."""
    is_list = isinstance(result, list) and bool(result)
    keyed, names = as_mapping(result[0] if is_list else result), [x.name for x in outputs]
    if isinstance(keyed, pandas.Series):
        return "records" if names == [keyed.name] else "first"
    if not isinstance(keyed, Mapping | pandas.DataFrame):
        return "first"
    if len(names) == 1 and names[0] not in keyed:
        return "first"
    return "records" if is_list or isinstance(keyed, pandas.DataFrame) else "named"


def _to_outputs(result: Any, outputs: Fields) -> list[Any]:
    """Return a result (records, columns, a frame or one value) as the signature's outputs."""
    result = list(map(as_mapping, result)) if isinstance(result, list) else as_mapping(result)
    first = result[0] if isinstance(result, list) and result else None
    given = [x.name in first for x in outputs] if isinstance(first, Mapping) else []
    if any(given) and all(has or not x.required for has, x in zip(given, outputs, strict=True)):
        result = {x.name: [row.get(x.name) for row in result] for x in outputs}
    is_frame = hasattr(result, "columns")
    named = by_name(result.items()) if is_frame or isinstance(result, dict) else {}
    if all(field.name in named for field in outputs):
        values = [named[field.name] for field in outputs]
    elif len(outputs) == 1:
        if is_frame:
            result = result.iloc[:, 0] if len(named) == 1 else result.to_dict("records")
        values = [result]
    elif len(named) == len(outputs):
        values = list(named.values())
    else:
        raise ModelFailure("the result does not have the outputs of the model's signature")
    return list(map(_to_output, values, outputs))


def _to_output(value: Any, field: Field) -> Any:
    if field.type is UNDECLARED_OUTPUT:
        return cast_output(value, field) if _is_tensor(value) else to_plain(value)
    return cast_output(to_plain(value) if field.type.name == "string" else value, field)


def _is_tensor(value: Any) -> bool:
    """Return whether a value is a sparse matrix, or another library's tensor."""
    is_known = isinstance(value, np.ndarray | pandas.Series | pandas.Index)
    return hasattr(value, "toarray") or (hasattr(value, "__array__") and not is_known)
