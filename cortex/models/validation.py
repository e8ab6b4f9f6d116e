"""Validates revisions in a worker: loads each, checks its signature, warms it and runs examples."""

import filecmp
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterable
from concurrent import futures
from contextlib import suppress
from functools import partial
from itertools import chain, pairwise
from queue import SimpleQueue

from cortex.config.predictor_spec import ModelsSpec
from cortex.config.spec import ApiSpec
from cortex.lib.errors import (
    HTTPError,
    Inconclusive,
    LiveModelRefused,
    ModelError,
    ObjectChanged,
    Refused,
    StartError,
    TemporaryError,
)
from cortex.lib.log import logger
from cortex.lib.tensor.signature import Signature, example_request
from cortex.lib.threads import ThreadPool
from cortex.lib.wording import quote
from cortex.models.cache import ModelCache, Withdrawn
from cortex.models.context import ModelContext
from cortex.models.controller_pool import ControllerClient
from cortex.models.gate import Gate, breaking_changes, read_own_examples
from cortex.models.routing import VersionTable
from cortex.models.state import Baseline
from cortex.models.version import ModelVersion, Revision

TRIAL_SECONDS = 60.0  # A trial that takes longer, or hangs, no longer holds up the next.
_MAX_CHANGES = 10  # to one model's files during a start
_MAX_LISTED = 5  # breaking changes in an error


