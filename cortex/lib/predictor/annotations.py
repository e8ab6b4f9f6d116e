"""A predictor's signature, from `predictor.signature` or else the annotations of its `predict`."""

import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from cortex.lib.spec.api_spec import FieldSpec, PredictorSpec
from cortex.lib.tensor.declared import Declared, declared_field
from cortex.lib.tensor.results import UNNAMED
from cortex.lib.tensor.signature import Array, Signature

UNNAMED_INPUT = "input"
_SCALARS = {float: "float64", int: "int64", bool: "bool", str: "string", bytes: "bytes"}


def declared_signature(spec: PredictorSpec, predict: Callable[..., Any] | None = None) -> Declared:
    """An annotation that does not describe tensors is passed over."""
    hints: dict[str, Any] = {}
    with suppress(Exception):  # it may name what is imported only for a type checker
        hints = typing.get_type_hints(predict) if predict else {}
    given, takes = spec.signature, hints.get("payload")
    inputs, form = given.inputs if given else (), None
    if not inputs and (inputs := _fields(takes, UNNAMED_INPUT)):
        form = _form(inputs, typing.is_typeddict(takes))
    outputs = (given and given.outputs) or _fields(hints.get("return"), UNNAMED)
    signature = Signature(*(tuple(map(declared_field, each)) for each in (inputs, outputs)))
    missing = spec.missing_values if isinstance(spec.missing_values, str) else "refuse"
    return Declared(signature, missing, form)


def _form(inputs: tuple[FieldSpec, ...], is_dict: bool) -> Callable[[Mapping[str, Array]], Any]:
    """Only an annotation that says `NDArray` leaves the shape open."""

    def form(arrays: Mapping[str, Array]) -> Any:
        values = {
            x.name: arrays[x.name] if x.shape is None else arrays[x.name].tolist() for x in inputs
        }
        return values if is_dict else values[UNNAMED_INPUT]

    return form


def _fields(annotation: Any, unnamed: str) -> tuple[FieldSpec, ...]:
    members = {unnamed: annotation}
    if typing.is_typeddict(annotation):
        try:
            members = {} if annotation.__optional_keys__ else typing.get_type_hints(annotation)
        except Exception:
            return ()
    fields = [_field(name, each) for name, each in members.items()]
    return () if None in fields else tuple(filter(None, fields))


def _field(name: str, annotation: Any) -> FieldSpec | None:
    rank = 0
    while typing.get_origin(annotation) is list and typing.get_args(annotation):
        annotation, rank = typing.get_args(annotation)[0], rank + 1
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
