"""Which versions of a model to serve, and which to try next. Pure, and the same for any runtime."""

import math
from collections.abc import Collection, Container, Iterable
from operator import attrgetter

from msgspec import Struct, field

from cortex.config.predictor_spec import Choice
from cortex.config.spec import RolloutSpec
from cortex.models.version import Revision

MAX_FALLBACKS = 10

Editions = tuple[Revision, ...]  # the lowest version first, and one of each


class Step(Struct, frozen=True):
    serving: Editions
    trial: Revision | None = None


def chosen(choice: Choice, editions: Iterable[Revision]) -> Editions:
    """Of two with one number, the later counts. A version with a label is always served."""
    ordered = sorted({x.version: x for x in editions}.values(), key=attrgetter("number"))
    if choice.listed:
        return tuple(each for each in ordered if each.version in choice.listed)
    newest = ordered[-choice.newest :] if choice.newest else ordered
    kept = {each.version for each in newest} | {version for _, version in choice.labels}
    return tuple(each for each in ordered if each.version in kept)


def next_step(
    choice: Choice, offered: Collection[Revision], serving: Editions, skipped: Container[str]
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
    choice: Choice, offered: Collection[Revision], skipped: Container[str], resumed: Revision | None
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


def leapt_over(
    offered: Collection[Revision], former: Container[str], below: int | None
) -> set[str]:
    """For a rollback: the keys of those that lie above the last version that has been current.

    They have had no rollout, and get theirs once that one serves again.
    """
    lower = [each for each in offered if below is None or each.number < below]
    safe = max((each.number for each in lower if each.version in former), default=None)
    return {each.key for each in lower if safe is not None and each.number > safe}


def needs_rollout(trial: Revision, serving: Editions) -> bool:
    """A rollback needs none, and a model's first version has nothing to be compared with."""
    return bool(serving) and trial.number >= serving[-1].number


# What a rollout has seen, and what follows from that.

_DEVIATIONS = 3


class Side(Struct):
    requests: int = 0
    errors: int = 0
    seconds: float = 0.0  # of those that did not fail

    def count(self, seconds: float | None) -> None:
        """None for one that failed."""
        self.requests += 1
        self.errors += seconds is None
        self.seconds += seconds or 0.0

    def add(self, other: "Side") -> None:
        self.requests += other.requests
        self.errors += other.errors
        self.seconds += other.seconds

    def error_rate(self) -> float:
        return self.errors / max(self.requests, 1)

    def latency(self) -> float | None:
        return self.seconds / answered if (answered := self.requests - self.errors) else None


class Score(Struct):
    candidate: Side = field(default_factory=Side)
    current: Side = field(default_factory=Side)
    compared: int = 0
    agreed: int = 0
    largest_difference: float = 0.0
    skipped: int = 0  # for lack of spare capacity

    def add(self, other: "Score") -> None:
        self.candidate.add(other.candidate)
        self.current.add(other.current)
        self.compared += other.compared
        self.agreed += other.agreed
        self.largest_difference = max(self.largest_difference, other.largest_difference)
        self.skipped += other.skipped

    def agreement(self) -> float | None:
        return self.agreed / self.compared if self.compared else None

    def report(self) -> dict[str, object]:
        def side(each: Side) -> dict[str, object]:
            latency = each.latency()
            milliseconds = None if latency is None else round(latency * 1000, 3)
            return {"requests": each.requests, "errors": each.errors, "latency_ms": milliseconds}

        return {
            "compared": self.compared,
            "agreement": self.agreement(),
            "largest_difference": self.largest_difference if self.compared else None,
            "skipped": self.skipped,
            "candidate": side(self.candidate),
            "current": side(self.current),
        }


class Verdict(Struct, frozen=True):
    is_promoted: bool
    reason: str


def judge(spec: RolloutSpec, score: Score, can_compare: bool) -> Verdict | None:
    """None until there is enough to go on."""
    new, old = score.candidate, score.current
    is_due = new.requests >= spec.min_requests
    if _fails_too_often(spec, new, old):
        return Verdict(
            False,
            f"it failed {new.errors} of {new.requests} requests, and the current version "
            f"{old.errors} of {old.requests} (rollout.max_error_rate is {spec.max_error_rate:g})",
        )
    if not is_due or (can_compare and score.compared < spec.min_requests):
        return None
    agreed = f"it agreed on {score.agreed} of {score.compared} requests"
    if can_compare and (score.agreement() or 0) < spec.min_agreement:
        return Verdict(
            False,
            f"{agreed} (rollout.min_agreement is {spec.min_agreement:g}), "
            f"and differed by up to {score.largest_difference:.3g}",
        )
    ratio = (new.latency() or 0) / (old.latency() or math.inf)
    if spec.max_latency_ratio is not None and ratio > spec.max_latency_ratio:
        return Verdict(
            False,
            f"it took {ratio:.3g} times as long as the current version "
            f"(rollout.max_latency_ratio is {spec.max_latency_ratio:g})",
        )
    answered = f"it answered {new.requests - new.errors} of {new.requests} requests"
    return Verdict(True, agreed if can_compare else answered)


def _fails_too_often(spec: RolloutSpec, new: Side, old: Side) -> bool:
    """A canary's errors reach callers, so it is stopped as soon as it cannot pass any more."""
    is_due, excess = new.requests >= spec.min_requests, new.error_rate() - old.error_rate()
    if excess * new.requests <= spec.max_error_rate * max(new.requests, spec.min_requests):
        return False
    if spec.mode == "shadow":
        return is_due
    if not old.requests or (is_due and not old.errors):
        return True
    # The two sides get different requests, and callers' mistakes fall on either by chance.
    pooled = (new.errors + old.errors) / (new.requests + old.requests)
    deviation = math.sqrt(pooled * (1 - pooled) * (1 / new.requests + 1 / old.requests))
    return excess > _DEVIATIONS * deviation
