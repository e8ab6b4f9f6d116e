"""A predictor's own signature, and the payload that it gets from a protocol's tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from cortex.config.predictor_spec import FieldSpec, MissingValues
from cortex.lib.tensor.arrays import BYTES, as_text
from cortex.lib.tensor.binding import Binder
from cortex.lib.tensor.inputs import RequestTensors, require_default_signature, writable
from cortex.lib.tensor.json_codec import TensorReader
from cortex.lib.tensor.signature import Array, Field, Signature, TensorType

_HELD_AS = {"string": np.dtype(object), "bytes": BYTES, "bfloat16": np.dtype(np.float32)}


def declared_field(spec: FieldSpec) -> Field:
    dtype = _HELD_AS[spec.type] if spec.type in _HELD_AS else np.dtype(spec.type)
    return Field(
        spec.name, TensorType("string" if dtype is BYTES else spec.type, dtype, spec.shape)
    )


class DeclaredSignature:
    """With no inputs, types come from the request. `form` gives arrays the annotated form."""

    def __init__(
        self,
        signature: Signature,
        missing: MissingValues = "refuse",
        form: Callable[[Mapping[str, Array]], Any] | None = None,
    ) -> None:
        self.signature = signature
        self.outputs = signature.outputs
        self._form = form
        self._binder = Binder(signature.inputs, missing) if signature.inputs else None
        self.reader = TensorReader(signature.inputs)

    def arrays(self, given: RequestTensors) -> dict[str, Array]:
        """They may be written to."""
        require_default_signature(given.signature)
        if self._binder:
            arrays = self._binder.bind(given).values
        else:
            arrays = {key: given.array(key) for key in given.values}
            for key, array in () if given.keeps_bytes else arrays.items():
                arrays[key] = as_text(array) if array.dtype == object else array
        return {name: writable(array) for name, array in arrays.items()}

    def payload(self, given: RequestTensors) -> Any:
        arrays = self.arrays(given)
        if self._form:
            return self._form(arrays)
        return arrays if given.is_named else next(iter(arrays.values()))


UNDECLARED = DeclaredSignature(Signature((), ()))


class TensorBody(ABC):
    """The `Body` of a protocol that carries tensors."""

    __slots__ = ()
    declared: DeclaredSignature

    @abstractmethod
    def tensors(self, reader: TensorReader) -> RequestTensors: ...

    def payload(self) -> Any:
        return self.declared.payload(self.tensors(self.declared.reader))

    def arrays(self) -> dict[str, Array]:
        """By name, for a predictor of another convention. An input with no name has ""."""
        return self.declared.arrays(self.tensors(self.declared.reader))
