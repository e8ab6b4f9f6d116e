"""An MLflow pyfunc model, by the signature that it was logged with."""

import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cortex.config.spec import ApiSpec
from cortex.lib.client.pickled.estimator import estimator_model
from cortex.lib.client.pickled.independence import find_obstacle
from cortex.lib.client.pickled.model import (
    ANY,
    INPUT,
    PREDICTION,
    ROWS,
    ObjectModel,
    output,
    tensor,
)
from cortex.lib.client.pickled.params import PARAMS, ParamsBinder
from cortex.lib.errors import ModelError
from cortex.lib.tensor.results import by_name
from cortex.lib.tensor.signature import Field, Signature, ValueType
from cortex.lib.wording import quote

_COLUMNS = {"boolean": "bool", "integer": "int32", "long": "int64", "string": "object"}
_COLUMNS |= {"float": "float32", "double": "float64"}


def pyfunc_model(folder: Path, spec: ApiSpec) -> ObjectModel:
    """Raises ModelError, or whatever loading the model does."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow.pyfunc
    from pandas import DataFrame

    model = mlflow.pyfunc.load_model(str(folder))
    takes, gives = model.metadata.get_input_schema(), model.metadata.get_output_schema()
    if takes is None:
        if "sklearn" in model.metadata.flavors:
            return estimator_model(model.get_raw_model(), spec)
        raise ModelError("it has no signature; log it with a signature or an input_example")
    inputs, outputs = _fields(takes, INPUT), _fields(gives, PREDICTION)
    for field in (each for each in inputs if each.type is ANY):
        raise ModelError(
            f"the input {quote(field.name)} is not of numbers, booleans or text; "
            "load the model in a PythonPredictor"
        )
    outputs = tuple(Field(x.name, x.type, x.type is not ANY) for x in outputs)
    outputs = outputs or (Field(PREDICTION, ANY, False),)
    is_table, is_named = not takes.is_tensor_spec(), takes.has_input_names()
    one_at_a_time = threading.Lock()  # it may be anyone's code

    def call(feed: Mapping[str, Any]) -> list[Any]:
        given: Any = {x.name: feed[x.name] for x in inputs if x.name in feed}
        if is_table:
            given = DataFrame(given if is_named else dict(enumerate(given.values())))
        elif not is_named:
            given = given[INPUT]
        with one_at_a_time:
            return _in_order(model.predict(given, feed.get(PARAMS)), outputs)

    order = [field.name for field in inputs] if is_table else []
    loaded = ObjectModel(Signature(inputs, outputs), call, spec, _batching_obstacle(model), order)
    if schema := model.metadata.get_params_schema():
        loaded.binder = ParamsBinder(loaded.binder, schema)
    return loaded


def _batching_obstacle(model: Any) -> str | None:
    """Return why the model's rows might affect each other, or None if they cannot."""
    if model.loader_module in ("mlflow.sklearn", "mlflow.xgboost", "mlflow.lightgbm"):
        return find_obstacle(model.get_raw_model())
    return f"a model of {quote(model.loader_module)} is not known to keep rows apart"


def _fields(schema: Any, unnamed: str) -> tuple[Field, ...]:
    listed = schema.inputs if schema else []
    return tuple(
        Field(
            str(each.name) if each.name is not None else unnamed + f"_{at}" * (len(listed) > 1),
            _type(each),
            getattr(each, "required", True) is not False,
        )
        for at, each in enumerate(listed)
    )


def _type(column: Any) -> ValueType:
    if isinstance(column.type, np.dtype):
        first, *rest = (None if size == -1 else size for size in column.shape or (-1,))
        return tensor(column.type, (first or ROWS, *rest)) if column.type.kind in "biufOU" else ANY
    dtype = _COLUMNS.get(getattr(column.type, "name", ""))
    return tensor(dtype) if dtype else ANY


def _in_order(result: Any, outputs: tuple[Field, ...]) -> list[Any]:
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
        value if field.type is ANY and not hasattr(value, "__array__") else output(value, field)
        for value, field in zip(values, outputs, strict=True)
    ]
