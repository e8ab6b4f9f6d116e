"""Reads a request's parameters as the `params` that an MLflow model's signature declares."""

from collections.abc import Mapping
from typing import Any

from cortex.lib.errors import InputError
from cortex.lib.tensor.binding import Binder, Feed
from cortex.lib.tensor.inputs import RequestTensors
from cortex.lib.tensor.json_codec import read_json
from cortex.lib.wording import quote, suggest

# The key under which they lie in a feed. It is no input's name, so the call joins no batch.
PARAMS = "\0params"
# What Open Inference clients put among a request's parameters for the server.
_FOR_THE_SERVER = {"content_type", "headers", "priority", "timeout", "stream", "binary_data_output"}
_FOR_THE_SERVER |= {"sequence_id", "sequence_start", "sequence_end"}
_FOR_THE_SERVER |= {"triton_enable_empty_final_response"}


class ParamsBinder(Binder):
    """Binds inputs as another binder does, and adds V2's `parameters` or a body's `params`."""

    def __init__(self, inputs: Binder, schema: Any) -> None:
        self.reader, self._inputs = inputs.reader, inputs
        self._declared = {each.name: each for each in schema.params}
        self._has_input_named_params = any(x.name == "params" for x in self.reader.inputs)

    def bind(self, payload: Any) -> Feed:
        given: Any = None
        if type(payload) is RequestTensors:
            pairs = (payload.parameters or {}).items()
            given = {k: x for k, x in pairs if k in self._declared or k not in _FOR_THE_SERVER}
        elif isinstance(payload, Mapping) and not self._has_input_named_params:
            given = payload.get("params")
        if given is not None and not isinstance(given, Mapping):
            raise InputError(f'"params": expected an object, got {quote(given)}')
        feed = self._inputs.bind(payload)
        if given:
            feed.values[PARAMS] = {name: self._checked(name, x) for name, x in given.items()}
        return feed

    def _checked(self, name: str, value: Any) -> Any:
        from mlflow.exceptions import MlflowException

        if (param := self._declared.get(name)) is None:
            raise InputError(f"no parameter {quote(name)}; {suggest(name, self._declared)}")
        kind = getattr(param.dtype, "name", "object")
        try:
            # gRPC's parameters are scalars, so a list or an object comes as JSON text.
            is_encoded = isinstance(value, str) and (param.shape or kind == "object")
            read = read_json(value.encode()) if is_encoded else value
            param.validate_param_spec(read, param)
        except (MlflowException, InputError, ValueError):
            expected = f"a list of {kind}" if param.shape else kind
            problem = f"expected {expected}, got {quote(value)}"
            raise InputError(f"parameter {quote(name)}: {problem}") from None
        return read
