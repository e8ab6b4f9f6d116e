"""Classify and regress: `tensorflow.Example` messages in, scores or values out."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from cortex.lib.errors import InputError, TooLarge
from cortex.lib.protos.messages import message
from cortex.lib.tensor.arrays import BYTES, ConversionError, to_array
from cortex.lib.tensor.declared import DeclaredSignature, TensorBody
from cortex.lib.tensor.inputs import RequestTensors, too_many_elements
from cortex.lib.tensor.json_codec import TensorReader
from cortex.lib.tensor.results import CLASSES, Tensor, no_rows_error
from cortex.lib.tensor.signature import Array
from cortex.lib.wording import listing, quote

MAX_EXAMPLES = 100_000
_EXAMPLE = message("tensorflow.Example")
_SERIALISED = "inputs"
_LISTS: dict[str, tuple[np.dtype[Any], set[type]]] = {
    "float_list": (np.dtype(np.float32), {float}),
    "int64_list": (np.dtype(np.int64), {int, bool}),
    "bytes_list": (BYTES, {str, dict}),
}


class ExamplesBody(TensorBody):
    """A model that has one string input gets them serialised. Any other gets their features."""

    __slots__ = ("_examples", "_signature", "declared")

    def __init__(
        self,
        examples: Sequence[Any],
        context: Any,
        signature: str,
        declared: DeclaredSignature,
        limit: int,
    ) -> None:
        require_count(examples)
        if context is not None and context.ByteSize() * len(examples) > limit:
            raise too_many_elements(limit)
        self._examples = examples if context is None else [_joined(context, x) for x in examples]
        self._signature, self.declared = signature, declared

    def __len__(self) -> int:
        return len(self._examples)

    def tensors(self, reader: TensorReader) -> RequestTensors:
        inputs, names = reader.inputs, list(self._examples[0].features.feature)
        values: dict[str, Array] = {}
        if len(inputs) == 1 and inputs[0].type.name == "string" and inputs[0].name not in names:
            values[inputs[0].name] = self._serialised()
        elif inputs:
            values = {x.name: self._column(x.name) for x in inputs if x.name in names}
        else:  # nothing says which of the two the predictor wants
            values[_SERIALISED] = self._serialised()
            for name in names:
                with suppress(InputError):
                    values[name] = self._column(name)
        return RequestTensors(
            values, lambda array, *_: array, self._signature, True, True, not inputs
        )

    def _serialised(self) -> Array:
        return np.fromiter((x.SerializeToString() for x in self._examples), object, len(self))

    def _column(self, name: str) -> Array:
        features = [each.features.feature.get(name) for each in self._examples]
        kinds = {None if each is None else each.WhichOneof("kind") for each in features}
        if len(kinds) > 1 or (kind := kinds.pop()) is None:
            raise InputError(f"the feature {quote(name)} must be in every example, and of one kind")
        try:
            column = to_array([getattr(each, kind).value[:] for each in features], _LISTS[kind][0])
        except ConversionError as misfit:
            raise misfit.in_input(name) from None
        return column[:, 0] if column.shape[1] == 1 else column


def require_count(examples: Sequence[object]) -> None:
    """Raise HTTPError unless a request has from 1 to MAX_EXAMPLES examples."""
    if not examples:
        raise InputError("there are no examples; send at least one")
    if len(examples) > MAX_EXAMPLES:
        raise TooLarge(f"there are {len(examples):,} examples; send at most {MAX_EXAMPLES:,}")


def example_from_json(given: object, place: str) -> Any:
    if not isinstance(given, dict):
        raise InputError(f"{place}: expected an object of features, got {quote(given)}")
    example = _EXAMPLE(features={})
    for name, value in given.items():
        cells, feature = (
            value if isinstance(value, list) else [value],
            example.features.feature[name],
        )
        kinds = set(map(type, cells))
        try:
            field = next((key for key, (_, types) in _LISTS.items() if kinds <= types), None)
            if field is None:
                raise ConversionError(
                    f"expected values of one kind (1 and 1.0 differ), got {quote(value)}"
                )
            getattr(feature, field).value.extend(to_array(cells, _LISTS[field][0]).tolist())
        except ConversionError as misfit:
            raise InputError(f"{place}, feature {quote(name)}: {misfit.problem}") from None
    return example


def classifications(tensors: list[Tensor], count: int) -> tuple[Array, Array]:
    """Labels and scores, each with a row for every example."""
    named = {each.name: each.array for each in tensors}
    scores, classes = named.get("scores"), named.get("classes")
    if scores is None and (name := _scores_among(named)) is not None:
        scores, classes = named[name], named.get(name + CLASSES, classes)
    found = [each for each in (scores, classes) if each is not None]
    if not found or (scores is not None and scores.dtype.kind != "f"):
        raise InputError(f'classify needs the outputs "scores" or "classes", got {listing(named)}')
    if any(x.ndim != 2 or len(x) != count or x.shape != found[0].shape for x in found):
        shapes = quote([list(each.shape) for each in found])
        raise InputError(f"classify needs outputs of the shape [{count}, classes], got {shapes}")
    _require_rows(tensors, found, count)
    labels = np.full(found[0].shape, "", object)
    for at, label in () if classes is None else np.ndenumerate(classes):
        labels[at] = label.decode(errors="replace") if isinstance(label, bytes) else str(label)
    return labels, np.zeros(labels.shape, np.float32) if scores is None else scores


def regressions(tensors: list[Tensor], count: int) -> Array:
    named = {each.name: each.array for each in tensors}
    values = named.get("outputs", tensors[0].array if len(tensors) == 1 else None)
    if values is None or values.dtype.kind != "f" or values.shape not in ((count,), (count, 1)):
        shapes = {name: f"{array.dtype}{list(array.shape)}" for name, array in named.items()}
        raise InputError(f"regress needs one float for each example, got {quote(shapes)}")
    _require_rows(tensors, [values], count)
    return values.ravel()


def _require_rows(tensors: list[Tensor], used: list[Array], count: int) -> None:
    for each in tensors:
        if each.lacks_rows and any(each.array is array for array in used):
            raise no_rows_error(each.name, each.array, count, "call predict instead")


def _scores_among(named: dict[str, Array]) -> str | None:
    """Under another name, if only one output could be they."""
    tables = [name for name, array in named.items() if array.dtype.kind == "f" and array.ndim == 2]
    return tables[0] if len(tables) == 1 else None


def _joined(context: Any, example: Any) -> Any:
    joined = _EXAMPLE()
    joined.CopyFrom(context)
    joined.MergeFrom(example)
    return joined
