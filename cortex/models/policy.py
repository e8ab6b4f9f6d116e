"""Pure functions that decide which versions serve, which to try next, and how a rollout ends."""

import math
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from operator import attrgetter

from msgspec import Struct, field
from msgspec.structs import replace

from cortex.config.predictor_spec import Choice
from cortex.config.spec import RolloutSpec
from cortex.models.version import Revision

MAX_FALLBACKS = 10  # how many versions back a start or a signature check may go
_SIGNIFICANT_DEVIATIONS = 3

Revisions = tuple[Revision, ...]  # the lowest version first, and one revision of each


class Plan(Struct, frozen=True):
    """Says what every worker should do with one model."""

    serving: Revisions = ()  # the last is "latest", unless another is pinned
    trial: Revision | None = None  # to be loaded and validated
    is_rolling: bool = False  # the trial has passed everywhere, and is now a shadow or canary
    pinned: str | None = None  # the version that is "latest" for as long as it serves

    @property
    def latest(self) -> Revision | None:
        pinned = (each for each in self.serving if each.version == self.pinned)
        return next(pinned, self.serving[-1] if self.serving else None)

    @property
    def revisions(self) -> Revisions:
        return (*self.serving, self.trial) if self.trial else self.serving


# Receives the plans that have changed, by model, and must not block. None: the model is gone.
ApplyPlans = Callable[[Mapping[str, Plan | None]], None]


def in_order(revisions: Iterable[Revision]) -> Revisions:
    """Sort revisions by version. Of two with the same version, keep the one that comes later."""
    return tuple(sorted({x.version: x for x in revisions}.values(), key=attrgetter("number")))


def select(choice: Choice, revisions: Iterable[Revision]) -> Revisions:
    """Return the revisions that the `versions` and `labels` settings ask for."""
    ordered = in_order(revisions)
    if choice.listed:
        return tuple(each for each in ordered if each.version in choice.listed)
    newest = ordered[-choice.newest :] if choice.newest else ordered
    kept = {each.version for each in newest} | {version for _, version in choice.labels}
    return tuple(each for each in ordered if each.version in kept)


def is_named(choice: Choice, version: str) -> bool:
    """Return whether the settings ask for this version, whichever others there are."""
    if choice.listed:
        return version in choice.listed
    return not choice.newest or any(version == labelled for _, labelled in choice.labels)


def also_serving(choice: Choice, versions: Iterable[str]) -> Choice:
    """Return the choice with these versions added to it, as if they had labels."""
    return replace(choice, labels=(*choice.labels, *(("", each) for each in versions)))


def rollback_target(usable: Iterable[Revision], former: Sequence[str], below: int) -> str | None:
    """Return the lower version that was the latest most recently, or else the next lower one."""
    lower = [each.version for each in in_order(usable) if each.number < below]
    return next((each for each in reversed([*lower, *former]) if each in lower), None)


def first_step(
    choice: Choice, stored: Collection[Revision], skipped: Container[str], resumed: Revision | None
) -> Revisions:
    """Return the revisions to start with, leaving out those whose keys are in `skipped`.

    `resumed` is what served before a restart. Nothing newer may start without its rollout.
    """
    usable = [each for each in stored if each.key not in skipped]
    trusted = [each for each in usable if resumed and each.number <= resumed.number]
    if resumed and resumed.key not in skipped:  # Its copy may outlast its files in storage.
        is_stored = resumed.version in {each.version for each in stored}
        trusted += [resumed] if is_stored or not trusted else []
    # Faulty user code fails with every version, and each attempt costs a download.
    failed = sum(each.number > usable[-1].number for each in stored) if usable else 0
    if choice.newest and failed > MAX_FALLBACKS and not trusted:
        return ()
    return select(choice, trusted) or select(choice, usable)


def next_step(
    choice: Choice, stored: Collection[Revision], serving: Revisions, skipped: Container[str]
) -> Plan:
    """Return which revisions go on serving, and which one to try next.

    The latest version stays until its replacement serves, so a model is never without one.
    `skipped` has the keys of revisions that may not be tried; one that already serves stays.
    """
    stored_versions = {each.version for each in stored}
    staying = [each for each in serving if each.version in stored_versions]
    wanted = select(choice, [*staying, *(x for x in stored if x.key not in skipped)])
    missing = [each for each in wanted if each not in serving]
    kept = select(choice, staying)
    if serving and serving[-1] not in kept and (not kept or wanted[-1] in missing):
        kept = in_order([*kept, serving[-1]])
    # Lower versions are tried first, because a rollout may hold up the newest for a long time.
    lower = [each for each in missing if kept and each.number < kept[-1].number]
    return Plan(kept, next(reversed(lower or missing), None))


def skipped_by_rollback(
    stored: Collection[Revision], former: Container[str], below: int | None
) -> set[str]:
    """Return the keys that a rollback must skip on its way to a version that has been the latest.

    `former` has the numbers of such versions, and `below` is the number of the removed one. The
    skipped revisions have had no rollout, and get one after the rollback.
    """
    lower = [each for each in stored if below is None or each.number < below]
    safe = max((each.number for each in lower if each.version in former), default=None)
    return {each.key for each in lower if safe is not None and each.number > safe}


