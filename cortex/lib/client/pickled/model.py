"""A Python object's method, run as a model with a signature."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from cortex.config.spec import ApiSpec
from cortex.lib.errors import InputError, ModelFailure
from cortex.lib.tensor.arrays import ConversionError, as_array, to_array
from cortex.lib.tensor.binding import Binder, Feed
from cortex.lib.tensor.inputs import RequestTensors
from cortex.lib.tensor.signature import Field, OpaqueType, Shape, Signature, TensorType
from cortex.lib.wording import listing, one_line, quote, redact

ROWS = "N"
INPUT, PREDICTION = "input", "prediction"
ANY = OpaqueType("any")  # of an output that nothing declares

Call = Callable[[Mapping[str, Any]], list[Any]]


def tensor(dtype: Any, shape: Shape | None = (ROWS,)) -> TensorType:
    dtype = np.dtype(dtype)
    if dtype.kind in "OUT":
        return TensorType("string", np.dtype(object), shape)
    return TensorType(dtype.name, dtype, shape)


def output(value: Any, field: Field) -> Any:
    """Nothing holds the object to its signature, so a cast must lose no value."""
    array = as_array(value.toarray() if hasattr(value, "toarray") else value)
    try:
        return to_array(array, field.type.dtype) if isinstance(field.type, TensorType) else array
    except ConversionError as misfit:
        raise ModelFailure(f"the output {quote(field.name)}: {misfit.problem}") from None


class ObjectModel:
    """`order` names the columns of a matrix, if the inputs are columns."""

    def __init__(
        self,
        signature: Signature,
        call: Call,
        spec: ApiSpec,
        batching_obstacle: str | None,
        order: Sequence[str] = (),
        example: Mapping[str, object] | None = None,
    ) -> None:
        self.signature, self.example = signature, example
        self.binder: Binder = _TableBinder(signature.inputs, spec, order)
        self.batching_obstacle = batching_obstacle
        self._call = call

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        try:
            return self._call(feed)
        except ValueError as error:  # as for NaN, or a category that it has not seen
            reason = redact(one_line(str(error).partition("\n")[0]))
            raise InputError(f"the model refused the input: {reason}") from None


class _TableBinder(Binder):
    """Columns may also come as a matrix, in the order in which the model was fitted."""

    def __init__(self, inputs: tuple[Field, ...], spec: ApiSpec, order: Sequence[str]) -> None:
        super().__init__(inputs, spec.predictor.missing_values, spec.tensors)
        self._order = order if len(inputs) > 1 else ()

    def bind(self, payload: Any) -> Feed:
        if self._order and (rows := self._matrix(payload)) is not None:
            rows = rows if isinstance(rows[0], list) else [rows]
            for at, row in enumerate(rows):
                if not isinstance(row, list) or len(row) != len(self._order):
                    raise InputError(
                        f"row {at}: expected {len(self._order)} values, for {listing(self._order)}"
                    )
            payload = dict(zip(self._order, map(list, zip(*rows, strict=True)), strict=True))
        return super().bind(payload)

    def _matrix(self, payload: Any) -> list[Any] | None:
        if type(payload) is RequestTensors and len(payload.values) == 1:
            (key,) = payload.values
            payload = payload if key in self._order else payload.array(key)
        rows = payload.tolist() if isinstance(payload, np.ndarray) else payload
        return rows if type(rows) is list and rows and not isinstance(rows[0], Mapping) else None
