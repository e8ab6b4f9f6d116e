"""What in a new signature would break those who call the old one."""

from collections.abc import Iterator

import numpy as np

from cortex.lib.tensor.signature import Dimension, Field, Signature, TensorType, ValueType
from cortex.lib.wording import quote


def breaks(old: Signature, new: Signature, *, outputs_by_place: bool) -> list[str]:
    """`outputs_by_place`: user code gets them as a list."""
    return [*_inputs(old.inputs, new.inputs), *_outputs(old, new, outputs_by_place)]


def _inputs(old: tuple[Field, ...], new: tuple[Field, ...]) -> Iterator[str]:
    before, after = {x.name: x for x in old}, {x.name: x for x in new}
    for name, field in before.items():
        if name not in after:
            yield f"the input {quote(name)} is gone"
        elif not _takes_all(after[name].type, field.type):
            yield _changed("input", field, after[name])
    for name, field in after.items():
        if field.required and not (name in before and before[name].required):
            yield f"the input {quote(name)} is newly required"


def _outputs(old: Signature, new: Signature, by_place: bool) -> Iterator[str]:
    after = {field.name: (at, field) for at, field in enumerate(new.outputs)}
    for at, field in enumerate(old.outputs):
        if field.name not in after:
            yield f"the output {quote(field.name)} is gone"
        elif not _gives_alike(after[field.name][1].type, field.type):
            yield _changed("output", field, after[field.name][1])
        elif by_place and after[field.name][0] != at:
            yield f"the output {quote(field.name)} has moved in the list of outputs"


def _takes_all(new: ValueType, old: ValueType) -> bool:
    if not isinstance(new, TensorType) or not isinstance(old, TensorType):
        return new.name == old.name
    are_numbers = old.dtype.kind in "iuf" and new.dtype.kind in "iuf"
    if new.name != old.name and not (are_numbers and np.can_cast(old.dtype, new.dtype)):
        return False
    if new.shape is None or old.shape is None:
        return new.shape is None
    pairs = zip(map(_size, new.shape), map(_size, old.shape), strict=False)
    return len(new.shape) == len(old.shape) and all(x is None or x == y for x, y in pairs)


def _gives_alike(new: ValueType, old: ValueType) -> bool:
    """A size that either leaves open says nothing: exporters often cannot work it out."""
    if not isinstance(new, TensorType) or not isinstance(old, TensorType):
        return new.name == old.name
    if new.dtype.kind.replace("u", "i") != old.dtype.kind.replace("u", "i"):
        return False
    if not new.shape or not old.shape:
        return True
    pairs = zip(map(_size, new.shape), map(_size, old.shape), strict=False)
    return len(new.shape) == len(old.shape) and all(x == y or None in (x, y) for x, y in pairs)


def _size(dimension: Dimension) -> int | None:
    return dimension if isinstance(dimension, int) else None


def _changed(role: str, old: Field, new: Field) -> str:
    return f"the {role} {quote(old.name)} was {_form(old.type)} and is now {_form(new.type)}"


def _form(kind: ValueType) -> str:
    if not isinstance(kind, TensorType) or kind.shape is None:
        return kind.name
    return f"{kind.name}[{', '.join('?' if x is None else str(x) for x in kind.shape)}]"
