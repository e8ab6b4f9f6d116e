"""Holds a version to its own examples and the project's, through the predictor."""

from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from cortex.lib.errors import FailedExamples, Inconclusive, ModelError, Refused, SpecError
from cortex.lib.examples.comparison import Heard, differences
from cortex.lib.examples.format import Example, read_examples
from cortex.lib.model.edition import Edition
from cortex.lib.model.layout import EXAMPLES

# Puts an example to the predictor, with "latest" meaning that edition.
Rehearse = Callable[[Example, Edition | None], Heard]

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

    def examine(self, edition: Edition, own: Sequence[Example]) -> int:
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

    def _hear(self, example: Example, edition: Edition | None) -> Heard:
        heard = self.rehearse(example, edition)
        if heard.is_inconclusive:
            raise Inconclusive(f"{example.place} could not be run: {heard.problem}")
        return heard


def own_examples(edition: Edition, folder: Path | None) -> list[Example]:
    """Raises StartError."""
    if edition.examples is None or folder is None:
        return []
    shown = f"version {edition.version}'s {EXAMPLES}"
    try:
        examples = read_examples(folder / edition.examples, shown)
    except SpecError as error:
        raise Refused(str(error)) from None
    return [replace(example, is_own=True) for example in examples]


def _failure(example: Example, heard: Heard) -> list[str]:
    first = next(differences(example, heard), None)
    return [f"{example.place}: {first}"] if first else []


def _refuse(failures: list[str], count: int) -> None:
    if failures:
        more = "; ..." if len(failures) > MAX_REPORTED else ""
        shown = "; ".join(failures[:MAX_REPORTED])
        raise FailedExamples(f"{len(failures)} of {count} examples failed: {shown}{more}")
