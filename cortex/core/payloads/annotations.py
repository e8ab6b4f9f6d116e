"""What a predictor's annotations say of its payload and its result."""

import dataclasses
import sys
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Protocol

from msgspec import Struct

from cortex.core.context import Body


class Column(Struct):
    types: set[str] = set()  # JSON Schema's, or "any"
    choices: list[object] = []


class PayloadType(Protocol):
    """`read` and `finish` raise HTTPError."""

    @property
    def columns(self) -> Mapping[str, Column]:
        """Its fields, if it has any."""

    def read(self, body: Body) -> Any:
        """Check the payload, before its request is queued."""

    def finish(self, read: Any) -> Any:
        """Do what takes more memory than the queue has counted, as the call begins; maybe twice."""

    def example(self) -> object | None:
        """A made-up request that it accepts."""


class Annotations(Struct, frozen=True):
    """Of one request. None is no annotation."""

    payload: Any = None
    result: Any = None  # of a stream, one chunk
    is_stream: bool = False


# Tells annotations apart, and imports no library for that.

_UNIONS = (typing.Union, types.UnionType)
_PYDANTIC = ("pydantic", "pydantic_core", "annotated_types")


def unwrap(annotation: Any) -> Any:
    """Without `Annotated` and `| None`."""
    origin, inner = typing.get_origin(annotation), typing.get_args(annotation)
    others = [each for each in inner if each is not type(None)]
    is_wrapped = origin is Annotated or (origin in _UNIONS and len(others) == 1)
    return unwrap(others[0]) if is_wrapped else annotation


def is_image(annotation: Any) -> bool:
    """`Image` is the module after `from PIL import Image`, and is taken for its class."""
    module, annotation = sys.modules.get("PIL.Image"), unwrap(annotation)
    return module is not None and (annotation is module or annotation is module.Image)


def is_record(annotation: Any) -> bool:
    """A dataclass or a Pydantic model, or a list, mapping or union that holds one."""
    origin = typing.get_origin(annotation := unwrap(annotation))
    if origin in (*_UNIONS, list, tuple, dict, Sequence, Mapping):
        return any(map(is_record, typing.get_args(annotation)))
    cls = origin or annotation
    return isinstance(cls, type) and (dataclasses.is_dataclass(cls) or _is_model(cls))


def is_pydantic_1(annotation: Any) -> bool:
    return any(_is_model(x) and not hasattr(x, "model_validate") for x in _parts(annotation, set()))


def needs_pydantic(annotation: Any) -> bool:
    """Also a dataclass with one of its constraints, which any other reader would pass over."""
    return any(
        hasattr(part, "__pydantic_validator__")
        or _is_model(part)
        or str(getattr(part, "__module__", "")).split(".")[0] in _PYDANTIC
        for part in _parts(annotation, set())
    )


def has_validators(annotation: Any) -> bool:
    """Tell whether making a value of this type may run code of the user's."""
    classes = [x for x in _parts(annotation, set()) if dataclasses.is_dataclass(x)]
    factories = {field.default_factory for x in classes for field in dataclasses.fields(x)}
    has_own_factory = bool(factories - {dataclasses.MISSING, list, dict, set, tuple})
    has_post_init = any(hasattr(x, "__post_init__") for x in classes)
    return has_own_factory or has_post_init or needs_pydantic(annotation)


def _is_model(cls: Any) -> bool:
    bases = cls.__mro__ if typing.get_origin(cls) is None and isinstance(cls, type) else ()
    return any(x.__name__ == "BaseModel" and x.__module__.startswith("pydantic") for x in bases)


def _parts(annotation: Any, seen: set[int]) -> Iterator[Any]:
    yield annotation
    inner = list(typing.get_args(annotation))
    if dataclasses.is_dataclass(annotation) and isinstance(annotation, type):
        if id(annotation) in seen:
            return
        seen.add(id(annotation))
        inner += typing.get_type_hints(annotation, include_extras=True).values()
        inner += [field.default for field in dataclasses.fields(annotation)]
    for each in inner:
        yield from _parts(each, seen)
