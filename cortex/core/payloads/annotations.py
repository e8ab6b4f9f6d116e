"""Reads the annotations of `predict`: the type of its payload, and its tensor signature.

Neither Pydantic nor Pillow is imported here. If a predictor uses one, it has imported it already.
"""

import dataclasses
import inspect
import sys
import types
import typing
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Callable,
    Generator,
    Iterator,
    Mapping,
    Sequence,
)
from decimal import Decimal
from types import SimpleNamespace
from typing import Annotated, Any, Protocol

import numpy as np
from msgspec import Struct

from cortex.config.predictor_spec import FieldSpec, PredictorSpec
from cortex.core.context import Body
from cortex.lib.log import logger
from cortex.lib.tensor.arrays import ConversionError
from cortex.lib.tensor.binding import DeclaredSignature, declared_field
from cortex.lib.tensor.results import DEFAULT_OUTPUT
from cortex.lib.tensor.signature import Array, Signature

_UNIONS = (typing.Union, types.UnionType)
_PYDANTIC = ("pydantic", "pydantic_core", "annotated_types")
UNNAMED_INPUT = "input"
_TENSOR_TYPES = {float: "float64", int: "int64", bool: "bool", str: "string", bytes: "bytes"}
_STREAMS = (Iterator, Generator, AsyncIterator, AsyncGenerator)


class Annotations(Struct, frozen=True):
    """Holds the annotated types of one request and its result. None means no annotation."""

    payload: Any = None
    result: Any = None  # the result's type, or for a stream one chunk's
    is_stream: bool = False


class Column(Struct):
    """Describes the values that one field of a record payload takes."""

    types: set[str] = set()  # JSON Schema's names, or "any"
    choices: list[object] = []


class PayloadType(Protocol):
    """Reads request bodies into an annotated type. `read` and `finish` raise HTTPError."""

    @property
    def columns(self) -> Mapping[str, Column]:
        """Return the payload's fields, if it is a record."""

    def read(self, body: Body) -> Any:
        """Check the payload, before its request is queued."""

    def finish(self, read: Any) -> Any:
        """Complete the payload as its call begins, if it would take too much memory in the queue.

        It may be called again with its own result.
        """

    def example(self) -> object | None:
        """Return a made-up request that is accepted, or None."""


def read_annotations(method: Callable[..., Any], place: str, *, takes_lists: bool) -> Annotations:
    """Return a method's annotations. With `takes_lists`, return those of one list item."""
    payload = _annotation_of(method, "payloads", place) or _annotation_of(method, "payload", place)
    result = _annotation_of(method, "return", None)
    if takes_lists:
        return Annotations(_item_type(payload), _item_type(result))
    if typing.get_origin(result) in _STREAMS:
        return Annotations(payload, _item_type(result), is_stream=True)
    return Annotations(payload, result, is_stream=_yields(inspect.unwrap(method)))


def _annotation_of(method: Callable[..., Any], name: str, place: str | None) -> Any:
    """Resolve one annotation alone, as another may name what only a type checker imports."""
    try:
        if (written := inspect.get_annotations(method).get(name)) is None:
            return None
        alone = SimpleNamespace(__annotations__={name: written})
        names = getattr(inspect.unwrap(method), "__globals__", {})
        return typing.get_type_hints(alone, names, include_extras=True)[name]
    except Exception as error:
        if place:
            logger.warning("%s: the annotation of %s is not acted on: %s", place, name, error)
        return None


def _item_type(annotation: Any) -> Any:
    return next(iter(typing.get_args(unwrap(annotation))), None)


def _yields(function: Any) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


def unwrap(annotation: Any) -> Any:
    """Return an annotation without its `Annotated` and `| None`."""
    origin, inner = typing.get_origin(annotation), typing.get_args(annotation)
    others = [each for each in inner if each is not type(None)]
    is_wrapped = origin is Annotated or (origin in _UNIONS and len(others) == 1)
    return unwrap(others[0]) if is_wrapped else annotation


def is_image(annotation: Any) -> bool:
    """Tell whether an annotation is Pillow's image class, or the module of the same name."""
    module, annotation = sys.modules.get("PIL.Image"), unwrap(annotation)
    return module is not None and (annotation is module or annotation is module.Image)


def is_record(annotation: Any) -> bool:
    """Tell whether an annotation is a dataclass or a Pydantic model, or a container of them."""
    origin = typing.get_origin(annotation := unwrap(annotation))
    if origin in (*_UNIONS, list, tuple, dict, Sequence, Mapping):
        return any(map(is_record, typing.get_args(annotation)))
    cls = origin or annotation
    return isinstance(cls, type) and (dataclasses.is_dataclass(cls) or _is_pydantic_model(cls))


def is_pydantic_1(annotation: Any) -> bool:
    """Tell whether an annotation holds a model of Pydantic 1."""
    return any(
        _is_pydantic_model(x) and not hasattr(x, "model_validate")
        for x in _nested_types(annotation, set())
    )


def needs_pydantic(annotation: Any) -> bool:
    """Tell whether an annotation holds a Pydantic model, or a constraint that only it checks."""
    return any(
        hasattr(part, "__pydantic_validator__")
        or _is_pydantic_model(part)
        or str(getattr(part, "__module__", "")).split(".")[0] in _PYDANTIC
        for part in _nested_types(annotation, set())
    )


