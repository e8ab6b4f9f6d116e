"""Turns a protocol's tensors into the payload of user code, by the signature that it declares."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from cortex.lib.client.settings import MissingValues
from cortex.lib.tensor.arrays import BYTES, TEXT, as_text
from cortex.lib.tensor.binding import Binder
from cortex.lib.tensor.inputs import RequestTensors, require_default_signature, writable
from cortex.lib.tensor.json_codec import TensorReader
from cortex.lib.tensor.signature import Array, Field, Shape, Signature, TensorType

_DECLARED_DTYPES = {"string": TEXT, "bytes": BYTES, "bfloat16": np.dtype(np.float32)}


def declared_field(name: str, type_name: str, shape: Shape | None) -> Field:
    """Return the field for an input or output that a configuration declares."""
    dtype = _DECLARED_DTYPES[type_name] if type_name in _DECLARED_DTYPES else np.dtype(type_name)
    return Field(name, TensorType("string" if dtype is BYTES else type_name, dtype, shape))


class DeclaredSignature:
    """The signature of a predictor. If it has no inputs, types come from each request.

    `form` turns arrays into the type with which the predictor has annotated its payload.
    """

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
        """Return a request's tensors by name, checked, cast and writable."""
        require_default_signature(given.signature)
        if self._binder:
            arrays = self._binder.bind(given).values
        else:
            arrays = {key: given.array(key) for key in given.values}
            if not given.keeps_bytes:
                for key, array in arrays.items():
                    arrays[key] = as_text(array) if array.dtype == object else array
        return {name: writable(array) for name, array in arrays.items()}

    def payload(self, given: RequestTensors) -> Any:
        """Return a request's tensors in the form that `predict` takes."""
        arrays = self.arrays(given)
        if self._form:
            return self._form(arrays)
        return arrays if given.is_named else next(iter(arrays.values()))


UNDECLARED = DeclaredSignature(Signature((), ()))


class TensorBody(ABC):
    """The base of the request bodies of protocols that carry tensors."""

    __slots__ = ()
    declared: DeclaredSignature

    @abstractmethod
    def tensors(self, reader: TensorReader) -> RequestTensors:
        """Return the request's tensors. `reader` knows the inputs that they are for."""

    def payload(self) -> Any:
        """Return the tensors in the form that `predict` takes."""
        return self.declared.payload(self.tensors(self.declared.reader))

    def arrays(self) -> dict[str, Array]:
        """Return the tensors by name. An input with no name has the key ""."""
        return self.declared.arrays(self.tensors(self.declared.reader))
