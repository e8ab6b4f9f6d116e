"""All that the keeper knows of one model. It does no input or output, and has no lock."""

import re
from collections.abc import Collection

from msgspec.structs import replace

from cortex.lib.lifecycle.policy import (
    Editions,
    chosen,
    first_step,
    leapt_over,
    needs_rollout,
    next_step,
)
from cortex.lib.lifecycle.protocol import Plan
from cortex.lib.lifecycle.records import MAX_RULINGS, Record, Ruling
from cortex.lib.lifecycle.verdict import Score, Verdict
from cortex.lib.model.edition import Edition
from cortex.lib.spec.api_spec import Choice, RolloutSpec
from cortex.lib.wording import discreet, one_line

_RAISED = re.compile(r'(?s).*\n  File "[^\n]*(?:\n [^\n]*)*\n(\S[^\n]*)')


class Track:
    def __init__(
        self, name: str, choice: Choice, rollout: RolloutSpec | None, record: Record
    ) -> None:
        self.name = name  # as reports give it
        self.record = record
        self.plan = Plan()
        self.offered: Editions = ()
        self.unsettled: set[str] = set()  # keys on which the last two listings differ
        self.errors: dict[str, str] = {}  # by key
        self.failed: set[str] = set()  # not tried again until their files change
        self.postponed: set[str] = set()  # until the next poll
        self.proven: set[str] = set()  # some worker has loaded them
        self.passed: set[object] = set()  # the workers that have passed the trial
        self.score = Score()
        self.crashes = 0  # of workers, during the rollout
        self._leaving: set[Edition] = set()
        self._choice = choice
        self._rollout = rollout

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
        self.failed &= keys
        self.proven &= keys

    def start(self) -> None:
        """For when no worker could hold a trial. Those that start will prove these themselves."""
        resumed, barred = self.record.current, self._unfit()
        if resumed and resumed.version not in {each.version for each in self.offered}:
            barred |= self._leapt_over(resumed.number)
        self.plan = Plan(first_step(self._choice, self.offered, barred, resumed))

    def note_current(self) -> None:
        latest, record = self.plan.serving[-1], self.record
        if latest != record.current:
            former = [*(each for each in record.former if each != latest.version), latest.version]
            self.record = replace(record, current=latest, former=tuple(former[-MAX_RULINGS:]))

    def advance(self, quorum: Collection[object]) -> None:
        """Takes the plan as far as it can go."""
        while True:
            plan = self.plan
            barred = self._unfit() | self.unsettled
            if not plan.serving or plan.serving[-1].version not in {
                x.version for x in self.offered
            }:
                barred |= self._leapt_over(plan.serving[-1].number if plan.serving else None)
            step = next_step(self._choice, self.offered, plan.serving, barred)
            if step.serving != plan.serving:  # what has left may have held another back
                self.plan = replace(plan, serving=step.serving)
                continue
            if (trial := step.trial) is None or trial != plan.trial:
                self.plan, self.passed, self.score = Plan(step.serving, trial), set(), Score()
                self.crashes = 0
                return
            has_passed = bool(quorum) and self.passed.issuperset(quorum)
            if (
                self._rollout
                and needs_rollout(trial, step.serving)
                and not self._is_promoted(trial)
            ):
                self.plan = Plan(step.serving, trial, plan.is_rolling or has_passed)
                return
            if not has_passed:
                self.plan = Plan(step.serving, trial)
                return
            others = [each for each in step.serving if each.version != trial.version]
            self.plan = Plan(tuple(sorted([*others, trial], key=lambda each: each.number)))

    def has_fallback(self, edition: Edition) -> bool:
        unfit = self._unfit() | {edition.key}
        return bool(chosen(self._choice, (x for x in self.offered if x.key not in unfit)))

    def withdraw(self, edition: Edition) -> None:
        """One that was admitted untried, and has failed on its first use."""
        serving = tuple(each for each in self.plan.serving if each != edition)
        self.plan = replace(self.plan, serving=serving)

    def rule(self, edition: Edition, verdict: Verdict) -> None:
        earlier = self.ruling(edition)
        against = self.plan.serving[-1].version if self.plan.serving else ""
        score = earlier.score if earlier else self.score
        others = [each for each in self.record.rulings if each is not earlier]
        rulings = [*others, Ruling(edition.key, edition.version, against, verdict, score)]
        self.record = replace(self.record, rulings=tuple(rulings[-MAX_RULINGS:]))

    def ruling(self, edition: Edition) -> Ruling | None:
        return next((each for each in self.record.rulings if each.key == edition.key), None)

    def last_rejected(self) -> Edition | None:
        """If it is still there, and newer than what serves."""
        rejected = (x for x in reversed(self.offered) if x.key in self._rejected())
        return next((x for x in rejected if needs_rollout(x, self.plan.serving)), None)

    def why_nothing_serves(self, record: str) -> str:
        for edition in reversed(self.offered):
            if edition.key in self._rejected():
                return f"{self._error(edition)}; upload another, or remove {record} to forget that"
            if error := self._error(edition):
                return error
        versions = ", ".join(each.version for each in self.offered[-20:])
        return f"{self.name} has none of the versions that are asked for, only {versions}"

    def states(self) -> list[tuple[str, str, str | None]]:
        """Each version that serves or was meant to, its state, and its error."""
        plan, found = self.plan, {}
        wanted = {each.key for each in chosen(self._choice, self.offered)}
        state: str
        for edition in self.offered:
            if edition == plan.trial:
                state = self._rollout.mode if self._rollout and plan.is_rolling else "loading"
            elif edition.key in self.errors:
                state = "failed"
            elif edition.key in self._rejected():
                state = "rejected"
            elif edition.key in wanted:
                state = "waiting"
            else:
                continue
            found[edition.number] = edition.version, state, self._error(edition)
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

    def _error(self, edition: Edition) -> str | None:
        if edition.key in self._rejected() and (ruling := self.ruling(edition)):
            return f"version {edition.version} was rejected: {ruling.verdict.reason}"
        return self.errors.get(edition.key)

    def _leapt_over(self, below: int | None) -> set[str]:
        unfit = self._unfit()
        return leapt_over(
            [x for x in self.offered if x.key not in unfit], self.record.former, below
        )

    def _is_promoted(self, edition: Edition) -> bool:
        return bool((ruling := self.ruling(edition)) and ruling.verdict.is_promoted)

    def _rejected(self) -> set[str]:
        return {each.key for each in self.record.rulings if not each.verdict.is_promoted}

    def _unfit(self) -> set[str]:
        return self.failed | self.postponed | self._rejected()


def _for_callers(error: str) -> str:
    """Of a traceback, only what was raised."""
    raised = _RAISED.match(error)
    return one_line(f"{discreet(error)} {discreet(raised[1]) if raised else ''}")
