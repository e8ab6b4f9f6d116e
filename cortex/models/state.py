"""All that the keeper knows of one model. It does no input or output, and has no lock."""

import re
from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from cortex.config.predictor_spec import Choice
from cortex.config.spec import RolloutSpec
from cortex.lib.errors import FailedExamples, LiveModelRefused, Refused
from cortex.lib.wording import one_line, redact
from cortex.models.policy import (
    MAX_FALLBACKS,
    Editions,
    Score,
    Verdict,
    chosen,
    first_step,
    leapt_over,
    needs_rollout,
    next_step,
)
from cortex.models.protocol import Baseline, Plan, ProjectStamp
from cortex.models.records import MAX_RULINGS, D, Decision, Record, Refusal, Ruling, latest_of
from cortex.models.version import Revision

_RAISED = re.compile(r'(?s).*\n  File "[^\n]*(?:\n [^\n]*)*\n(\S[^\n]*)')


class ModelState:
    def __init__(
        self,
        name: str,
        choice: Choice,
        rollout: RolloutSpec | None,
        record: Record,
        project: ProjectStamp | None = None,
        is_reload: bool = False,  # an earlier generation of workers is serving this model
    ) -> None:
        self.name = name  # as reports give it
        self.record = record
        self.plan = Plan()
        self.offered: Editions = ()
        self.contents: dict[str, str] = {}  # by key, the digests of local files that have been read
        self.unsettled: set[str] = set()  # keys on which the last two listings differ
        self.errors: dict[str, str] = {}  # by key
        self.failed: set[str] = set()  # not tried again until their files change
        self.postponed: set[str] = set()  # until the next poll
        self.proven: set[str] = set()  # some worker has loaded them
        self.passed: set[object] = set()  # the workers that have passed the trial
        self.score = Score()
        self.crashes = 0  # of workers, during the rollout
        self._leaving: set[Revision] = set()
        self._choice = choice
        self._rollout = rollout
        self._project = project
        self._is_reload = is_reload

    def offer(self, offered: Editions, *, is_settled: bool = False) -> None:
        """An upload or a move may be under way, so a change waits until two listings agree."""
        listed, before = {each.version for each in offered}, {each.key for each in self.offered}
        gone = {each for each in self.offered if each.version not in listed}
        self._leaving = set() if is_settled else gone - self._leaving
        if self._leaving:
            offered = tuple(sorted([*offered, *self._leaving], key=lambda each: each.number))
        self.offered, keys = offered, {each.key for each in offered}
        self.unsettled = set() if is_settled else keys - before | {x.key for x in self._leaving}
        self.postponed = set()
        keys |= {each.key for each in self.plan.serving}
        self.errors = {key: error for key, error in self.errors.items() if key in keys}
        self.contents = {key: content for key, content in self.contents.items() if key in keys}
        self.failed &= keys
        self.proven &= keys

    def renew(self, old: Revision, new: Revision) -> None:
        """Puts `new` in the place of `old` in the last listing, so that it is tried at once."""
        self.offered = tuple(new if each == old else each for each in self.offered)
        self.unsettled.discard(new.key)

    def start(self) -> None:
        """Chooses what to serve when no worker can hold a trial. Starting workers gate it."""
        skipped = self._unusable_keys()
        if self._rollout:
            current = self._current()
            if current and current.version not in {each.version for each in self._candidates()}:
                skipped |= self._leapt_over(current.number)
            self.plan = Plan(first_step(self._choice, self.offered, skipped, current))
        else:
            self.plan = Plan(first_step(self._choice, self._offered_with_copy(), skipped, None))

    def _offered_with_copy(self) -> Editions:
        """Gives what is offered, with the current version's copy in place of its refused files."""
        current, unusable = self._current(), self._unusable_keys()
        if current is None or current.key in unusable:
            return self.offered
        # A reload keeps the copy for broken files too, where it would otherwise go back a version.
        bad = unusable if self._is_reload and len(self.offered) > 1 else self._refused_keys()
        offered = tuple(
            current if each.version == current.version and each.key in bad else each
            for each in self.offered
        )
        return (current,) if all(each.key in bad for each in offered) else offered

    def baseline(self, edition: Revision) -> Baseline | None:
        """Gives what the edition is to be compared with, if it is new and is or would be latest."""
        served = None if self.record.is_unchecked else self._current()
        has_served = edition == served or (
            edition.key in self.proven and edition != self.plan.trial
        )
        is_below_latest = any(edition.number < each.number for each in self.plan.serving[-1:])
        is_rollback = served is not None and edition.number < served.number
        if has_served or is_below_latest or is_rollback:
            return None
        refused = self._refused_keys()
        earlier = [
            each
            for each in reversed(self.offered)
            if each.number < edition.number and each.key not in refused
        ]
        if served is None:
            return Baseline(None, tuple(earlier[:MAX_FALLBACKS])) if earlier else None
        earlier = [each for each in earlier if each.number <= served.number and each != served]
        # A model's only version, replaced while no server ran, has no callers to break.
        if edition.number == served.number and not (earlier or self._is_reload):
            return Baseline(served, ())
        return Baseline(served, (served, *earlier)[:MAX_FALLBACKS])

    def why_signature_may_change(self, edition: Revision) -> str | None:
        if (refusal := self._refusal(edition)) and refusal.is_overruled:
            return "the administrator has let it in"
        if edition not in self.plan.serving:
            return None
        if edition.key in self.proven:
            return "another worker has admitted it"
        before, now = self.record.code, self._project and self._project.predictor
        if before and now and before != now:
            return "the predictor's code has changed too"
        return None

    def note_current(self) -> None:
        """Records the latest version. Without a rollout, that waits until it has been loaded."""
        latest, record = self.plan.serving[-1], self.record
        if not (self._rollout or latest.key in self.proven):
            return
        is_unchecked = self.baseline(latest) is not None
        if latest != record.current:
            record = replace(record, current=latest, content=self.contents.get(latest.key, ""))
            # Or going back to the project that refused it would take it out of service.
            rulings = self._lifted(record.rulings, latest)
            record = replace(
                record, rulings=rulings, refusals=self._lifted(record.refusals, latest)
            )
        if record.is_unchecked != is_unchecked:
            record = replace(record, is_unchecked=is_unchecked)
        if self._rollout and record.former[-1:] != (latest.version,):
            former = [*(each for each in record.former if each != latest.version), latest.version]
            record = replace(record, former=tuple(former[-MAX_RULINGS:]))
        if self._project and record.code != self._project.predictor:
            record = replace(record, code=self._project.predictor)
        self.record = record

    def _lifted(self, decisions: tuple[D, ...], edition: Revision) -> tuple[D, ...]:
        return tuple(
            replace(x, is_lifted=True) if self._is_about(x, edition) else x for x in decisions
        )

    def to_identify(self, offered: Editions) -> list[Revision]:
        """Gives the local editions that may be copies of files that the record names."""
        named = [(x.version, x.key) for x in self._decisions() if x.content]
        if self.record.current and self.record.content:
            named.append((self.record.current.version, self.record.current.key))
        return [
            each
            for each in offered
            if any(version == each.version and key != each.key for version, key in named)
            and each.is_local
            and each.key not in self.contents
        ]

    def to_digest(self) -> list[Revision]:
        """Gives the local editions that the record names, and whose digest it lacks."""
        lacking = [each for each in self._decisions() if not each.content]
        return [
            each
            for each in self.offered
            if each.is_local
            and (
                any(self._is_about(decision, each) for decision in lacking)
                or (each == self.record.current and not self.record.content)
            )
        ]

    def note_content(self, edition: Revision, content: str) -> None:
        """Takes the digest of an edition's files, and adds it where the record lacks it."""
        self.contents[edition.key], record = content, self.record

        def filled(decisions: tuple[D, ...]) -> tuple[D, ...]:
            return tuple(
                replace(x, content=content) if self._is_about(x, edition) else x for x in decisions
            )

        record = replace(record, rulings=filled(record.rulings), refusals=filled(record.refusals))
        record = replace(record, content=content) if edition == record.current else record
        if record != self.record:
            self.record = record

    def advance(self, quorum: Collection[object]) -> None:
        """Takes the plan as far as it can go."""
        while True:
            plan, offered = self.plan, self._candidates()
            skipped = self._unusable_keys() | self.unsettled
            if not plan.serving or plan.serving[-1].version not in {x.version for x in offered}:
                skipped |= self._leapt_over(plan.serving[-1].number if plan.serving else None)
            step = next_step(self._choice, offered, plan.serving, skipped)
            if step.serving != plan.serving:  # what has left may have held another back
                self.plan = replace(plan, serving=step.serving)
                continue
            if (trial := step.trial) is None or trial != plan.trial:
                self.plan, self.passed, self.score = Plan(step.serving, trial), set(), Score()
                self.crashes = 0
                if trial and self._refusal(trial):  # it has been overruled
                    self.errors.pop(trial.key, None)
                return
            has_passed = bool(quorum) and self.passed.issuperset(quorum)
            if (
                self._rollout
                and needs_rollout(trial, step.serving)
                and not self._is_promoted(trial)
                and trial != self._current()
            ):
                self.plan = Plan(step.serving, trial, plan.is_rolling or has_passed)
                return
            if not has_passed:
                self.plan = Plan(step.serving, trial)
                return
            others = [each for each in step.serving if each.version != trial.version]
            self.plan = Plan(tuple(sorted([*others, trial], key=lambda each: each.number)))

    def has_fallback(self, edition: Revision) -> bool:
        unusable = self._unusable_keys() | {edition.key}
        return bool(chosen(self._choice, (x for x in self.offered if x.key not in unusable)))

    def withdraw(self, edition: Revision) -> None:
        """One that was admitted untried, and has failed on its first use."""
        serving = tuple(each for each in self.plan.serving if each != edition)
        self.plan = replace(self.plan, serving=serving)

    def rule(self, edition: Revision, verdict: Verdict) -> None:
        earlier = self.ruling(edition)
        ruling = Ruling(
            **self._about(edition),
            against=self.plan.serving[-1].version if self.plan.serving else "",
            verdict=verdict,
            score=earlier.score if earlier else self.score,
        )
        others = [each for each in self.record.rulings if each is not earlier]
        self.record = replace(self.record, rulings=latest_of([*others, ruling]))

    def refuse(self, edition: Revision, problem: Refused) -> None:
        """Records a refusal. One for failed examples ends when any file of the project changes."""
        about, covers_version = self._about(edition), isinstance(problem, LiveModelRefused)
        if self._project and isinstance(problem, FailedExamples):
            about["project"] = self._project.files
        self._add(Refusal(**about, reason=str(problem), covers_version=covers_version))

    def overrule(self, edition: Revision) -> None:
        """Lets a refused edition be tried again, whatever its signature."""
        self._add(Refusal(**self._about(edition), reason="", is_overruled=True))

    def ruling(self, edition: Revision) -> Ruling | None:
        """Gives the rollout's verdict that holds. A rejection ends when the project changes."""
        about = (each for each in reversed(self.record.rulings) if self._is_about(each, edition))
        return next((x for x in about if x.verdict.is_promoted or self._holds(x)), None)

    def is_refused(self, edition: Revision) -> bool:
        return bool((refusal := self._refusal(edition)) and not refusal.is_overruled)

    def promotable(self) -> list[Revision]:
        """Gives the refused and rejected editions that could be the latest, the highest first."""
        refused = self._refused_keys()
        return [
            each
            for each in reversed(self.offered)
            if each.key in refused and needs_rollout(each, self.plan.serving)
        ]

    def why_nothing_serves(self, record: str) -> str:
        for edition in reversed(self.offered):
            if error := self.errors.get(edition.key):
                return error
            if error := self.error(edition):
                return f"{error}; upload another, or remove {record} to forget that"
        versions = ", ".join(each.version for each in self.offered[-20:])
        return f"{self.name} has none of the versions that are asked for, only {versions}"

    def error(self, edition: Revision) -> str | None:
        if self._is_rejected(edition) and (ruling := self.ruling(edition)):
            return f"version {edition.version} was rejected: {ruling.verdict.reason}"
        refusal = self._refusal(edition)
        return self.errors.get(edition.key) or (refusal and refusal.reason) or None

    def states(self) -> list[tuple[str, str, str | None]]:
        """Each version that serves or was meant to, its state, and its error."""
        plan, found = self.plan, {}
        wanted = {each.key for each in chosen(self._choice, self.offered)}
        state: str
        for edition in self.offered:
            if edition == plan.trial:
                state = self._rollout.mode if self._rollout and plan.is_rolling else "loading"
            elif edition.key in self.errors or self.is_refused(edition):
                state = "failed"
            elif self._is_rejected(edition):
                state = "rejected"
            elif edition.key in wanted:
                state = "waiting"
            else:
                continue
            found[edition.number] = edition.version, state, self.error(edition)
        for edition in plan.serving:
            error = found[edition.number][2] if edition.number in found else None
            state = "failed" if edition.key in self.errors.keys() - self.proven else "serving"
            found[edition.number] = edition.version, state, error
        return [found[number] for number in sorted(found)]

    def status(self, *, for_callers: bool = True) -> dict[str, object]:
        """They are not to see the server's paths."""
        shown = _for_callers if for_callers else str
        versions = [
            {"version": version, "state": state, "error": error and shown(error)}
            for version, state, error in self.states()
        ]
        return {
            "name": self.name,
            "versions": versions,
            "labels": dict(self._choice.labels),
            "rollout": self._rollout_status(),
        }

    def _rollout_status(self) -> dict[str, object] | None:
        plan, rulings = self.plan, self.record.rulings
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

    def _leapt_over(self, below: int | None) -> set[str]:
        unusable = self._unusable_keys()
        return leapt_over(
            [x for x in self.offered if x.key not in unusable], self.record.former, below
        )

    def _is_promoted(self, edition: Revision) -> bool:
        return bool((ruling := self.ruling(edition)) and ruling.verdict.is_promoted)

    def _is_rejected(self, edition: Revision) -> bool:
        return bool((ruling := self.ruling(edition)) and not ruling.verdict.is_promoted)

    def _refusal(self, edition: Revision) -> Refusal | None:
        about = (each for each in reversed(self.record.refusals) if self._is_about(each, edition))
        return next(filter(self._holds, about), None)

    def _add(self, refusal: Refusal) -> None:
        self.record = replace(self.record, refusals=latest_of([*self.record.refusals, refusal]))

    def _decisions(self) -> list[Decision]:
        return [*self.record.rulings, *self.record.refusals]

    def _about(self, edition: Revision) -> dict[str, Any]:
        """Gives the fields that every decision about the edition has."""
        return {
            "key": edition.key,
            "version": edition.version,
            "content": self.contents.get(edition.key, ""),
            "project": self._project.code if self._project else "",
        }

    def _is_about(self, decision: Decision, edition: Revision) -> bool:
        if decision.version != edition.version:
            return False
        if decision.content:
            return decision.key == edition.key or decision.content == self.contents.get(edition.key)
        return decision.key in (edition.key, edition.key_by_tags)

    def _holds(self, decision: Decision) -> bool:
        if decision.is_lifted:
            return False
        project = self._project
        return project is None or decision.project in ("", project.code, project.files)

    def _current(self) -> Revision | None:
        """Gives the record's current edition, or the one in storage that has the same files."""
        if (current := self.record.current) is None:
            return None
        noted = Decision(key=current.key, version=current.version, content=self.record.content)
        return next((each for each in self.offered if self._is_about(noted, each)), current)

    def _candidates(self) -> Editions:
        """Gives what is offered, less the versions whose very model has failed new examples."""
        return tuple(
            each
            for each in self.offered
            if not ((refusal := self._refusal(each)) and refusal.covers_version)
        )

    def _refused_keys(self) -> set[str]:
        """Gives the keys of the editions that the record says are refused or rejected."""
        if not self._decisions():
            return set()
        covered = {each.version for each in set(self.offered) - set(self._candidates())}
        return {
            each.key
            for each in filter(None, [*self.offered, self.record.current])
            if each.version in covered or self.is_refused(each) or self._is_rejected(each)
        }

    def _unusable_keys(self) -> set[str]:
        """Gives the keys of the editions that are refused, broken or cannot be fetched now."""
        return self.failed | self.postponed | self._refused_keys()


def _for_callers(error: str) -> str:
    """Of a traceback, only what was raised."""
    raised = _RAISED.match(error)
    return one_line(f"{redact(error)} {redact(raised[1]) if raised else ''}")
