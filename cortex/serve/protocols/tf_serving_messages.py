"""Handles the protobufs that TF Serving's REST and gRPC share: examples and signatures."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from google.protobuf.json_format import MessageToDict

from cortex.lib.errors import InputError, TooLarge
from cortex.lib.protos.messages import POOL, message
from cortex.lib.tensor.arrays import BYTES, ConversionError, to_array
from cortex.lib.tensor.binary import DATA_TYPES_BY_NAME
from cortex.lib.tensor.binding import DeclaredSignature, TensorBody
from cortex.lib.tensor.inputs import DEFAULT_SIGNATURE, RequestTensors, too_many_elements
from cortex.lib.tensor.json_codec import TensorReader
from cortex.lib.tensor.results import (
    CLASSES_SUFFIX,
    Tensor,
    as_tensor_fields,
    no_rows_error,
    to_row_tensors,
)
from cortex.lib.tensor.signature import Array
from cortex.lib.wording import listing, quote
from cortex.models.registry import ModelDescription

MAX_EXAMPLES = 100_000

_EXAMPLE = message("tensorflow.Example")
_SIGNATURE_MAP = "tensorflow.serving.SignatureDefMap"
_TYPE_NAMES = POOL.FindEnumTypeByName("tensorflow.DataType").values_by_number
# For each kind of feature: its dtype, and the JSON values that make one.
_FEATURE_KINDS: dict[str, tuple[np.dtype[Any], set[type]]] = {
    "float_list": (np.dtype(np.float32), {float}),
    "int64_list": (np.dtype(np.int64), {int, bool}),
    "bytes_list": (BYTES, {str, dict}),
}


class ExamplesBody(TensorBody):
    """Gives a model the `tensorflow.Example` messages of classify or regress, and reads its result.

    A model whose only input is a string gets them serialised. Any other gets their features.
    """

    __slots__ = ("_examples", "_signature", "declared")

    def __init__(
        self, examples: Any, context: Any, signature: str, declared: DeclaredSignature, limit: int
    ) -> None:
        _check_count(examples)
        if context is not None:  # it holds the features that all the examples share
            if context.ByteSize() * len(examples) > limit:
                raise too_many_elements(limit)
            examples = [_merged(context, each) for each in examples]
        self._examples, self._signature, self.declared = examples, signature, declared

    @classmethod
    def from_json(
        cls, given: dict[str, Any], signature: str, declared: DeclaredSignature, limit: int
    ) -> "ExamplesBody":
        """Return the body of a REST request. Raises HTTPError."""
        if not isinstance(listed := given.get("examples"), list):
            raise InputError(f'expected "examples", a list of objects, got {quote(listed)}')
        _check_count(listed)
        examples = [_example(each, f"example {at}") for at, each in enumerate(listed)]
        context = _example(given["context"], "context") if "context" in given else None
        return cls(examples, context, signature, declared, limit)

    def tensors(self, reader: TensorReader) -> RequestTensors:
        inputs, names = reader.inputs, list(self._examples[0].features.feature)
        values: dict[str, Array] = {}
        if len(inputs) == 1 and inputs[0].type.name == "string" and inputs[0].name not in names:
            values[inputs[0].name] = self._serialised()
        elif inputs:
            values = {x.name: self._column(x.name) for x in inputs if x.name in names}
        else:  # the predictor declares no inputs, so it gets both forms
            values["inputs"] = self._serialised()
            for name in names:
                with suppress(InputError):
                    values[name] = self._column(name)
        return RequestTensors(
            values,
            lambda array, *_: array,
            self._signature,
            ignores_extras=True,
            keeps_shapes=True,
            keeps_bytes=not inputs,
        )

    def classifications(self, result: Any) -> tuple[Array, Array]:
        """Return the labels and the scores in a result, each with a row for every example."""
        count = len(self._examples)
        tensors = to_row_tensors(result, self.declared.signature, count)
        named = {each.name: each.array for each in tensors}
        scores, classes = named.get("scores"), named.get("classes")
        tables = [name for name, x in named.items() if x.dtype.kind == "f" and x.ndim == 2]
        if scores is None and len(tables) == 1:
            scores, classes = named[tables[0]], named.get(tables[0] + CLASSES_SUFFIX, classes)
        found = [each for each in (scores, classes) if each is not None]
        if not found or (scores is not None and scores.dtype.kind != "f"):
            raise InputError(
                f'classify needs the outputs "scores" or "classes", got {listing(named)}'
            )
        if any(x.ndim != 2 or len(x) != count or x.shape != found[0].shape for x in found):
            shapes = quote([list(each.shape) for each in found])
            raise InputError(
                f"classify needs outputs of the shape [{count}, classes], got {shapes}"
            )
        _check_rows(tensors, found, count)
        labels = np.full(found[0].shape, "", object)
        if classes is not None:
            for at, x in np.ndenumerate(classes):
                labels[at] = x.decode(errors="replace") if isinstance(x, bytes) else str(x)
        return labels, np.zeros(labels.shape, np.float32) if scores is None else scores

    def regressions(self, result: Any) -> Array:
        """Return the value for each example in a result."""
        count = len(self._examples)
        tensors = to_row_tensors(result, self.declared.signature, count)
        named = {each.name: each.array for each in tensors}
        values = named.get("outputs", tensors[0].array if len(tensors) == 1 else None)
        if values is None or values.dtype.kind != "f" or values.shape not in ((count,), (count, 1)):
            shapes = {name: f"{array.dtype}{list(array.shape)}" for name, array in named.items()}
            raise InputError(f"regress needs one float for each example, got {quote(shapes)}")
        _check_rows(tensors, [values], count)
        return values.ravel()

    def _serialised(self) -> Array:
        return np.fromiter((each.SerializeToString() for each in self._examples), object)

    def _column(self, name: str) -> Array:
        features = [each.features.feature.get(name) for each in self._examples]
        kinds = {None if each is None else each.WhichOneof("kind") for each in features}
        if len(kinds) > 1 or (kind := kinds.pop()) is None:
            raise InputError(f"the feature {quote(name)} must be in every example, and of one kind")
        rows = [getattr(each, kind).value[:] for each in features]
        try:
            column = to_array(rows, _FEATURE_KINDS[kind][0])
        except ConversionError as error:
            raise error.in_input(name) from None
        return column[:, 0] if column.shape[1] == 1 else column


def _check_count(examples: Sequence[object]) -> None:
    if not examples:
        raise InputError("there are no examples; send at least one")
    if len(examples) > MAX_EXAMPLES:
        raise TooLarge(f"there are {len(examples):,} examples; send at most {MAX_EXAMPLES:,}")


def _check_rows(tensors: list[Tensor], used: list[Array], count: int) -> None:
    """Refuse a used output whose first axis is not known to hold a row for each example."""
    for each in tensors:
        if each.lacks_rows and any(each.array is array for array in used):
            raise no_rows_error(each.name, each.array, count, "call predict instead")


def _example(given: object, place: str) -> Any:
    if not isinstance(given, dict):
        raise InputError(f"{place}: expected an object of features, got {quote(given)}")
    example = _EXAMPLE(features={})
    for name, value in given.items():
        cells = value if isinstance(value, list) else [value]
        types = set(map(type, cells))
        kind = next((key for key, (_, x) in _FEATURE_KINDS.items() if types <= x), None)
        try:
            if kind is None:
                problem = f"expected values of one kind (1 and 1.0 differ), got {quote(value)}"
                raise ConversionError(problem)
            values = to_array(cells, _FEATURE_KINDS[kind][0]).tolist()
        except ConversionError as error:
            raise InputError(f"{place}, feature {quote(name)}: {error.problem}") from None
        getattr(example.features.feature[name], kind).value.extend(values)
    return example


def _merged(context: Any, example: Any) -> Any:
    merged = _EXAMPLE()
    merged.CopyFrom(context)
    merged.MergeFrom(example)
    return merged


def signature_map(found: ModelDescription) -> Any:
    """Return a SignatureDefMap: a TensorFlow model's own, or else one with a single signature."""
    if (definitions := getattr(found.model, "definitions", None)) is not None:
        return definitions
    definitions = message(_SIGNATURE_MAP)()
    definition = definitions.signature_def[DEFAULT_SIGNATURE]
    definition.method_name = "tensorflow/serving/predict"
    for side in ("inputs", "outputs"):
        fields = getattr(found.signature, side)
        for name, kind in as_tensor_fields(fields, outputs=side == "outputs"):
            info = getattr(definition, side)[name]
            info.name, info.dtype = (
                name,
                (DATA_TYPES_BY_NAME.get(kind.name) or DATA_TYPES_BY_NAME["float32"]).number,
            )
            info.tensor_shape.unknown_rank = kind.shape is None
            for size in kind.shape or ():
                info.tensor_shape.dim.add(size=size if isinstance(size, int) else -1)
    return definitions


