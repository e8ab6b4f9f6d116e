"""Loads the models that are Python objects: pickled estimators and MLflow pyfunc models.

Loading either runs code from the model's files, so both need --allow-pickle.
"""

import os
import threading
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from cortex.lib.client.files import MLMODEL, ModelFiles
from cortex.lib.client.model import Model
from cortex.lib.client.settings import RuntimeSettings
from cortex.lib.client.sklearn_independence import find_obstacle
from cortex.lib.client.table import INPUT, PREDICTION, ROWS, TableModel, cast_output, tensor_type
from cortex.lib.errors import InputError, ModelError
from cortex.lib.tensor.binding import Binder, Feed
from cortex.lib.tensor.inputs import RequestTensors
from cortex.lib.tensor.json_codec import read_json
from cortex.lib.tensor.results import by_name
from cortex.lib.tensor.signature import Field, OpaqueType, Signature, ValueType
from cortex.lib.wording import one_line, quote, suggest

_EXTRAS = {"joblib": "sklearn", "sklearn": "sklearn", "pandas": "sklearn", "mlflow": "mlflow"}
_ESTIMATOR_FLAVOURS = ("mlflow.sklearn", "mlflow.xgboost", "mlflow.lightgbm")
_ANY = OpaqueType("any")  # the type of an output that nothing declares
_COLUMN_DTYPES = {"boolean": "bool", "integer": "int32", "long": "int64", "string": "object"}
_COLUMN_DTYPES |= {"float": "float32", "double": "float64"}
# The key of MLflow's `params` in a feed. No input has this name, so the call is not batched.
_PARAMS = "\0params"
# Clients of the Open Inference Protocol put these among a request's parameters for the server.
_SERVER_PARAMETERS = {
    *("content_type", "headers", "priority", "timeout", "stream", "binary_data_output"),
    *("sequence_id", "sequence_start", "sequence_end", "triton_enable_empty_final_response"),
}


def load_pickle(path: Path, files: ModelFiles, settings: RuntimeSettings) -> Model:
    """Load the estimator in a pickle, or the model that an MLmodel file describes."""
    try:
        if path != files.folder / MLMODEL:
            return _estimator_model(import_module("joblib").load(path), files, settings)
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow.pyfunc  # lazy: it is large, and in an extra of its own

        model = mlflow.pyfunc.load_model(str(files.folder))
        if model.metadata.get_input_schema() is not None:
            return PyfuncModel(model, settings)
        if "sklearn" in model.metadata.flavors:
            return _estimator_model(model.get_raw_model(), files, settings)
        raise ModelError("it has no signature; log it with a signature or an input_example")
    except (Exception, SystemExit) as error:
        raise ModelError(f"{files.source}: {_load_problem(path.name, error)}") from None


def _estimator_model(estimator: Any, files: ModelFiles, settings: RuntimeSettings) -> Model:
    from cortex.lib.client.sklearn import load_estimator  # lazy: MLflow may need no scikit-learn

    return load_estimator(estimator, files, settings)


def _load_problem(name: str, error: BaseException) -> str:
    """Return why a file has failed to load, and what to do about it."""
    if isinstance(error, ModelError):
        return str(error)
    if isinstance(error, ModuleNotFoundError):
        package = str(error.name).partition(".")[0]
        if extra := _EXTRAS.get(str(error.name)):
            return f"it needs {package}, from the [{extra}] extra: install cortex-serve[{extra}]"
        return (
            f"it needs {error.name}; install {package} in the version that wrote {name}, "
            "or if it is your own module, put its folder on PYTHONPATH"
        )
    if isinstance(error, AttributeError) and "__main__" in str(error):
        return (
            f"{name} refers to a class or function of the script that wrote it; "
            "load it in a PythonPredictor whose file defines that"
        )
    return (
        f"{name} cannot be loaded ({type(error).__name__}: {one_line(str(error))}); "
        "check that it is whole, and that its libraries are in the versions that wrote it"
    )


