"""Holds a version to its own examples and the project's, through the predictor."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from cortex.lib.errors import FailedExamples, Inconclusive, ModelError, Refused, SpecError
from cortex.lib.examples import EXAMPLES, Example, ExampleResult, differences, read_examples
from cortex.lib.tensor.signature import Dimension, Field, Signature, TensorType, ValueType
from cortex.lib.wording import quote
from cortex.models.version import Revision

# Puts an example to the predictor, with "latest" meaning that edition.
Rehearse = Callable[[Example, Revision | None], ExampleResult]

MAX_REPORTED = 3  # mismatches; the rest are counted


class Gate(Struct):
    """Each check raises ModelError."""

    rehearse: Rehearse
    project: Sequence[Example]
    is_lone: bool

    def models_used(self) -> set[str]:
        """By the project's examples. Those that use none are checked here, and the others later."""
        used: set[str] = set()
        failures = []
        for example in self.project:
            heard = self._hear(example, None)
            used |= heard.models
            if not heard.models:
                failures += _failure(example, heard)
        _refuse(failures, len(self.project))
        return used

    def examine(self, edition: Revision, own: Sequence[Example]) -> int:
        """Gives how many examples it has passed."""
        failures, count = [], 0
        for examples, are_own in ((own, True), (self.project, False)):
            is_claimed = is_touched = False
            for example in examples:
                heard = self._hear(example, edition)
                if are_own or self.is_lone or edition.model in heard.models:
                    count += 1
                    failures += _failure(example, heard)
                    is_claimed |= are_own or example.has_response
                    is_touched |= edition.key in heard.keys and (are_own or example.has_response)
            if is_claimed and not is_touched and not failures:
                whose = "its examples" if are_own else "the project's examples"
                raise ModelError(
                    f"none of {whose} used version {edition.version}, so they prove nothing; the "
                    'predictor must ask its client for "latest" in each call, or take model_path'
                )
        _refuse(failures, count)
        return count

    def _hear(self, example: Example, edition: Revision | None) -> ExampleResult:
        heard = self.rehearse(example, edition)
        if heard.is_inconclusive:
            raise Inconclusive(f"{example.place} could not be run: {heard.problem}")
        return heard


def own_examples(edition: Revision, folder: Path | None) -> list[Example]:
    """Raises StartError."""
    if edition.examples is None or folder is None:
        return []
    shown = f"version {edition.version}'s {EXAMPLES}"
    try:
        examples = read_examples(folder / edition.examples, shown)
    except SpecError as error:
        raise Refused(str(error)) from None
    return [replace(example, is_own=True) for example in examples]


def _failure(example: Example, heard: ExampleResult) -> list[str]:
    first = next(differences(example, heard), None)
    return [f"{example.place}: {first}"] if first else []


def _refuse(failures: list[str], count: int) -> None:
    if failures:
        more = "; ..." if len(failures) > MAX_REPORTED else ""
        shown = "; ".join(failures[:MAX_REPORTED])
        raise FailedExamples(f"{len(failures)} of {count} examples failed: {shown}{more}")


# What in a new signature would break those who call the old one.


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