class Validator:
    """Validates the revisions that a worker starts with, and then each trial, and reports on them.

    With `is_thorough`, as for `cortex check`, nothing is left until its first use.
    """

    def __init__(
        self,
        spec: ApiSpec,
        models: ModelsSpec,
        cache: ModelCache,
        controller: ControllerClient,
        *,
        is_thorough: bool,
        is_job: bool,
    ) -> None:
        self.trials: SimpleQueue[tuple[VersionTable, Revision]] = SimpleQueue()
        self._spec = spec
        self._models = models
        self._cache = cache
        self._controller = controller
        self._is_thorough = is_thorough
        # With a cache, the signature check waits for a model's first use. A job cannot allow that:
        # it fixes its versions at its start, so none of them may be refused later.
        self._checks_on_first_use = models.caching and not (is_thorough or is_job)
        self._gate: Gate | None = None
        self._in_examples: set[str] = set()  # the models that the project's examples use
        # These four are for the start.
        self._passed: set[Revision] = set()  # until `confirm_start` reports them
        self._problems: dict[str, StartError] = {}  # by message
        self._fallbacks: list[Revision] = []  # kept in the cache, to replace revisions that fail
        self._changes = Counter[str]()  # how often each model's files have changed

    # The start. A revision that fails is replaced in the plan, and so `serving()` changes.

    def fetch_all(self, serving: Callable[[], list[Revision]]) -> None:
        """Check the names of each revision's files and, with no cache, fetch them."""

        def fetch(revision: Revision) -> None:
            self._cache.loader.check(revision)
            if not self._models.caching:
                self._cache.fetch(revision)

        while not self._all_pass(serving(), fetch):
            pass

    def validate_all(
        self,
        serving: Callable[[], list[Revision]],
        is_eager: Callable[[Revision], bool],
        build: Callable[[], Gate | None],
    ) -> None:
        """Load the eager revisions, build the predictor, and validate what must not wait.

        After a failure it starts again, since the predictor may have kept part of that revision.
        """
        while True:
            revisions = serving()
            eager = [each for each in revisions if is_eager(each) and not self._models.caching]
            if not self._all_pass(eager, self._load):
                continue
            self._gate = gate = build()
            if gate and gate.examples:
                single = {each.model for each in revisions if gate.has_single_model}
                self._in_examples = single or gate.check_project()
            if serving() != revisions:
                continue
            baselines = self._baselines(revisions)
            due = [
                each
                for each in revisions
                if self._is_thorough
                or (each in baselines and not self._checks_on_first_use)
                or (gate and self._has_examples(each))
            ]
            has_passed = self._all_pass(due, partial(self._validate_at_start, baselines))
            if has_passed and serving() == revisions:
                break
        awaiting = {x for x, baseline in baselines.items() if baseline.earlier}
        self._passed = {*eager, *due} - (awaiting if self._checks_on_first_use else set())

    def confirm_start(self) -> None:
        """Report the revisions that have passed. From now on, no other worker may refuse them."""
        for revision in self._passed:
            self._controller.report(revision, None)
        self._problems.clear()
        self._cache.unwant(self._fallbacks)
        self._fallbacks.clear()

    def earlier_than(self, revision: Revision) -> Generator[Revision]:
        """Yield what could serve in a revision's place, newest first. Each may load meanwhile."""
        served = self._controller.baselines([revision]).get(revision, Baseline()).served
        is_overwritten = served and served.version == revision.version
        earlier = served if is_overwritten else self._controller.previous(revision)
        while earlier:
            self._cache.want([earlier])
            try:
                yield earlier
            finally:
                self._cache.unwant([earlier])
            earlier = self._controller.previous(earlier)

    def _validate_at_start(self, baselines: dict[Revision, Baseline], revision: Revision) -> None:
        baseline = baselines.get(revision, Baseline())
        fallback = () if self._checks_on_first_use else baseline.earlier[:1]
        self._cache.want(fallback)  # It takes over if the revision fails, so it stays loaded.
        self._fallbacks += fallback
        if fallback:
            self._check_signature(revision, baseline)
        self._validate(revision, baseline.served, None, warm=self._is_thorough)
        self._cache.unwant(self._fallbacks.pop() for _ in fallback)

    def _all_pass(self, revisions: Iterable[Revision], step: Callable[[Revision], object]) -> bool:
        """Run a step on each revision, and report those that fail. Raises StartError if fatal."""
        all_pass = True
        for revision in revisions:
            try:
                step(revision)
            except Withdrawn:
                all_pass = False
            except Inconclusive:
                raise
            except StartError as problem:
                all_pass = False
                self.report_at_start(revision, problem)
        return all_pass

    def report_at_start(self, revision: Revision, problem: StartError) -> None:
        """Have the controller replace a failed revision. Raises StartError if it cannot."""
        self._problems[str(problem)] = problem
        self._changes[revision.model] += isinstance(problem, ObjectChanged)
        if self._changes[revision.model] >= _MAX_CHANGES:
            raise ModelError(
                f"{problem}, and the model has changed {_MAX_CHANGES} times during this start; "
                "keep files that are being written out of its folder"
            )
        try:
            is_replaced = self._controller.report(revision, problem)
        except ModelError as fatal:  # Raise the original, whose type decides the exit status.
            raise self._problems.get(str(fatal), fatal) from None
        if not is_replaced:
            raise problem

    # While serving.

    def check_first_use(self, revision: Revision, context: ModelContext) -> None:
        """Make the signature check that a start with a cache has left out. Raises StartError."""
        if baseline := self._deferred_baseline(revision):
            context.release()  # The two versions may need the room.
            self._check_signature(revision, baseline)
            self._controller.report(revision, None)

    def run_trials(self) -> None:
        """Validate each trial as it comes, for ever. One runs at a time, to bound memory."""
        self._controller.ready()
        # One thread runs them all, as glibc keeps freed memory apart for each thread.
        thread = ThreadPool("cortex-trial", 1)
        while True:
            table, revision = self.trials.get()
            if table.plan.trial == revision:
                trial = thread.submit(partial(self._run_trial, table, revision))
                if futures.wait([trial], TRIAL_SECONDS).not_done:
                    thread.close()
                    thread = ThreadPool("cortex-trial", 1)

    def _run_trial(self, table: VersionTable, revision: Revision) -> None:
        """Validate a trial, and tell the controller the outcome, whatever it is."""
        try:
            if self._validate_trial(revision, table.plan.serving):
                table.pass_trial(revision)
                self._controller.report(revision, None)
            else:
                self._controller.skip_trial(revision)
        except Withdrawn:
            self._controller.skip_trial(revision)
        except StartError as problem:
            self._controller.report(revision, problem)
        except BaseException as error:  # With no report, the controller would wait for ever.
            self._controller.report(revision, ModelError(f"it could not be tried: {error!a}"))

    def _validate_trial(self, revision: Revision, serving: tuple[Revision, ...]) -> bool:
        """Validate a trial, or return False if it may wait for its first use."""
        # It replaces the files that serve under its number, or else a lower latest version.
        replaced = next((each for each in serving if each.version == revision.version), None)
        if not replaced and serving and serving[-1].number < revision.number:
            replaced = serving[-1]
        if not self._models.caching:
            self._cache.fetch(revision)  # before `begin_trial`, so a crash meanwhile is not blamed
        elif not (
            any(each.key in self._cache.signatures for each in serving)  # The model is in use.
            or (replaced and self._cache.loader.has_signatures)
            or self._has_examples(revision)
            or self._spec.callers
            or self._spec.rollout
            or self._controller.is_pinned(revision)
        ):
            return False
        # With a cache, the version that it replaces may itself have had no signature check.
        baseline = self._deferred_baseline(revision)
        old_signature = None
        if replaced and not baseline and self._compares_signatures:
            old_signature = self._signature(replaced)
        self._controller.begin_trial(revision)
        if baseline:
            self._check_signature(revision, baseline)
        self._validate(revision, replaced, old_signature, warm=True)
        return True

    # The checks that follow a load.

    def _has_examples(self, revision: Revision) -> bool:
        return revision.examples is not None or revision.model in self._in_examples

    def _validate(
        self,
        revision: Revision,
        replaced: Revision | None,
        old_signature: Signature | None,
        *,
        warm: bool,
    ) -> None:
        """Load a revision, and check it against its own examples and the project's.

        Its signature is compared with any `old_signature`, which is that of `replaced`. One lease
        covers that and the warm-up, so a full cache cannot evict the version between them.
        """
        context = ModelContext(is_live=False)
        try:
            version = self._acquire(revision, context)
            if replaced and old_signature and version.loaded:
                self._refuse_breaks(replaced, old_signature, revision, version.loaded.signature)
            if warm:
                _warm(version)
            folder, count = version.folder, 0
            del version  # or the version would stay in memory if an example evicted it
            if self._gate:
                examples = read_own_examples(revision, folder)
                context.end()  # An example may need the room for another model.
                count = self._gate.check(revision, examples)
        except Refused as problem:
            if replaced and self._differs_only_in_examples(replaced, revision):
                raise LiveModelRefused(str(problem)) from None
            raise
        finally:
            context.end()
        title = f"version {revision.version} of {quote(self._spec.public_name(revision.model))}"
        if count:
            logger.info("%d of %d examples have passed on %s", count, count, title)
        elif self._is_thorough and not self._spec.callers:
            logger.warning("%s has no examples, so its answers are not checked", title)

    def _differs_only_in_examples(self, old: Revision, new: Revision) -> bool:
        """Return whether `new` is the same model as `old`, with new or changed examples."""
        if old.version != new.version or new.examples is None:
            return False
        model = [name for name in old.names if name != old.examples]
        return self._are_same(old, new, model) and not self._are_same(old, new, [new.examples])

    def _are_same(self, old: Revision, new: Revision, names: Collection[str]) -> bool:
        """Return whether these files are the same in both, by their copies or else as listed."""
        one, other = (self._cache.downloads.find(each.artifact) for each in (old, new))
        if one and other:
            same = filecmp.cmpfiles(one / old.prefix, other / new.prefix, names, shallow=False)[0]
            return len(same) == len(names)
        listed = set(old.artifact.entries) & set(new.artifact.entries)
        return {entry.name for entry in listed}.issuperset(names)

    # Signatures.

    @property
    def _compares_signatures(self) -> bool:
        return self._cache.loader.has_signatures and not self._models.allow_signature_change

    def _baselines(self, revisions: list[Revision]) -> dict[Revision, Baseline]:
        """Return the baselines of the new revisions, with only the signatures that count."""
        baselines = {}
        for revision, found in self._controller.baselines(revisions).items():
            earlier, listed = found.earlier, self._models.of(revision.model).choice.listed
            if not self._compares_signatures:
                earlier = ()
            elif listed and not self._is_thorough:  # The owner has ruled the others out.
                earlier = tuple(each for each in earlier if each.version in listed)
            if earlier or found.served:
                baselines[revision] = Baseline(found.served, earlier)
        return baselines

    def _deferred_baseline(self, revision: Revision) -> Baseline | None:
        """Return what to compare a revision with, if the start has left that for later."""
        baseline = self._baselines([revision]).get(revision) if self._checks_on_first_use else None
        return baseline if baseline and baseline.earlier else None

    def _check_signature(self, new: Revision, baseline: Baseline) -> None:
        """Compare a revision with the last earlier one that loads. Raises Refused."""
        if (signature := self._load(new)) is None:
            return
        earlier = ((x, found) for x in baseline.earlier if (found := self._signature(x)))
        old, old_signature = next(earlier, (new, signature))  # With none, nothing can break.
        if not baseline.served and self._breaks(old_signature, signature):
            # With no record of what has served, it passes if it undoes an earlier version's break.
            for above, below in pairwise(chain([old_signature], (x for _, x in earlier))):
                if self._breaks(below, above) and not self._breaks(below, signature):
                    return
        self._refuse_breaks(old, old_signature, new, signature)

    def _refuse_breaks(
        self, old: Revision, old_signature: Signature, new: Revision, new_signature: Signature
    ) -> None:
        """Raise Refused if `new` would break the callers of `old`, and nothing allows that."""
        if not (changes := self._breaks(old_signature, new_signature)):
            return
        problem = (
            f"version {new.version} would break the callers of version {old.version}: "
            f"{'; '.join(changes[:_MAX_LISTED])}"
        )
        if (reason := self._controller.why_signature_may_change(new)) is None:
            raise Refused(
                f"{problem}. If they are ready for that, set "
                "predictor.models.allow_signature_change, or promote the version"
            )
        logger.warning("%s. That is allowed, as %s", problem, reason)

    def _breaks(self, old: Signature, new: Signature) -> list[str]:
        by_position = self._cache.loader.outputs_by_position
        return list(breaking_changes(old, new, outputs_by_position=by_position))

    def _signature(self, revision: Revision) -> Signature | None:
        """Return an earlier revision's signature, or None if it does not load."""
        self._cache.want([revision])
        try:
            if revision.key not in self._cache.signatures:
                self._load(revision)
            return self._cache.signatures.get(revision.key)
        except TemporaryError:  # An outage must not let a version in.
            raise
        except ObjectChanged:
            new = revision.with_new_ctimes()
            return None if new == revision else self._signature(new)
        except StartError:
            return None
        finally:
            self._cache.unwant([revision])

    def _load(self, revision: Revision) -> Signature | None:
        """Load a revision as the first to be evicted, and return its signature if it has one."""
        version = self._acquire(revision, ModelContext(is_live=False))
        version.used_at = 0
        return version.loaded.signature if version.loaded else None

    def _acquire(self, revision: Revision, context: ModelContext) -> ModelVersion:
        try:
            return self._cache.acquire(revision, context)
        except HTTPError as error:
            raise Inconclusive(error.message) from None


def _warm(version: ModelVersion) -> None:
    """Make a model's first run, which is slow. It may fail, as the input is made up."""
    model = version.loaded
    if model and (request := model.example or example_request(model.signature.inputs)):
        with suppress(Exception):
            model.run(model.binder.bind(request).values)
