"""What a rollout has seen, and what follows from that."""

import math

from msgspec import Struct, field

from cortex.lib.spec.api_spec import RolloutSpec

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