def has_validators(annotation: Any) -> bool:
    """Tell whether making a value of this type may run code of the user's."""
    classes = [x for x in _nested_types(annotation, set()) if dataclasses.is_dataclass(x)]
    factories = {field.default_factory for x in classes for field in dataclasses.fields(x)}
    has_own_factory = bool(factories - {dataclasses.MISSING, list, dict, set, tuple})
    has_post_init = any(hasattr(x, "__post_init__") for x in classes)
    return has_own_factory or has_post_init or needs_pydantic(annotation)


def _is_pydantic_model(cls: Any) -> bool:
    bases = cls.__mro__ if typing.get_origin(cls) is None and isinstance(cls, type) else ()
    return any(x.__name__ == "BaseModel" and x.__module__.startswith("pydantic") for x in bases)


def _nested_types(annotation: Any, seen: set[int]) -> Iterator[Any]:
    """Yield an annotation and all inside it: arguments, and dataclasses' fields and defaults."""
    yield annotation
    inner = list(typing.get_args(annotation))
    if dataclasses.is_dataclass(annotation) and isinstance(annotation, type):
        if id(annotation) in seen:
            return
        seen.add(id(annotation))
        inner += typing.get_type_hints(annotation, include_extras=True).values()
        inner += [field.default for field in dataclasses.fields(annotation)]
    for each in inner:
        yield from _nested_types(each, seen)


def declared_signature(
    spec: PredictorSpec, annotations: Annotations | None = None
) -> DeclaredSignature:
    """Return a predictor's tensor signature: from the spec, or else from its annotations."""
    annotations = annotations or Annotations()
    given, payload = spec.signature, annotations.payload
    result = None if annotations.is_stream else annotations.result
    inputs, build_payload = given.inputs if given else (), None
    if not inputs and (inputs := _tensor_fields(payload, UNNAMED_INPUT)):
        build_payload = _payload_builder(
            inputs, typing.is_typeddict(_without_metadata(payload)), spec.missing_values == "nan"
        )
    outputs = (given and given.outputs) or _tensor_fields(result, DEFAULT_OUTPUT)
    signature = Signature(
        tuple(declared_field(x.name, x.type, x.shape) for x in inputs),
        tuple(declared_field(x.name, x.type, x.shape) for x in outputs),
    )
    missing = spec.missing_values if isinstance(spec.missing_values, str) else "refuse"
    return DeclaredSignature(signature, missing, build_payload)


def _payload_builder(
    inputs: tuple[FieldSpec, ...], is_dict: bool, allows_nan: bool
) -> Callable[[Mapping[str, Array]], Any]:
    """Return the function that turns input tensors into the payload that `predict` takes.

    A field with no shape is annotated as `NDArray`, and stays an array. The others become lists.
    """

    def build(arrays: Mapping[str, Array]) -> Any:
        for name in (x.name for x in inputs if x.type == "float64" and x.shape is not None):
            array = arrays[name]
            refused = array[np.isinf(array) if allows_nan else ~np.isfinite(array)]
            if refused.size:
                raise ConversionError(non_finite_problem(refused[0])).in_input(name)
        values = {
            x.name: arrays[x.name] if x.shape is None else arrays[x.name].tolist() for x in inputs
        }
        return values if is_dict else values[UNNAMED_INPUT]

    return build


def _tensor_fields(annotation: Any, unnamed: str) -> tuple[FieldSpec, ...]:
    """Return the tensors that an annotation describes, or none if any part is not a tensor."""
    members = {unnamed: (annotation := _without_metadata(annotation))}
    if typing.is_typeddict(annotation):
        try:
            members = {} if annotation.__optional_keys__ else typing.get_type_hints(annotation)
        except Exception:
            return ()
    fields = [_tensor_field(name, each) for name, each in members.items()]
    return () if None in fields else tuple(filter(None, fields))


def _tensor_field(name: str, annotation: Any) -> FieldSpec | None:
    """Return the tensor for a scalar type, nested lists of one, or an `NDArray`. Else None."""
    rank = 0
    while typing.get_origin(annotation) is list and typing.get_args(annotation):
        annotation, rank = _without_metadata(typing.get_args(annotation)[0]), rank + 1
    if isinstance(annotation, type) and annotation in _TENSOR_TYPES:
        return FieldSpec(name, _TENSOR_TYPES[annotation], (None,) * rank)
    origin = typing.get_origin(annotation)
    if rank or (origin is not np.ndarray and getattr(origin, "__name__", "") != "NDArray"):
        return None
    scalar = typing.get_args(annotation)[-1]
    scalar = next(iter(typing.get_args(scalar)), scalar)  # it may be inside np.dtype[...]
    if scalar not in np.sctypeDict.values() or np.dtype(scalar).kind not in "biuf":
        return None
    return FieldSpec(name, np.dtype(scalar).name, None)


def _without_metadata(annotation: Any) -> Any:
    is_annotated = typing.get_origin(annotation) is Annotated
    return typing.get_args(annotation)[0] if is_annotated else annotation


def non_finite_problem(number: float) -> str:
    """Say why a number that is not finite is refused, and how a NaN could be let in."""
    if Decimal(number).is_nan():
        return "expected a finite number, got NaN; send one, or set predictor.missing_values to nan"
    return "expected a finite number, got infinity"
