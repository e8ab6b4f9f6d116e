"""Holds the controller's view of one model: what is in storage, what has failed, and the plan."""

import re
from collections.abc import Collection
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from cortex.config.predictor_spec import Choice
from cortex.config.spec import RolloutSpec
from cortex.lib.errors import Conflict, UnknownModel
from cortex.lib.wording import listing, one_line, quote, redact
from cortex.models.policy import (
    MAX_FALLBACKS,
    Plan,
    Revisions,
    Score,
    also_serving,
    first_step,
    in_order,
    is_named,
    needs_rollout,
    next_step,
    rollback_target,
    select,
    skipped_by_rollback,
)
from cortex.models.records import ModelHistory, Pin
from cortex.models.version import Revision, version_number

_MAX_UNUSED = 100  # in a model's status
_LAST_LINE_OF_TRACEBACK = re.compile(r'(?s).*\n  File "[^\n]*(?:\n [^\n]*)*\n(\S[^\n]*)')


class Baseline(Struct, frozen=True):
    """Names the versions whose callers a new latest version must not break."""

    served: Revision | None = None  # the version that served last, if that is recorded
    earlier: tuple[Revision, ...] = ()  # versions that callers may know, the likeliest first


class ModelState:
    """Holds one model's state and works out its next plan. It does no I/O, and has no lock.

    A pin takes effect in two steps, so that a model is never without a version. While `pin` names
    a version that does not serve, newer ones are held and the latest stays. Once it serves, it
    becomes `plan.pinned`, and so the latest. A pin that is asked for here is `requested_pin` until
    then, and is recorded only if it gets that far. Another replica's comes from the record.
    """

    def __init__(
        self,
        name: str,
        source: str,  # its path in the spec
        choice: Choice,
        rollout: RolloutSpec | None,
        history: ModelHistory,
        is_reload: bool = False,  # an earlier generation of workers is serving this model
    ) -> None:
        self.name = name  # as callers know it
        self.history = history
        self.plan = Plan()
        self.stored: Revisions = ()  # as of the last listing
        self.requested_pin: str | None = None  # It is recorded once that version serves.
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
        self._source = source
        self._choice = choice
        self._rollout = rollout
        self._is_reload = is_reload

    @property
    def pin(self) -> str | None:
        """Return the version that the administrator wants to be the latest, if any.

        A list of versions that lacks it overrules it: the spec's, or those that a job began with.
        """
        recorded = self._recorded_pins()
        pin = self.requested_pin or (recorded[-1].version if recorded else None)
        return pin if pin and self._is_listed(pin) else None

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
        if pin := self.pin:
            allowed = [each for each in self._stored_or_copy() if not self._is_held(each, pin)]
            serving = first_step(also_serving(self._choice, [pin]), allowed, skipped, None)
            self.plan = Plan(serving if pin in {x.version for x in serving} else (), pinned=pin)
            return
        if not self._rollout:
            self.plan = Plan(first_step(self._choice, self._stored_or_copy(), skipped, None))
            return
        if current and current.version not in {each.version for each in self._eligible()}:
            skipped |= self._skipped_by_rollback(current)
        self.plan = Plan(first_step(self._choice, self.stored, skipped, current))

    def advance(self, workers: Collection[object]) -> None:
        """Move the plan on as far as it can go. A trial serves once all `workers` have passed."""
        while True:
            self._apply_pin()
            plan, (choice, eligible) = self.plan, self._wanted(self._eligible())
            skipped = self._unusable_keys() | self.unconfirmed
            if not plan.latest or plan.latest.version not in {x.version for x in eligible}:
                skipped |= self._skipped_by_rollback(plan.latest)
            step = replace(next_step(choice, eligible, plan.serving, skipped), pinned=plan.pinned)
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
            self.plan = Plan(in_order([*step.serving, trial]), pinned=plan.pinned)
        # Without a rollout, a version is not recorded as current until it has been loaded.
        if (latest := self.plan.latest) and (self._rollout or latest.key in self.validated):
            self.history.set_current(latest, is_unchecked=self.baseline(latest) is not None)

    def request_pin(self, version: str) -> None:
        """Start making a version the latest, to stay so. Raises HTTPError if it may not serve."""
        stored = {each.version: each for each in reversed(self.stored)}
        if (revision := stored.get(str(version_number(version.strip())))) is None:
            raise UnknownModel(
                f"{quote(self.name)} has no version {quote(version)}; "
                f"storage holds {listing(stored)}"
            )
        if not self._is_listed(revision.version):
            raise Conflict(f"{self.title(revision)} is not among the spec's models.versions")
        if revision.key in self._kept_out_keys() and revision not in self.plan.serving:
            raise Conflict(f"{self.title(revision)} stays out: {self.public_error(revision)}")
        self.failed.discard(revision.key)  # It may have lacked memory, so it gets another try.
        self.postponed.discard(revision.key)
        self.errors.pop(revision.key, None)
        if revision.key not in self.validated and revision != self.plan.latest:
            self.withdraw(revision)  # If it serves, nobody has used it yet. It needs a trial.
        self.requested_pin = revision.version

    def unpin(self) -> None:
        """Let the newest version be the latest again."""
        self.requested_pin = None
        self.history.replace_pins(self._recorded_pins(), None)

    def previous_version(self) -> str:
        """Return the version that a rollback goes to. Raises Conflict if there is none."""
        if latest := self.plan.latest:
            if self._rollout and self._rollout.mode == "canary" and self.plan.is_rolling:
                return latest.version  # It is the canary that has to go.
            unusable = self._unusable_keys()
            usable = [
                x for x in self.stored if x.key not in unusable and self._is_listed(x.version)
            ]
            if found := rollback_target(usable, self.history.record.former, latest.number):
                return found
        raise Conflict(
            f"{quote(self.name)} has no earlier version that can serve; "
            "a rollback needs one in a numbered folder beside the current one"
        )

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
        usable = (each for each in self.stored if each.key not in unusable)
        return not self.pin and bool(select(self._choice, usable))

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

    def public_error(self, revision: Revision) -> str | None:
        """Return why the revision does not serve, in one line and without the server's paths."""
        return _for_callers(self.error(revision))

    def why_nothing_serves(self, record_path: str) -> str:
        """Return the message for a start that has found no version of this model to serve."""
        if self.pin:
            pinned = next((each for each in self.stored if each.version == self.pin), None)
            if pinned and pinned.key in self.postponed:  # The start may work later.
                return self.errors[pinned.key]
            return (
                f"version {self.pin} of {quote(self.name)} is pinned, and does not serve: "
                f"{self.error(pinned) if pinned else 'it has left storage'}; run `cortex models "
                f"unpin` on a replica, or remove {record_path} to forget the pin"
            )
        for revision in reversed(self.stored):
            if error := self.errors.get(revision.key):
                return error
            if error := self.error(revision):
                return f"{error}; upload another, or remove {record_path} to forget that"
        versions = ", ".join(each.version for each in self.stored[-20:])
        return f"{self.name} has none of the versions that are asked for, only {versions}"

    def versions(self) -> list[dict[str, Any]]:
        """Return the number, state and error of each version that serves or was meant to."""
        plan, pin, found = self.plan, self.pin, {}
        wanted = set(select(*self._wanted(self.stored)))
        state: str
        for revision in self.stored:
            if revision == plan.trial:
                state = self._rollout.mode if self._rollout and plan.is_rolling else "loading"
            elif revision.key in self.errors or self.history.is_refused(revision):
                state = "failed"
            elif self.history.is_rejected(revision):
                state = "rejected"
            elif self._is_held(revision, pin):
                state = "held"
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
        for each in versions if for_callers else ():
            each["error"] = _for_callers(each["error"])
        shown, latest = {each["version"] for each in versions}, self.plan.latest
        return {
            "name": self.name,
            "latest": latest and latest.version,
            "pinned": self.plan.pinned,
            "versions": versions,
            "unused": [x.version for x in self.stored if x.version not in shown][-_MAX_UNUSED:],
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
        rollout = self._rollout
        needs = {
            "requests": rollout.min_requests if rollout.automatic else None,
            "agreement": rollout.min_agreement,
        }
        return {"mode": rollout.mode, **facts, **score.report(), "needs": needs}

    def _recorded_pins(self) -> list[Pin]:
        return self.history.pins_for(self._source, self.stored)

    def _apply_pin(self) -> None:
        """Put a pin into the plan once its version serves. Drop a request for one that cannot."""
        serving = {each.version: each for each in self.plan.serving}
        if (asked := self.requested_pin) and asked in serving:
            self.history.replace_pins(self._recorded_pins(), serving[asked])
            self.requested_pin = None
        elif asked:
            unusable = self._unusable_keys()
            if not any(x.version == asked and x.key not in unusable for x in self._eligible()):
                self.requested_pin = None
        if self.pin is None or self.pin in serving:
            self.plan = replace(self.plan, pinned=self.pin)

    def _wanted(self, revisions: Revisions) -> tuple[Choice, Revisions]:
        """Return the choice of versions, and the revisions to choose from, under any pin."""
        pin, latest = self.pin, self.plan.latest
        if pin is None:
            return self._choice, revisions
        if latest is None:  # No other version may take the pinned one's place.
            return also_serving(self._choice, [pin]), tuple(
                x for x in revisions if x.version == pin
            )
        # The latest version stays, even if it has left storage, until the pinned one replaces it.
        allowed = in_order([latest, *(each for each in revisions if not self._is_held(each, pin))])
        return also_serving(self._choice, [pin, latest.version]), allowed

    def _is_held(self, revision: Revision, pin: str | None) -> bool:
        """Return whether a pin keeps a revision from serving.

        A newer version serves all the same if the spec names it, unless it has had no rollout.
        """
        if pin is None or revision.number <= int(pin):
            return False
        is_trusted = not self._rollout or revision.version in self.history.record.former
        return not (is_trusted and is_named(self._choice, revision.version))

    def _is_listed(self, version: str) -> bool:
        return not self._choice.listed or version in self._choice.listed

    def _current(self) -> Revision | None:
        """Return the revision that the record says was the latest to serve."""
        return self.history.current(self.stored)

    def _awaits_rollout(self, trial: Revision) -> bool:
        return (
            self._rollout is not None
            and self.pin is None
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
        if not self._rollout or self.pin:
            return set()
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


def _for_callers(error: str | None) -> str | None:
    """Return an error in one line, with the last line of any traceback and without paths."""
    if not error:
        return None
    last = _LAST_LINE_OF_TRACEBACK.match(error)
    text = one_line(f"{redact(error)} {redact(last[1]) if last else ''}")
    return text.removeprefix("<path>: ").replace("<path>", "a file")
