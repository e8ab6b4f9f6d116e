"""Holds the controller's view of one model: what is in storage, what has failed, and the plan."""

import re
from collections.abc import Collection
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from cortex.config.predictor_spec import Choice
from cortex.config.spec import RolloutSpec
from cortex.lib.wording import one_line, quote, redact
from cortex.models.policy import (
    MAX_FALLBACKS,
    Plan,
    Revisions,
    Score,
    first_step,
    in_order,
    needs_rollout,
    next_step,
    select,
    skipped_by_rollback,
)
from cortex.models.records import ModelHistory
from cortex.models.version import Revision

_LAST_LINE_OF_TRACEBACK = re.compile(r'(?s).*\n  File "[^\n]*(?:\n [^\n]*)*\n(\S[^\n]*)')


class Baseline(Struct, frozen=True):
    """Names the versions whose callers a new latest version must not break."""

    served: Revision | None = None  # the version that served last, if that is recorded
    earlier: tuple[Revision, ...] = ()  # versions that callers may know, the likeliest first


class ModelState:
    """Holds one model's state and works out its next plan. It does no I/O, and has no lock."""

    def __init__(
        self,
        name: str,
        choice: Choice,
        rollout: RolloutSpec | None,
        history: ModelHistory,
        is_reload: bool = False,  # an earlier generation of workers is serving this model
    ) -> None:
        self.name = name  # as callers know it
        self.history = history
        self.plan = Plan()
        self.stored: Revisions = ()  # as of the last listing
        # These five hold the keys of revisions.
        self.unconfirmed: set[str] = set()  # the last two listings differ on them
        self.errors: dict[str, str] = {}
        self.failed: set[str] = set()  # not tried again until their files change
        self.postponed: set[str] = set()  # not tried again until the next poll
        self.validated: set[str] = set()  # some worker has loaded them
        # These three start afresh with each trial.
        self.passed: set[object] = set()  # the workers in which it has passed
        self.score = Score()
        self.crashes = 0  # how many workers have crashed during the rollout
        self._missing: set[Revision] = set()  # absent from one listing so far
        self._choice = choice
        self._rollout = rollout
        self._is_reload = is_reload

    def set_stored(self, listed: Revisions, *, is_confirmed: bool = False) -> None:
        """Take a new listing. An upload may be under way, so a change waits for a second one."""
        versions, before = {each.version for each in listed}, {each.key for each in self.stored}
        gone = {each for each in self.stored if each.version not in versions}
        self._missing = set() if is_confirmed else gone - self._missing
        self.stored = in_order([*listed, *self._missing]) if self._missing else listed
        keys = {each.key for each in self.stored}
        changed = keys - before | {each.key for each in self._missing}
        self.unconfirmed = set() if is_confirmed else changed
        self.postponed = set()
        keys |= {each.key for each in self.plan.serving}
        self.errors = {key: x for key, x in self.errors.items() if key in keys}
        self.history.contents = {key: x for key, x in self.history.contents.items() if key in keys}
        self.failed &= keys
        self.validated &= keys

    def replace_stored(self, old: Revision, new: Revision) -> None:
        """Put `new` in the place of `old` in the last listing, so that it is tried at once."""
        self.stored = tuple(new if each == old else each for each in self.stored)
        self.unconfirmed.discard(new.key)

    def start(self) -> None:
        """Choose what to serve while no worker is ready. Each starting worker validates that."""
        skipped, current = self._unusable_keys(), self._current()
        if not self._rollout:
            self.plan = Plan(first_step(self._choice, self._stored_or_copy(), skipped, None))
            return
        if current and current.version not in {each.version for each in self._eligible()}:
            skipped |= self._skipped_by_rollback(current)
        self.plan = Plan(first_step(self._choice, self.stored, skipped, current))

    def advance(self, workers: Collection[object]) -> None:
        """Move the plan on as far as it can go. A trial serves once all `workers` have passed."""
        while True:
            plan, eligible = self.plan, self._eligible()
            skipped = self._unusable_keys() | self.unconfirmed
            if not plan.latest or plan.latest.version not in {x.version for x in eligible}:
                skipped |= self._skipped_by_rollback(plan.latest)
            step = next_step(self._choice, eligible, plan.serving, skipped)
            if step.serving != plan.serving:  # A version has left, so choose the trial again.
                self.plan = replace(plan, serving=step.serving)
                continue
            if (trial := step.trial) is None or trial != plan.trial:
                self.plan, self.passed, self.score, self.crashes = step, set(), Score(), 0
                if trial and self.history.refusal(trial):  # The administrator has overruled it.
                    self.errors.pop(trial.key, None)
                break
            has_passed = bool(workers) and self.passed.issuperset(workers)
            if self._awaits_rollout(trial):
                self.plan = replace(step, is_rolling=plan.is_rolling or has_passed)
                break
            if not has_passed:
                self.plan = step
                break
            self.plan = Plan(in_order([*step.serving, trial]))
        # Without a rollout, a version is not recorded as current until it has been loaded.
        if (latest := self.plan.latest) and (self._rollout or latest.key in self.validated):
            is_unchecked, has_rollout = self.baseline(latest) is not None, bool(self._rollout)
            self.history.set_current(latest, is_unchecked=is_unchecked, has_rollout=has_rollout)

    def withdraw(self, revision: Revision) -> None:
        """Stop serving a revision that was admitted without a trial, and failed on first use."""
        self.plan = replace(self.plan, serving=tuple(x for x in self.plan.serving if x != revision))

    def baseline(self, revision: Revision) -> Baseline | None:
        """Return what to compare a signature with, if the revision is new and would be latest."""
        plan = self.plan
        served = None if self.history.record.is_unchecked else self._current()
        if revision == served or (revision.key in self.validated and revision != plan.trial):
            return None
        if any(newer and revision.number < newer.number for newer in (plan.latest, served)):
            return None
        kept_out = self._kept_out_keys()
        earlier = [
            each
            for each in reversed(self.stored)
            if each.number < revision.number and each.key not in kept_out
        ]
        if served is None:
            return Baseline(None, tuple(earlier[:MAX_FALLBACKS])) if earlier else None
        earlier = [each for each in earlier if each.number <= served.number and each != served]
        # A model's only version, replaced while no server ran, has no callers to break.
        if revision.number == served.number and not (earlier or self._is_reload):
            return Baseline(served)
        return Baseline(served, (served, *earlier)[:MAX_FALLBACKS])

    def why_signature_may_change(self, revision: Revision) -> str | None:
        """Return the reason, if any, why the revision may serve though it would break callers."""
        if (refusal := self.history.refusal(revision)) and refusal.is_overruled:
            return "the administrator has let it in"
        if revision not in self.plan.serving:
            return None
        if revision.key in self.validated:
            return "another worker has admitted it"
        return "the predictor's code has changed too" if self.history.has_new_predictor() else None

    def has_fallback(self, revision: Revision) -> bool:
        """Return whether another revision could serve in this one's place."""
        unusable = self._unusable_keys() | {revision.key}
        return bool(select(self._choice, (x for x in self.stored if x.key not in unusable)))

    def promotable(self) -> list[Revision]:
        """Return the refused and rejected revisions that could be the latest, the highest first."""
        kept_out = self._kept_out_keys()
        return [
            each
            for each in reversed(self.stored)
            if each.key in kept_out and needs_rollout(each, self.plan.serving)
        ]

    def title(self, revision: Revision) -> str:
        """Return the revision's name for the log."""
        return f"version {revision.version} of {quote(self.name)}"

    def error(self, revision: Revision) -> str | None:
        """Return why the revision does not serve, if it has failed or been rejected."""
        if (ruling := self.history.ruling(revision)) and not ruling.verdict.is_promoted:
            return f"version {revision.version} was rejected: {ruling.verdict.reason}"
        refusal = self.history.refusal(revision)
        return self.errors.get(revision.key) or (refusal and refusal.reason) or None

    def why_nothing_serves(self, record_path: str) -> str:
        """Return the message for a start that has found no version of this model to serve."""
        for revision in reversed(self.stored):
            if error := self.errors.get(revision.key):
                return error
            if error := self.error(revision):
                return f"{error}; upload another, or remove {record_path} to forget that"
        versions = ", ".join(each.version for each in self.stored[-20:])
        return f"{self.name} has none of the versions that are asked for, only {versions}"

    def versions(self) -> list[dict[str, Any]]:
        """Return the number, state and error of each version that serves or was meant to."""
        plan, found = self.plan, {}
        wanted = set(select(self._choice, self.stored))
        state: str
        for revision in self.stored:
            if revision == plan.trial:
                state = self._rollout.mode if self._rollout and plan.is_rolling else "loading"
            elif revision.key in self.errors or self.history.is_refused(revision):
                state = "failed"
            elif self.history.is_rejected(revision):
                state = "rejected"
            elif revision in wanted:
                state = "waiting"
            else:
                continue
            found[revision.number] = state, self.error(revision)
        for revision in plan.serving:
            _, error = found.get(revision.number, (None, None))  # newer files may have failed
            has_failed = revision.key in self.errors and revision.key not in self.validated
            found[revision.number] = "failed" if has_failed else "serving", error
        return [
            {"version": str(number), "state": state, "error": error}
            for number, (state, error) in sorted(found.items())
        ]

    def status(self, *, for_callers: bool = True) -> dict[str, Any]:
        """Return the model's entry in `GET /models`. Callers are not shown the server's paths."""
        versions = self.versions()
        for each in versions:
            if for_callers and each["error"]:
                last = _LAST_LINE_OF_TRACEBACK.match(each["error"])
                each["error"] = one_line(
                    f"{redact(each['error'])} {redact(last[1]) if last else ''}"
                )
        return {
            "name": self.name,
            "versions": versions,
            "labels": dict(self._choice.labels),
            "rollout": self._rollout_status(),
        }

    def _rollout_status(self) -> dict[str, object] | None:
        plan, rulings = self.plan, self.history.record.rulings
        if self._rollout and plan.trial and plan.is_rolling:
            version, against, score = plan.trial.version, plan.serving[-1].version, self.score
            state, reason = "running", None
        elif self._rollout and rulings:
            last = rulings[-1]
            version, against, score = last.version, last.against, last.score
            state = "promoted" if last.verdict.is_promoted else "rejected"
            reason = last.verdict.reason
        else:
            return None
        facts = {"version": version, "against": against, "state": state, "reason": reason}
        return {"mode": self._rollout.mode, **facts, **score.report()}

    def _current(self) -> Revision | None:
        """Return the revision that the record says was the latest to serve."""
        return self.history.current(self.stored)

    def _awaits_rollout(self, trial: Revision) -> bool:
        return (
            self._rollout is not None
            and needs_rollout(trial, self.plan.serving)
            and not self.history.is_promoted(trial)
            and trial != self._current()
        )

    def _stored_or_copy(self) -> Revisions:
        """Return what is stored, but with the current version's copy if its new files are bad."""
        current, unusable = self._current(), self._unusable_keys()
        if current is None or current.key in unusable:
            return self.stored
        # A reload keeps the copy for broken files too, or it would go back a version.
        bad = unusable if self._is_reload and len(self.stored) > 1 else self._kept_out_keys()
        stored = tuple(
            current if each.version == current.version and each.key in bad else each
            for each in self.stored
        )
        return (current,) if all(each.key in bad for each in stored) else stored

    def _skipped_by_rollback(self, removed: Revision | None) -> set[str]:
        unusable = self._unusable_keys()
        usable = [each for each in self.stored if each.key not in unusable]
        below = removed.number if removed else None
        return skipped_by_rollback(usable, self.history.record.former, below)

    def _eligible(self) -> Revisions:
        """Return what is stored, less the versions whose serving model has failed new examples."""
        return tuple(
            each
            for each in self.stored
            if not ((refusal := self.history.refusal(each)) and refusal.covers_version)
        )

    def _kept_out_keys(self) -> set[str]:
        """Return the keys of the revisions that the record says are refused or rejected."""
        history = self.history
        if not history.decisions:
            return set()
        ineligible = {each.version for each in set(self.stored) - set(self._eligible())}
        return {
            each.key
            for each in filter(None, [*self.stored, history.record.current])
            if each.version in ineligible or history.is_refused(each) or history.is_rejected(each)
        }

    def _unusable_keys(self) -> set[str]:
        """Return the keys of the revisions that are kept out, broken or cannot be fetched now."""
        return self.failed | self.postponed | self._kept_out_keys()
