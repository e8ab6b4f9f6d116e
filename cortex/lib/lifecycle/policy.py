"""Which versions of a model to serve, and which to try next. Pure, and the same for any runtime."""

from collections.abc import Collection, Container, Iterable
from operator import attrgetter

from msgspec import Struct

from cortex.lib.model.edition import Edition
from cortex.lib.spec.api_spec import Choice

MAX_FALLBACKS = 10

Editions = tuple[Edition, ...]  # the lowest version first, and one of each


class Step(Struct, frozen=True):
    serving: Editions
    trial: Edition | None = None


def chosen(choice: Choice, editions: Iterable[Edition]) -> Editions:
    """Of two with one number, the later counts. A version with a label is always served."""
    ordered = sorted({x.version: x for x in editions}.values(), key=attrgetter("number"))
    if choice.listed:
        return tuple(each for each in ordered if each.version in choice.listed)
    newest = ordered[-choice.newest :] if choice.newest else ordered
    kept = {each.version for each in newest} | {version for _, version in choice.labels}
    return tuple(each for each in ordered if each.version in kept)


def next_step(
    choice: Choice, offered: Collection[Edition], serving: Editions, skipped: Container[str]
) -> Step:
    """Nothing leaves before what replaces it has been admitted, so a model is never without one.

    `skipped` has the keys of those that may not be tried. One that serves stays anyway.
    """
    in_storage = {each.version for each in offered}
    staying = [each for each in serving if each.version in in_storage]
    wanted = chosen(choice, [*staying, *(x for x in offered if x.key not in skipped)])
    missing = [each for each in wanted if each not in serving]
    kept = chosen(choice, staying)
    if serving and serving[-1] not in kept and (not kept or wanted[-1] in missing):
        kept = tuple(sorted({*kept, serving[-1]}, key=attrgetter("number")))
    # Those that only a caller's choice reaches go first, as a rollout may hold up the newest.
    lower = [each for each in missing if kept and each.number < kept[-1].number]
    return Step(kept, next(reversed(lower or missing), None))


def first_step(
    choice: Choice, offered: Collection[Edition], skipped: Container[str], resumed: Edition | None
) -> Editions:
    """What to start with. After a restart, nothing newer than `resumed` may skip its rollout."""
    usable = [each for each in offered if each.key not in skipped]
    proven = [each for each in usable if resumed and each.number <= resumed.number]
    if resumed and resumed.key not in skipped:  # its copy may outlast its files in storage
        is_offered = resumed.version in {each.version for each in offered}
        proven += [resumed] if is_offered or not proven else []
    # Faulty code fails with every version, and each try is a download.
    failed = sum(each.number > usable[-1].number for each in offered) if usable else 0
    if choice.newest and failed > MAX_FALLBACKS and not proven:
        return ()
    return chosen(choice, proven) or chosen(choice, usable)


def leapt_over(offered: Collection[Edition], former: Container[str], below: int | None) -> set[str]:
    """For a rollback: the keys of those that lie above the last version that has been current.

    They have had no rollout, and get theirs once that one serves again.
    """
    lower = [each for each in offered if below is None or each.number < below]
    safe = max((each.number for each in lower if each.version in former), default=None)
    return {each.key for each in lower if safe is not None and each.number > safe}


def needs_rollout(trial: Edition, serving: Editions) -> bool:
    """A rollback needs none, and a model's first version has nothing to be compared with."""
    return bool(serving) and trial.number >= serving[-1].number
