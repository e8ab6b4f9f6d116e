"""Reads requests in the form of Hugging Face's inference API: `{"inputs": ..., "parameters": ...}`.

A model also takes its signature's inputs in all the forms that other models do. It then answers
with its outputs by name, which is what jobs and the tensor protocols use.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec import Struct

from cortex.lib.client.settings import RuntimeSettings
from cortex.lib.errors import InputError
from cortex.lib.tensor.arrays import TEXT, object_column
from cortex.lib.tensor.binding import PARAMS, Binder, Feed
from cortex.lib.tensor.inputs import RequestTensors
from cortex.lib.tensor.parameters import read_parameters
from cortex.lib.tensor.signature import Array, Field, Shape, TensorType
from cortex.lib.tensor.tables import WithParams
from cortex.lib.tensor.texts import check_texts, require_few_texts
from cortex.lib.wording import quote

T = TypeVar("T")
Columns = dict[str, Sequence[Any]]  # by the input's name, with a cell for each row
Reply = Callable[[list[Any]], Any]  # from the model's outputs to the request's answer

_ROWS = "N"
# Callers of Hugging Face's own API send "options" for its cache and its queue.
_ENVELOPE_KEYS = ("inputs", "parameters", "options")


class TaskBinder(Binder, ABC):
    """Binds one task's requests. Each feed holds the task's parameters under PARAMS."""

    parameters: type[Struct]

    def __init__(
        self, inputs: tuple[Field, ...], settings: RuntimeSettings, parameters: type[Struct]
    ) -> None:
        super().__init__(inputs, settings.missing_values)
        self.parameters, self._defaults, self._settings = parameters, parameters(), settings

    @abstractmethod
    def read(self, inputs: Any, parameters: Any) -> tuple[Columns, Reply]:
        """Return the columns in a request's "inputs", and what makes its answer."""

    def check(self, feed: Feed) -> None:
        """Raise InputError if the model cannot do what a feed asks."""

    def bind(self, payload: Any) -> Feed:
        is_object = type(payload) is dict
        if is_object and isinstance(payload.get(PARAMS), Struct):  # a feed, which a shadow repeats
            return Feed(payload)
        given = self._given_parameters(payload)
        parameters = read_parameters(given, self.parameters) if given else self._defaults
        if is_object and "inputs" in payload:
            columns, reply = self.read(payload["inputs"], parameters)
            feed = Feed({name: object_column(x) for name, x in columns.items()}, reply=reply)
        else:
            feed = super().bind(payload.value if type(payload) is WithParams else payload)
        for cells in feed.values.values():
            self.check_limits(cells)
        feed.values[PARAMS] = parameters
        self.check(feed)
        return feed

    def _given_parameters(self, payload: Any) -> Mapping[str, Any]:
        known = self.parameters.__struct_fields__
        if type(payload) is RequestTensors:  # which has parameters for the server too
            return {k: x for k, x in (payload.parameters or {}).items() if k in known}
        if type(payload) is WithParams:
            return dict(payload["params"])
        if type(payload) is not dict:
            return {}
        if not isinstance(given := payload.get("parameters") or {}, dict):
            raise InputError(f'"parameters": expected an object, got {quote(given)}')
        if self._settings.runs_by_column:  # a job's row may have any other keys
            return given
        if "inputs" not in payload:
            return {k: x for k, x in payload.items() if k in known} | given
        # TEI's clients put the parameters beside the inputs.
        return {k: x for k, x in payload.items() if k not in _ENVELOPE_KEYS} | given

    def check_limits(self, cells: Array) -> None:
        """Raise HTTPError if a column has too many cells, or a text that is too long or broken."""
        if not self._settings.runs_by_column:  # a job chooses how many rows to run
            require_few_texts(len(cells), self._settings.max_texts)
        check_texts(cells.tolist(), self._settings.max_text_length)


def read_inputs(inputs: Any, kind: Any, expected: str) -> Any:
    """Return a request's "inputs" as that type, or raise an InputError that says `expected`."""
    try:
        return msgspec.convert(inputs, kind)
    except (msgspec.ValidationError, UnicodeError):
        raise InputError(f'"inputs": expected {expected}, got {quote(inputs)}') from None


def one_or_many(inputs: T | list[T]) -> tuple[list[T], Reply]:
    """Return inputs as a list, and a reply with the first output: its only row for one input."""
    if isinstance(inputs, list):
        return inputs, lambda outputs: outputs[0]
    return [inputs], lambda outputs: outputs[0][0]


def column(name: str, dtype: Any = TEXT, *sizes: int, required: bool = True) -> Field:
    """Return an input or output with a cell for each row. By default the cells are texts."""
    shape: Shape = (_ROWS, *sizes)
    dtype = np.dtype(dtype)
    type_name = "string" if dtype.kind in "OS" else dtype.name
    return Field(name, TensorType(type_name, dtype, shape), required)