def metadata_json(found: ModelDescription, version: int, camel_case: bool) -> dict[str, Any]:
    """Return a model's metadata as REST gives it. OVMS writes the keys in camelCase.

    TF Serving also writes the fields that have their defaults, which MessageToDict leaves out.
    """

    def keyed(**values: object) -> dict[str, Any]:
        if not camel_case:
            return values
        return {re.sub("_(.)", lambda x: x[1].upper(), key): x for key, x in values.items()}

    def tensor(info: Any) -> dict[str, Any]:
        written = keyed(dtype=_TYPE_NAMES[info.dtype if info.dtype in _TYPE_NAMES else 0].name)
        if info.HasField("tensor_shape"):
            dims = [{"size": str(dim.size), "name": dim.name} for dim in info.tensor_shape.dim]
            shape = keyed(dim=dims, unknown_rank=info.tensor_shape.unknown_rank)
            written |= keyed(tensor_shape=shape)
        return written | {"name": info.name}

    signatures = {
        key: keyed(
            inputs={name: tensor(info) for name, info in each.inputs.items()},
            outputs={name: tensor(info) for name, info in each.outputs.items()},
            method_name=each.method_name,
            defaults={
                name: MessageToDict(value, preserving_proto_field_name=not camel_case)
                for name, value in each.defaults.items()
            },
        )
        for key, each in signature_map(found).signature_def.items()
    }
    packed = {"@type": f"type.googleapis.com/{_SIGNATURE_MAP}"} if camel_case else {}
    return keyed(
        model_spec=keyed(name=found.name, signature_name="", version=str(version)),
        metadata={"signature_def": packed | keyed(signature_def=signatures)},
    )
