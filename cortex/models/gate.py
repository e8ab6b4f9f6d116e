"""Checks a new version's answers to examples, and its signature. These checks are "the gate"."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from cortex.lib.errors import FailedExamples, Inconclusive, ModelError, Refused, SpecError
from cortex.lib.examples import EXAMPLES, Example, ExampleResult, differences, read_examples
from cortex.lib.tensor.signature import Field, Signature, TensorType, ValueType
from cortex.lib.tensor.untyped import Untyped
from cortex.lib.wording import quote
from cortex.models.version import Revision

_MAX_LISTED = 3  # mismatches in an error; the rest are only counted
_UNKNOWN_TYPES = {Untyped.ANY, Untyped.CATEGORY}  # A change to or from one proves no break.


class Gate(Struct):
    """Runs examples through the predictor and compares its replies. A check raises ModelError."""

    # Sends an example to the predictor, with "latest" meaning that revision.
    dry_run: Callable[[Example, Revision | None], ExampleResult]
    examples: Sequence[Example]  # the project's
    has_single_model: bool  # then every one of the project's examples counts for that model
    # Checks a revision against the examples of the APIs that call this one, and counts them.
    check_callers: Callable[[Revision], int]

    def check_project(self) -> set[str]:
        """Check the project's examples that use no model. Return the models that the rest use."""
        models: set[str] = set()
        failures = []
        for example in self.examples:
            result = self._run(example, None)
            models |= result.models
            if not result.models:
                failures += mismatch(example, result)
        raise_failures(failures, len(self.examples))
        return models

    def check(self, revision: Revision, own_examples: Sequence[Example]) -> int:
        """Check a revision against its own examples, the project's and its callers'. Count them."""
        failures, count = [], 0
        for examples, are_own in ((own_examples, True), (self.examples, False)):
            must_use_revision = has_used_revision = False
            for example in examples:
                result = self._run(example, revision)
                if are_own or self.has_single_model or revision.model in result.models:
                    count += 1
                    failures += mismatch(example, result)
                    if are_own or example.has_response:  # The project's may be only a warm-up.
                        must_use_revision = True
                        has_used_revision |= revision.key in result.keys
            if must_use_revision and not has_used_revision and not failures:
                whose = "its examples" if are_own else "the project's examples"
                raise ModelError(
                    f"none of {whose} used version {revision.version}, so they prove nothing; the "
                    'predictor must ask its client for "latest" in each call, or take model_path'
                )
        raise_failures(failures, count)
        return count + self.check_callers(revision)

    def _run(self, example: Example, revision: Revision | None) -> ExampleResult:
        return conclusive(example, self.dry_run(example, revision))


def conclusive(example: Example, result: ExampleResult) -> ExampleResult:
    """Return an example's result, or raise Inconclusive if it says nothing about the model."""
    if result.is_inconclusive:
        raise Inconclusive(f"{example.place} could not be run: {result.problem}")
    return result


def read_own_examples(revision: Revision, folder: Path | None) -> list[Example]:
    """Return the examples among a revision's files. Raises Refused if they are malformed."""
    if revision.examples is None or folder is None:
        return []
    try:
        shown = f"version {revision.version}'s {EXAMPLES}"
        return [replace(x, is_own=True) for x in read_examples(folder / revision.examples, shown)]
    except SpecError as error:
        raise Refused(str(error)) from None


def mismatch(example: Example, result: ExampleResult) -> list[str]:
    """Return a list of the example's first mismatch, which is empty if it has passed."""
    first = next(differences(example, result), None)
    return [f"{example.place}: {first}"] if first else []


def raise_failures(failures: list[str], count: int) -> None:
    """Raise FailedExamples if there are any mismatches, out of `count` examples."""
    if failures:
        more = "; ..." if len(failures) > _MAX_LISTED else ""
        listed = "; ".join(failures[:_MAX_LISTED])
        raise FailedExamples(f"{len(failures)} of {count} examples failed: {listed}{more}")


def breaking_changes(old: Signature, new: Signature, *, outputs_by_position: bool) -> Iterator[str]:
    """Yield each difference in a new signature that would break the callers of the old one.

    With `outputs_by_position`, user code gets the outputs as a list, so their order counts.
    """
    before, after = {x.name: x for x in old.inputs}, {x.name: x for x in new.inputs}
    for name, field in before.items():
        if name not in after:
            yield f"the input {quote(name)} is gone"
        elif not _accepts_all(after[name].type, field.type):
            yield _changed("input", field, after[name])
    for name, field in after.items():
        if field.required and not (name in before and before[name].required):
            yield f"the input {quote(name)} is newly required"

    positions = {field.name: at for at, field in enumerate(new.outputs)}
    for old_at, field in enumerate(old.outputs):
        if (at := positions.get(field.name)) is None:
            yield f"the output {quote(field.name)} is gone"
        elif not _is_alike(new.outputs[at].type, field.type):
            yield _changed("output", field, new.outputs[at])
        elif outputs_by_position and at != old_at:
            yield f"the output {quote(field.name)} has moved in the list of outputs"


def _accepts_all(new: ValueType, old: ValueType) -> bool:
    """Return whether an input of the new type takes every value that the old type did."""
    if not isinstance(new, TensorType) or not isinstance(old, TensorType):
        return new.name == old.name
    if {new.name, old.name} & _UNKNOWN_TYPES:
        new = replace(new, name=old.name)
    are_numbers = old.dtype.kind in "iuf" and new.dtype.kind in "iuf"
    if new.name != old.name and not (are_numbers and np.can_cast(old.dtype, new.dtype)):
        return False
    if new.shape is None or old.shape is None:
        return new.shape is None
    pairs = zip(new.shape, old.shape, strict=False)
    return len(new.shape) == len(old.shape) and all(x == y for x, y in pairs if isinstance(x, int))


def _is_alike(new: ValueType, old: ValueType) -> bool:
    """Return whether two outputs have the same kind of type, rank and fixed sizes."""
    if not isinstance(new, TensorType) or not isinstance(old, TensorType):
        return new.name == old.name or bool({new.name, old.name} & _UNKNOWN_TYPES)
    if new.dtype.kind.replace("u", "i") != old.dtype.kind.replace("u", "i"):
        return False
    # An unknown shape or size does not count, as exporters often cannot work it out.
    if not new.shape or not old.shape:
        return True
    pairs = zip(new.shape, old.shape, strict=False)
    fixed = [(x, y) for x, y in pairs if isinstance(x, int) and isinstance(y, int)]
    return len(new.shape) == len(old.shape) and all(x == y for x, y in fixed)


def _changed(role: str, old: Field, new: Field) -> str:
    return f"the {role} {quote(old.name)} was {_format(old.type)} and is now {_format(new.type)}"


def _format(kind: ValueType) -> str:
    if not isinstance(kind, TensorType) or kind.shape is None:
        return kind.name
    return f"{kind.name}[{', '.join('?' if x is None else str(x) for x in kind.shape)}]"