class PyfuncModel(TableModel):
    """An MLflow pyfunc model, with the signature that it was logged with."""

    def __init__(self, model: Any, settings: RuntimeSettings) -> None:
        schema = model.metadata.get_input_schema()
        inputs = _fields(schema, INPUT)
        if unsupported := next((field for field in inputs if field.type is _ANY), None):
            raise ModelError(
                f"the input {quote(unsupported.name)} is not of numbers, booleans or text; "
                "load the model in a PythonPredictor"
            )
        declared = _fields(model.metadata.get_output_schema(), PREDICTION)
        outputs = tuple(Field(x.name, x.type, required=x.type is not _ANY) for x in declared)
        signature = Signature(inputs, outputs or (Field(PREDICTION, _ANY, required=False),))
        self._model, self._pandas = model, import_module("pandas")
        self._is_table, self._is_named = not schema.is_tensor_spec(), schema.has_input_names()
        self._lock = threading.Lock()  # The model may be anyone's code, so calls take turns.
        columns = [x.name for x in inputs] if self._is_table else []
        super().__init__(signature, settings, columns=columns)
        if params := model.metadata.get_params_schema():
            self.binder = _ParamsBinder(self.binder, params)
        if (flavour := model.loader_module) in _ESTIMATOR_FLAVOURS:
            self.batching_obstacle = find_obstacle(model.get_raw_model())
        else:
            self.batching_obstacle = f"a model of {quote(flavour)} is not known to keep rows apart"

    def _predict(self, feed: Mapping[str, Any]) -> list[Any]:
        data: Any = {x.name: feed[x.name] for x in self.signature.inputs if x.name in feed}
        if self._is_table:
            data = self._pandas.DataFrame(
                data if self._is_named else dict(enumerate(data.values()))
            )
        elif not self._is_named:
            data = data[INPUT]
        with self._lock:
            return _to_outputs(self._model.predict(data, feed.get(_PARAMS)), self.signature.outputs)


def _fields(schema: Any, unnamed: str) -> tuple[Field, ...]:
    """Return the fields of an MLflow schema. `unnamed` is the stem for any that lack a name."""
    columns = schema.inputs if schema else []
    return tuple(
        Field(
            str(each.name) if each.name is not None else unnamed + f"_{at}" * (len(columns) > 1),
            _column_type(each),
            getattr(each, "required", True) is not False,
        )
        for at, each in enumerate(columns)
    )


def _column_type(column: Any) -> ValueType:
    if not isinstance(column.type, np.dtype):
        dtype = _COLUMN_DTYPES.get(getattr(column.type, "name", ""))
        return tensor_type(dtype) if dtype else _ANY
    first, *rest = (None if size == -1 else size for size in column.shape or (-1,))
    is_supported = column.type.kind in "biufOU"
    return tensor_type(column.type, (first or ROWS, *rest)) if is_supported else _ANY


def _to_outputs(result: Any, outputs: tuple[Field, ...]) -> list[Any]:
    """Return a result (records, columns, a frame or one value) as the signature's outputs."""
    first = result[0] if isinstance(result, list) and result else None
    if isinstance(first, Mapping) and all(field.name in first for field in outputs):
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
        raise TypeError("the result does not have the outputs of the model's signature")
    return [
        value
        if field.type is _ANY and not hasattr(value, "__array__")
        else cast_output(value, field)
        for value, field in zip(values, outputs, strict=True)
    ]


class _ParamsBinder(Binder):
    """Binds inputs as another binder does, and adds the `params` that MLflow's signature declares.

    They come as the `parameters` of an Open Inference request, or as "params" beside the inputs.
    """

    def __init__(self, inner: Binder, schema: Any) -> None:
        self.reader, self._inner = inner.reader, inner
        self._declared = {each.name: each for each in schema.params}
        self._has_input_named_params = any(x.name == "params" for x in self.reader.inputs)

    def bind(self, payload: Any) -> Feed:
        params: Any = None
        if type(payload) is RequestTensors:
            pairs = (payload.parameters or {}).items()
            params = {k: x for k, x in pairs if k in self._declared or k not in _SERVER_PARAMETERS}
        elif isinstance(payload, Mapping) and not self._has_input_named_params:
            params = payload.get("params")
        if params is not None and not isinstance(params, Mapping):
            raise InputError(f'"params": expected an object, got {quote(params)}')
        feed = self._inner.bind(payload)
        if params:
            feed.values[_PARAMS] = {name: self._checked(name, x) for name, x in params.items()}
        return feed

    def _checked(self, name: str, value: Any) -> Any:
        from mlflow.exceptions import MlflowException  # lazy: MLflow is in an extra of its own

        if (param := self._declared.get(name)) is None:
            raise InputError(f"no parameter {quote(name)}; {suggest(name, self._declared)}")
        kind = getattr(param.dtype, "name", "object")
        try:
            # gRPC's parameters are scalars, so a list or an object comes as JSON text.
            is_encoded = isinstance(value, str) and (param.shape or kind == "object")
            decoded = read_json(value.encode()) if is_encoded else value
            param.validate_param_spec(decoded, param)
        except (MlflowException, InputError, ValueError):
            expected = f"a list of {kind}" if param.shape else kind
            problem = f"expected {expected}, got {quote(value)}"
            raise InputError(f"parameter {quote(name)}: {problem}") from None
        return decoded