def needs_rollout(trial: Revision, serving: Revisions) -> bool:
    """Return whether a trial needs a rollout. A model's first version and a rollback do not."""
    return bool(serving) and trial.number >= serving[-1].number


class RunCounts(Struct):
    """Counts the requests that one of the two versions in a rollout has run."""

    requests: int = 0
    errors: int = 0
    seconds: float = 0.0  # the total for those that succeeded

    def count(self, seconds: float | None) -> None:
        """Count one request. `seconds` is None if it failed."""
        self.requests += 1
        self.errors += seconds is None
        self.seconds += seconds or 0.0

    def add(self, other: "RunCounts") -> None:
        """Add another's counts to these."""
        self.requests += other.requests
        self.errors += other.errors
        self.seconds += other.seconds

    @property
    def error_rate(self) -> float:
        return self.errors / max(self.requests, 1)

    @property
    def latency(self) -> float | None:
        return self.seconds / answered if (answered := self.requests - self.errors) else None

    def report(self) -> dict[str, object]:
        """Return the counts as `GET /models` shows them."""
        milliseconds = None if self.latency is None else round(self.latency * 1000, 3)
        return {"requests": self.requests, "errors": self.errors, "latency_ms": milliseconds}


class Score(Struct):
    """Holds what a rollout has measured. It is part of the stored format of a verdict."""

    candidate: RunCounts = field(default_factory=RunCounts)
    current: RunCounts = field(default_factory=RunCounts)
    compared: int = 0
    agreed: int = 0
    largest_difference: float = 0.0
    skipped: int = 0  # for lack of spare capacity

    def add(self, other: "Score") -> None:
        """Add another score to this one."""
        self.candidate.add(other.candidate)
        self.current.add(other.current)
        self.compared += other.compared
        self.agreed += other.agreed
        self.largest_difference = max(self.largest_difference, other.largest_difference)
        self.skipped += other.skipped

    @property
    def agreement(self) -> float | None:
        return self.agreed / self.compared if self.compared else None

    def report(self) -> dict[str, object]:
        """Return the score as `GET /models` shows it."""
        return {
            "compared": self.compared,
            "agreement": self.agreement,
            "largest_difference": self.largest_difference if self.compared else None,
            "skipped": self.skipped,
            "candidate": self.candidate.report(),
            "current": self.current.report(),
        }


class Verdict(Struct, frozen=True):
    """Says how a rollout ended, and why."""

    is_promoted: bool
    reason: str


def judge(spec: RolloutSpec, score: Score, can_compare: bool) -> Verdict | None:
    """Return a rollout's verdict, or None if it needs more requests.

    `can_compare` is false if user code runs the models, so that their outputs are never seen.
    """
    new, old = score.candidate, score.current
    if _fails_too_often(spec, new, old):
        return Verdict(
            False,
            f"it failed {new.errors} of {new.requests} requests, and the current version "
            f"{old.errors} of {old.requests} (rollout.max_error_rate is {spec.max_error_rate:g})",
        )
    if new.requests < spec.min_requests or (can_compare and score.compared < spec.min_requests):
        return None
    agreed = f"it agreed on {score.agreed} of {score.compared} requests"
    if can_compare and (score.agreement or 0) < spec.min_agreement:
        return Verdict(
            False,
            f"{agreed} (rollout.min_agreement is {spec.min_agreement:g}), "
            f"and differed by up to {score.largest_difference:.3g}",
        )
    ratio = (new.latency or 0) / (old.latency or math.inf)
    if spec.max_latency_ratio is not None and ratio > spec.max_latency_ratio:
        return Verdict(
            False,
            f"it took {ratio:.3g} times as long as the current version "
            f"(rollout.max_latency_ratio is {spec.max_latency_ratio:g})",
        )
    answered = f"it answered {new.requests - new.errors} of {new.requests} requests"
    return Verdict(True, agreed if can_compare else answered)


def _fails_too_often(spec: RolloutSpec, new: RunCounts, old: RunCounts) -> bool:
    """Return whether the candidate's errors pass the current version's by more than is allowed."""
    has_enough, excess = new.requests >= spec.min_requests, new.error_rate - old.error_rate
    if excess * new.requests <= spec.max_error_rate * max(new.requests, spec.min_requests):
        return False
    if spec.mode == "shadow":
        return has_enough
    # A canary's errors reach callers, so it is stopped as soon as it can no longer pass.
    if not old.requests or (has_enough and not old.errors):
        return True
    # The two versions get different requests, and callers' mistakes fall on either by chance.
    pooled = (new.errors + old.errors) / (new.requests + old.requests)
    deviation = math.sqrt(pooled * (1 - pooled) * (1 / new.requests + 1 / old.requests))
    return excess > _SIGNIFICANT_DEVIATIONS * deviation
