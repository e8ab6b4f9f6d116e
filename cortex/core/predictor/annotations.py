"""Reads the annotations of `predict`: the type of its payload, and its signature."""

import inspect
import typing
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from cortex.config.spec import ApiSpec, FieldSpec, PredictorSpec
from cortex.core.payloads.annotations import Annotations, PayloadType, is_image, is_record, unwrap
from cortex.core.payloads.records import problem_with
from cortex.lib.log import logger
from cortex.lib.tensor.arrays import ConversionError
from cortex.lib.tensor.declared import DeclaredSignature, declared_field
from cortex.lib.tensor.results import UNNAMED
from cortex.lib.tensor.signature import Array, Signature

UNNAMED_INPUT = "input"
_SCALARS = {float: "float64", int: "int64", bool: "bool", str: "string", bytes: "bytes"}
_STREAMS = (Iterator, Generator, AsyncIterator, AsyncGenerator)


def read_annotations(method: Callable[..., Any], place: str, *, takes_lists: bool) -> Annotations:
    """With `takes_lists`, they are those of a batch, and what they say of one request is given."""
    payload = _hint(method, "payloads", place) or _hint(method, "payload", place)
    result = _hint(method, "return", None)
    if takes_lists:
        return Annotations(_item(payload), _item(result))
    if typing.get_origin(result) in _STREAMS:
        return Annotations(payload, _item(result), is_stream=True)
    return Annotations(payload, result, is_stream=_yields(inspect.unwrap(method)))


def _hint(method: Callable[..., Any], name: str, place: str | None) -> Any:
    """Each by itself, as another may name what is imported only for a type checker."""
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


def _item(annotation: Any) -> Any:
    return next(iter(typing.get_args(unwrap(annotation))), None)


def _yields(function: Any) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


def payload_type(annotation: Any, spec: ApiSpec, place: str) -> PayloadType | None:
    """None if the payload is to be as it came. Raises UserCodeError."""
    if is_image(annotation):
        from cortex.core.payloads.images import ImagePayload

        return ImagePayload(spec.limits.max_image_pixels)
    if is_record(annotation):
        from cortex.core.payloads.records import RecordPayload

        return RecordPayload(annotation, place, allows_nan=spec.predictor.missing_values == "nan")
    return None


def declared_signature(
    spec: PredictorSpec, annotations: Annotations | None = None
) -> DeclaredSignature:
    """`predictor.signature` comes first. An annotation that is no tensor's is passed over."""
    annotations = annotations or Annotations()
    given, takes = spec.signature, annotations.payload
    gives = None if annotations.is_stream else annotations.result
    inputs, form = given.inputs if given else (), None
    if not inputs and (inputs := _fields(takes, UNNAMED_INPUT)):
        form = _form(inputs, typing.is_typeddict(_plain(takes)), spec.missing_values == "nan")
    outputs = (given and given.outputs) or _fields(gives, UNNAMED)
    signature = Signature(tuple(map(declared_field, inputs)), tuple(map(declared_field, outputs)))
    missing = spec.missing_values if isinstance(spec.missing_values, str) else "refuse"
    return DeclaredSignature(signature, missing, form)


def _form(
    inputs: tuple[FieldSpec, ...], is_dict: bool, allows_nan: bool
) -> Callable[[Mapping[str, Array]], Any]:
    """Only an annotation that says `NDArray` leaves the shape open."""

    def form(arrays: Mapping[str, Array]) -> Any:
        for name in (x.name for x in inputs if x.type == "float64" and x.shape is not None):
            array = arrays[name]
            for number in array[np.isinf(array) if allows_nan else ~np.isfinite(array)][:1]:
                raise ConversionError(problem_with(number)).in_input(name)
        values = {
            x.name: arrays[x.name] if x.shape is None else arrays[x.name].tolist() for x in inputs
        }
        return values if is_dict else values[UNNAMED_INPUT]

    return form


def _fields(annotation: Any, unnamed: str) -> tuple[FieldSpec, ...]:
    members = {unnamed: (annotation := _plain(annotation))}
    if typing.is_typeddict(annotation):
        try:
            members = {} if annotation.__optional_keys__ else typing.get_type_hints(annotation)
        except Exception:
            return ()
    fields = [_field(name, each) for name, each in members.items()]
    return () if None in fields else tuple(filter(None, fields))


def _plain(annotation: Any) -> Any:
    is_annotated = typing.get_origin(annotation) is typing.Annotated
    return typing.get_args(annotation)[0] if is_annotated else annotation


def _field(name: str, annotation: Any) -> FieldSpec | None:
    rank = 0
    while typing.get_origin(annotation) is list and typing.get_args(annotation):
        annotation, rank = _plain(typing.get_args(annotation)[0]), rank + 1
    if isinstance(annotation, type) and annotation in _SCALARS:
        return FieldSpec(name, _SCALARS[annotation], (None,) * rank)
    origin = typing.get_origin(annotation)
    if rank or (origin is not np.ndarray and getattr(origin, "__name__", "") != "NDArray"):
        return None
    scalar = typing.get_args(annotation)[-1]
    scalar = next(iter(typing.get_args(scalar)), scalar)  # it may be inside np.dtype[...]
    if scalar not in np.sctypeDict.values() or np.dtype(scalar).kind not in "biuf":
        return None
    return FieldSpec(name, np.dtype(scalar).name, None)
