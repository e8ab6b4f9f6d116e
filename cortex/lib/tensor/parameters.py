"""Reads a request's named parameters, and refuses any that would have no effect."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from cortex.lib.errors import InputError
from cortex.lib.wording import listing, quote

S = TypeVar("S", bound=Struct)
Positive = Annotated[int, Meta(ge=1)]


def read_parameters(
    given: Mapping[str, Any], kind: type[S], neutral: Mapping[str, object] | None = None
) -> S:
    """Return parameters as a struct. Raises InputError.

    Null stands for the default. `neutral` has parameters that the struct lacks, each with the one
    value that asks for nothing and is therefore accepted.
    """
    known, values = kind.__struct_fields__, {k: x for k, x in given.items() if x is not None}
    for name, value in values.items():
        if name in known:
            continue
        if neutral is None or name not in neutral:
            raise InputError(f"the parameter {quote(name)} is not supported, only {listing(known)}")
        if value != neutral[name]:
            raise InputError(
                f"the parameter {quote(name)} is supported only as {quote(neutral[name])}, "
                f"and is {quote(value)}"
            )
    try:
        return msgspec.convert(values, kind, strict=False)  # a form has only text
    except msgspec.ValidationError as error:
        problem, _, place = str(error)[:500].partition(" - at `$.")
        problem = problem.replace("Object missing required field", "missing")
        start = f"{quote(place.removesuffix('`'))}: " if place else ""
        raise InputError(start + problem[:1].lower() + problem[1:]) from None
    except UnicodeError:
        raise InputError("a text is not valid Unicode: it has a lone surrogate") from None
