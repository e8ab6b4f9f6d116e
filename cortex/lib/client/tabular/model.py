"""Holds what all models share that are Python objects and predict from a table's rows."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from cortex.lib.client.files import ModelFiles
from cortex.lib.client.model import Model, refused_input
from cortex.lib.errors import HTTPError, InputError, ModelError, ModelFailure
from cortex.lib.examples import EXAMPLES
from cortex.lib.tensor.arrays import ANY, TEXT, ConversionError, as_array, to_array
from cortex.lib.tensor.results import MapRows
from cortex.lib.tensor.signature import Field, OpaqueType, Shape, TensorType
from cortex.lib.tensor.untyped import Untyped
from cortex.lib.wording import one_line, quote

T = TypeVar("T")

ROWS = "N"  # the name of the first dimension
INPUT, PREDICTION = "input", "prediction"
UNDECLARED_OUTPUT = OpaqueType("any")
# What code raises when a value is not as it expects, such as a KeyError for an absent column.
DATA_ERRORS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, AssertionError)
# No input explains these.
_BROKEN_MODEL_ERRORS = (ImportError, NameError, OSError, RuntimeError)
_MAX_TRIALS = 200  # runs at a load, to learn where a model takes missing values


class TableModel(Model):
    """A Python object that predicts from rows."""

    input_errors: tuple[type[Exception], ...] = (ValueError,)  # these mean a bad input

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        return [x.to_list() if type(x) is MapRows else x for x in self.run_by_column(feed)]

    def run_by_column(self, feed: Mapping[str, Any]) -> list[Any]:
        try:
            return self._predict(feed)
        except self.input_errors as error:
            raise self._explain(feed, error) from None

    @abstractmethod
    def _predict(self, feed: Mapping[str, Any]) -> list[Any]:
        """Call the object, and return its outputs in the signature's order."""

    def _explain(self, feed: Mapping[str, Any], error: Exception) -> InputError:
        """Return the error for the caller, when the object has refused an input."""
        return refused_input(reason_of(error))


def reason_of(error: Exception) -> str:
    """Return the first line of an error's text, and its type unless it is a ValueError."""
    text = one_line(str(error).strip().partition("\n")[0])
    return text if isinstance(error, ValueError | HTTPError) else f"{type(error).__name__}: {text}"


def first_answer(
    run: Callable[[T], Any], examples: Iterable[T], files: ModelFiles, *, are_valid: bool
) -> tuple[T, Any] | None:
    """Return the first made-up example that a model answers, and the answer, or else None.

    `are_valid` says that a sound model must answer one of them. Raises ModelError if the failures
    show that the model is broken, unless its version has real examples, which then decide.
    """
    errors = []
    for example in examples:
        try:
            return example, run(example)
        except Exception as error:
            errors.append(error)
    is_broken = are_valid or all(map(_shows_a_broken_model, errors))
    if errors and is_broken and EXAMPLES not in map(str.lower, files.names):
        raise ModelError(
            f"it cannot answer a made-up row ({reason_of(errors[0])}); check that its libraries "
            "are in the versions that wrote it. If it answers real rows, serve it from a folder "
            f"that has some in an {EXAMPLES}"
        )
    return None


def _shows_a_broken_model(error: Exception) -> bool:
    return isinstance(error, _BROKEN_MODEL_ERRORS) or type(error).__name__ == "NotFittedError"


def find_nullable(takes_missing: Callable[[list[T]], bool], groups: Sequence[list[T]]) -> list[T]:
    """Return the columns in which a model takes a missing value.

    `takes_missing` runs the model with those columns missing. The columns of a group are treated
    alike. Groups beyond the limit of runs count as nullable, so the model itself decides on them.
    """
    every = [column for group in groups for column in group]
    if takes_missing(every):
        return every
    return [
        column
        for at, group in enumerate(groups)
        if at >= _MAX_TRIALS or (len(groups) > 1 and takes_missing(group))
        for column in group
    ]


def tensor_type(dtype: Any, shape: Shape | None = (ROWS,)) -> TensorType:
    """Return the type of a tensor with that NumPy dtype. By default it is one column."""
    dtype = np.dtype(dtype)
    if dtype.kind in "OUT":
        return TensorType("string", TEXT, shape)
    return TensorType(dtype.name, dtype, shape)


def untyped(name: str = Untyped.ANY, shape: Shape = (ROWS,)) -> TensorType:
    """Return the type of an input whose cells reach the model as the caller has sent them."""
    return TensorType(name, ANY, shape)


def cast_output(value: Any, field: Field) -> Any:
    """Return an output as an array of its declared type. Raises ModelFailure if it does not fit."""
    array = as_array(value.toarray() if hasattr(value, "toarray") else value)
    try:
        return to_array(array, field.type.dtype) if isinstance(field.type, TensorType) else array
    except ConversionError as error:
        raise ModelFailure(f"the output {quote(field.name)}: {error.problem}") from None
