"""Routes a request for "latest", a number or a label to a loaded version of one model."""

import threading
from collections.abc import Callable

from cortex.config.predictor_spec import ModelSpec
from cortex.lib.client.settings import LATEST
from cortex.lib.errors import (
    HTTPError,
    Inconclusive,
    ModelFailure,
    StartError,
    StorageError,
    Unavailable,
    UnknownModel,
    UserCodeError,
    WouldBlock,
)
from cortex.lib.wording import listing, quote
from cortex.models.cache import ModelCache, Withdrawn
from cortex.models.context import ModelContext
from cortex.models.controller_pool import ControllerClient
from cortex.models.policy import Plan
from cortex.models.rollout import Rollout, ShadowRunner
from cortex.models.version import ModelVersion, Revision, version_number

FALLBACK_SECONDS = 10.0  # how long a request waits for the version that replaces a failed one
_MAX_ATTEMPTS = 12


class VersionTable:
    """Finds and leases the versions of one model from storage, as its newest plan has them.

    It implements `Versions`. Requests read it without a lock, as each change is one assignment.
    """

    def __init__(
        self,
        model: ModelSpec,
        shown: str,
        cache: ModelCache,
        controller: ControllerClient,
        shadow: ShadowRunner | None,
        check_first_use: Callable[[Revision, ModelContext], None],  # raises StartError
    ) -> None:
        self._name = model.name
        self._shown = shown  # its name as callers know it
        self._labels = dict(model.choice.labels)
        self._cache = cache
        self._controller = controller
        self._shadow = shadow
        self._check_first_use = check_first_use
        self._checked: set[str] = set()  # the keys that have passed `check_first_use`
        self._reported: set[str] = set()  # the keys whose load the controller has been told of
        self._changed = threading.Condition()  # guards changes to the four below
        self.plan = Plan()
        self._revisions: dict[str, Revision] = {}  # by number, label and "latest"
        self._has_passed_trial = False
        self._rollout: Rollout | None = None

    def apply(self, plan: Plan) -> None:
        """Switch to a new plan. This loads nothing, so a rollback never waits for a load."""
        revisions = {each.version: each for each in plan.serving}
        revisions |= {label: revisions[x] for label, x in self._labels.items() if x in revisions}
        with self._changed:
            before, keys = self.plan, {each.key for each in plan.serving}
            self._cache.want(plan.revisions)
            self._revisions = revisions | ({LATEST: plan.latest} if plan.latest else {})
            self._reported &= keys
            self._checked &= keys
            self._has_passed_trial &= plan.trial == before.trial
            self.plan = plan
            self._update_rollout()
            self._cache.unwant(before.revisions)
            self._changed.notify_all()

    def pass_trial(self, revision: Revision) -> None:
        """Note that a trial has passed in this worker, so that its rollout may get traffic here."""
        with self._changed:
            if self.plan.trial == revision:
                self._has_passed_trial = True
                self._update_rollout()

    def wait_for_trial(self) -> None:
        """Wait until no new version is being validated."""
        with self._changed:
            self._changed.wait_for(lambda: not self.plan.trial or self.plan.is_rolling)

    def acquire(
        self, asked: str, context: ModelContext, chosen: Revision | None = None
    ) -> ModelVersion:
        if (candidate := context.candidate) is not None and self._means_candidate(asked, candidate):
            try:
                return self._cache.acquire(candidate, context)
            except (Withdrawn, StartError) as problem:
                raise _for_caller(problem) from None
        # Each attempt after the first follows a change of plan, or a version that failed to load.
        for _ in range(_MAX_ATTEMPTS):
            revision = chosen or self._revisions.get(asked) or self._find(asked, context.may_block)
            sample = None
            rollout = self._rollout
            if rollout and context.is_live and not chosen and asked.lower() == LATEST:
                revision, sample = rollout.route()
            chosen = None
            try:
                if revision.key not in self._checked:
                    if not context.may_block:
                        raise WouldBlock
                    if revision != self.plan.trial:  # A canary has been checked in its trial.
                        self._check_first_use(revision, context)
                    self._checked.add(revision.key)
                on_load = self._report_load if context.is_live else None
                version = self._cache.acquire(revision, context, on_load)
            except Withdrawn:
                continue
            except StartError as problem:
                self._reported.discard(revision.key)
                if not self._controller.report(revision, problem):
                    raise _for_caller(problem) from None
                if not self._wait_for_fallback(revision, context):
                    break
            else:
                if sample is not None:
                    context.rollout_samples = [*(context.rollout_samples or ()), sample]
                return version
        raise Unavailable(f"the versions of {quote(self._shown)} are changing; try again")

    def resolve(self, asked: str) -> str:
        return (self._revisions.get(asked) or self._find(asked)).version

    def is_loaded(self, asked: str) -> bool:
        if not self._revisions and self.plan.trial:
            return False
        return (self._revisions.get(asked) or self._find(asked)).key in self._cache.loaded

    def latest(self) -> ModelVersion | None:
        revision = self._revisions.get(LATEST)
        return self._cache.loaded.get(revision.key) if revision else None

    def listed(self) -> list[tuple[str, int]]:
        return [(each.version, each.timestamp) for each in self.plan.serving]

    def is_available(self) -> bool:
        version = self.latest()
        return version.model.is_available() if version and version.loaded else bool(self._revisions)

    def successor(self, used: ModelVersion, error: HTTPError) -> ModelVersion | None:
        return used if used.model.recover(error) else None

    def _update_rollout(self) -> None:
        """Start, keep or end this worker's part in a rollout, as the plan says."""
        plan, old, new = self.plan, self._rollout, None
        if self._shadow and plan.trial and plan.is_rolling and self._has_passed_trial:
            if old and (old.current, old.candidate) == (plan.latest, plan.trial):
                return
            new = Rollout(plan.serving[-1], plan.trial, self._shadow)
        self._rollout = new
        if old:
            old.is_over = True

    def _normalise(self, asked: str) -> str:
        """Return the plain number for a label or a text such as " 007", or else lower case."""
        asked = asked.strip().lower()
        number = version_number(asked)
        return self._labels.get(asked, asked) if number is None else str(number)

    def _means_candidate(self, asked: str, candidate: Revision) -> bool:
        """Return whether an example that asks for this version means the candidate."""
        is_this_model = candidate.model == self._name
        return is_this_model and self._normalise(asked) in (LATEST, candidate.version)

    def _find(self, asked: str, may_block: bool = True) -> Revision:
        """Look up a version however it is spelt. If none serves yet, wait for the trial."""
        if not self._revisions and self.plan.trial:
            if not may_block:
                raise WouldBlock
            self._wait(lambda: bool(self._revisions))
        if revision := (known := self._revisions).get(self._normalise(asked)):
            return revision
        name = quote(self._shown)
        if not known:
            raise UnknownModel(f"{name} has no version that serves; see GET /models")
        raise UnknownModel(f"{name} has no version {quote(asked)}; it serves {listing(known)}")

    def _wait_for_fallback(self, failed: Revision, context: ModelContext) -> bool:
        """Wait for any trial that is to replace a revision. Return False if it takes too long."""
        if failed not in self.plan.serving or not self.plan.trial:
            return True
        context.release()  # The trial may need the room.
        return self._wait(lambda: failed not in self.plan.serving)

    def _wait(self, is_done: Callable[[], bool]) -> bool:
        """Wait until `is_done` or the trial ends. Return False if that takes too long."""
        with self._changed:
            return self._changed.wait_for(
                lambda: is_done() or not self.plan.trial, FALLBACK_SECONDS
            )

    def _report_load(self, revision: Revision) -> None:
        if revision.key not in self._reported and revision in self.plan.serving:
            self._reported.add(revision.key)
            self._controller.report(revision, None)


def _for_caller(problem: Exception) -> BaseException:
    """Return what a request raises when its version cannot be loaded."""
    if isinstance(problem, UserCodeError) and problem.__cause__:  # The predictor may catch it.
        return problem.__cause__
    if isinstance(problem, StorageError | Inconclusive | Withdrawn):
        return Unavailable("the model cannot be fetched at the moment; try again", str(problem))
    return ModelFailure(str(problem))
