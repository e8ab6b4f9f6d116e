"""Binds what only an MLflow model takes: `params`, and an array where there is no signature."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from mlflow.exceptions import MlflowException

from cortex.lib.client.tabular.model import INPUT
from cortex.lib.errors import InputError
from cortex.lib.tensor.binding import PARAMS, Binder, Feed
from cortex.lib.tensor.inputs import RequestTensors
from cortex.lib.tensor.json_codec import read_json
from cortex.lib.tensor.tables import WithParams
from cortex.lib.wording import quote, suggest

# Clients of the Open Inference Protocol put these among a request's parameters for the server.
_SERVER_PARAMETERS = {
    *("content_type", "headers", "priority", "timeout", "stream", "binary_data_output"),
    *("sequence_id", "sequence_start", "sequence_end", "triton_enable_empty_final_response"),
}


class ArrayBinder(Binder):
    """Binds a list or a lone tensor as the array that NumPy makes of it, and a table as records."""

    def __init__(self, records: Binder) -> None:
        self.reader, self._records = records.reader, records

    def bind(self, payload: Any) -> Feed:
        value = payload.value if type(payload) is WithParams else payload
        if type(value) is RequestTensors and len(value.values) == 1 and not value.is_frame:
            value = value.array(next(iter(value.values)))
        is_array = type(value) is list or (type(value) is np.ndarray and value.ndim > 0)
        if not is_array or not len(value) or isinstance(value[0], Mapping):
            return self._records.bind(payload)
        try:
            return Feed({INPUT: np.array(value)})
        except ValueError:
            raise InputError("the rows do not all have the same length") from None


class ParamsBinder(Binder):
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
        elif type(payload) is WithParams:
            params = payload["params"]
        elif type(payload) is dict and "params" in payload and not self._has_input_named_params:
            payload = dict(payload)
            params = payload.pop("params")
        if params is not None and not isinstance(params, Mapping):
            raise InputError(f'"params": expected an object, got {quote(params)}')
        feed = self._inner.bind(payload)
        if params:
            feed.values[PARAMS] = {name: self._checked(name, x) for name, x in params.items()}
        return feed

    def _checked(self, name: str, value: Any) -> Any:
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
