"""Loads, warms and gates versions: those that a worker starts with, and each new one."""

import filecmp
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from concurrent import futures
from contextlib import suppress
from functools import partial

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
from cortex.models.cache import Withdrawn
from cortex.models.context import ModelContext
from cortex.models.follower import Follower
from cortex.models.gate import Gate, breaks, own_examples
from cortex.models.protocol import Baseline
from cortex.models.version import Holder, ModelVersion, Revision

TURN_SECONDS = 60.0  # a trial that takes longer, or hangs, no longer holds up the next
_MAX_CHANGES = 10  # of one model's files, during a start
_MAX_BREAKS = 5  # that an error lists


class Validator:
    """With `is_thorough`, as for `cortex check`, nothing is left until its first use."""

    def __init__(
        self,
        spec: ApiSpec,
        models: ModelsSpec,
        follower: Follower,
        *,
        is_thorough: bool,
        is_job: bool,
    ) -> None:
        self.outputs_by_place = False
        self._spec = spec
        self._models = models
        self._follower = follower
        self._shelf, self._steward = follower.shelf, follower.steward
        self._is_thorough = is_thorough
        # A job fixes its versions at its start, so none of them may be refused later.
        self._compares_late = models.caching and not (is_thorough or is_job)
        self._gate: Gate | None = None
        self._in_examples: set[str] = set()  # the models that the project's examples use
        self._problems: dict[str, StartError] = {}  # of the start, by their text
        self._fallbacks: list[Revision] = []  # held for versions that have failed at the start
        self._changes = Counter[str]()  # by model

    def fetch(self, check: Callable[[Revision], None]) -> None:
        """Before user code is imported, which could upset a download. Raises StartError."""

        def fetch(edition: Revision) -> None:
            check(edition)
            if not self._models.caching:
                self._shelf.fetch(edition)

        while not self._all_pass(self._follower.serving(), fetch):
            pass

    def start(self, is_eager: Callable[[Revision], bool], build: Callable[[], Gate | None]) -> None:
        """A version that fails gives way to the one before it. Raises StartError.

        `build` is then called again, as the predictor may have kept something of that version.
        """
        while True:
            serving = self._follower.serving()
            eager = [x for x in serving if is_eager(x) and not self._models.caching]
            if not self._all_pass(eager, self._load):
                continue
            self._gate = gate = build()
            if gate and gate.project:
                lone = {each.model for each in serving if gate.is_lone}
                self._in_examples = lone or gate.models_used()
            if self._follower.serving() != serving:
                continue
            baselines = self._baselines()
            late = {x for x, found in baselines.items() if self._compares_late and found.earlier}
            due = [
                each
                for each in serving
                if self._is_thorough
                or (each in baselines and not self._compares_late)
                or (gate and self._has_examples(each))
            ]
            is_proven = self._all_pass(due, partial(self._prove_first, baselines))
            if is_proven and self._follower.serving() == serving:
                break
        for edition in {*eager, *due} - late:
            self._steward.report(edition, None)
        self._problems.clear()
        self._shelf.unwant(self._fallbacks)
        self._fallbacks.clear()

    def check_first_use(self, edition: Revision, holder: Holder) -> None:
        """Makes the signature check that a start with a cache leaves out. Raises StartError."""
        is_trial = edition == self._follower.plan(edition.model).trial  # a canary has had it
        if not is_trial and (baseline := self._late_baseline(edition)):
            holder.let_go()  # the two versions may need the room
            self._compare(edition, baseline)
            self._steward.report(edition, None)

    def follow(self) -> None:
        """Tries new versions as they come, for ever: one at a time, to bound the memory."""
        self._steward.ready()
        # It is always the same thread, as glibc keeps freed memory apart for each.
        thread = ThreadPool("cortex-trial", 1)
        while True:
            edition = self._follower.trials.get()
            if self._follower.plan(edition.model).trial == edition:
                trial = thread.submit(partial(self._report_on, edition))
                if futures.wait([trial], TURN_SECONDS).not_done:
                    thread.close()
                    thread = ThreadPool("cortex-trial", 1)

    def _report_on(self, edition: Revision) -> None:
        try:
            self._try(edition)
        except Withdrawn:
            self._steward.waive(edition)
        except StartError as problem:
            self._steward.report(edition, problem)
        except BaseException as error:  # or the keeper would wait for ever
            self._steward.report(edition, ModelError(f"it could not be tried: {error!a}"))

    def _all_pass(self, editions: Iterable[Revision], step: Callable[[Revision], object]) -> bool:
        all_pass = True
        for edition in editions:
            try:
                step(edition)
            except Withdrawn:
                all_pass = False
            except Inconclusive:
                raise
            except StartError as problem:
                all_pass = False
                self._give_up(edition, problem)
        return all_pass

    def _give_up(self, edition: Revision, problem: StartError) -> None:
        self._problems[str(problem)] = problem
        self._changes[edition.model] += isinstance(problem, ObjectChanged)
        if self._changes[edition.model] >= _MAX_CHANGES:
            raise ModelError(
                f"{problem}, and the model has changed {_MAX_CHANGES} times during this start; "
                "keep files that are being written out of its folder"
            )
        try:
            is_replaced = self._steward.report(edition, problem)
        except ModelError as fatal:
            raise self._problems.get(str(fatal), fatal) from None
        if not is_replaced:
            raise problem

    def _has_examples(self, edition: Revision) -> bool:
        return edition.examples is not None or edition.model in self._in_examples

    def _baselines(self) -> dict[Revision, Baseline]:
        """Gives the latest versions that have yet to be compared with those before them."""
        found = {x: self._narrowed(x, each) for x, each in self._steward.baselines().items()}
        return {x: each for x, each in found.items() if each.earlier or each.served}

    def _late_baseline(self, edition: Revision) -> Baseline | None:
        """Gives what to compare the edition with, where the start has compared nothing."""
        baseline = self._steward.baseline(edition) if self._compares_late else None
        baseline = baseline and self._narrowed(edition, baseline)
        return baseline if baseline and baseline.earlier else None

    def _narrowed(self, edition: Revision, baseline: Baseline) -> Baseline:
        """Leaves out the earlier versions whose signatures do not count."""
        earlier, listed = baseline.earlier, self._models.of(edition.model).choice.listed
        if self._models.allow_signature_change or not self._shelf.opener.has_signatures:
            earlier = ()
        elif listed and not self._is_thorough:  # the owner has ruled the others out
            earlier = tuple(each for each in earlier if each.version in listed)
        return Baseline(baseline.served, earlier)

    def _prove_first(self, baselines: dict[Revision, Baseline], edition: Revision) -> None:
        baseline = baselines.get(edition, Baseline(None, ()))
        earlier = () if self._compares_late else baseline.earlier
        # Should the edition fail, the one before it takes over, so that stays loaded meanwhile.
        self._shelf.want(fallback := earlier[:1])
        self._fallbacks += fallback
        if earlier:
            self._compare(edition, baseline)
        self._prove(edition, baseline.served, self._warm if self._is_thorough else None)
        self._shelf.unwant(self._fallbacks.pop() for _ in fallback)

    def _compare(self, new: Revision, baseline: Baseline) -> None:
        """Compares it with the last version that loads, as a server passes over a broken one.

        With no record of what has served, it may also undo a break that an earlier version made.
        """
        if (signature := self._load(new)) is None:
            return
        loaded = ((x, found) for x in baseline.earlier if (found := self._signature(x)))
        if (last := next(loaded, None)) is None or not self._breaks(last[1], signature):
            return
        above = last[1]
        for _, below in () if baseline.served else loaded:
            if self._breaks(below, above) and not self._breaks(below, signature):
                return
            above = below
        self._require_fit(*last, new, signature)

    def _try(self, edition: Revision) -> None:
        serving = self._follower.plan(edition.model).serving
        same = [each for each in serving if each.version == edition.version]
        replaced = next(iter(same or [x for x in serving[-1:] if x.number < edition.number]), None)
        is_in_use = any(each.key in self._shelf.signatures for each in serving)
        is_compared = replaced is not None and self._shelf.opener.has_signatures
        has_a_claim = self._has_examples(edition) or self._spec.rollout
        if not self._models.caching:
            self._shelf.fetch(edition)  # a worker's end is no fault of the files that it downloads
        elif not (is_in_use or is_compared or has_a_claim):
            self._steward.waive(edition)
            return
        # With a cache, the version that it replaces may itself have had no signature check.
        baseline = self._late_baseline(edition)
        before = self._signature(replaced) if replaced and not baseline else None
        self._steward.trying(edition)
        if baseline:
            self._compare(edition, baseline)

        def check(version: ModelVersion) -> None:
            if replaced and before and version.loaded:
                self._require_fit(replaced, before, edition, version.loaded.signature)
            self._warm(version)

        self._prove(edition, replaced, check)
        self._follower.passed(edition)
        self._steward.report(edition, None)

    def _prove(
        self,
        edition: Revision,
        replaced: Revision | None,
        check: Callable[[ModelVersion], None] | None,
    ) -> None:
        try:
            self._examine(edition, check)
        except Refused as problem:
            if replaced and self._has_only_new_examples(replaced, edition):
                raise LiveModelRefused(str(problem)) from None
            raise

    def _examine(self, edition: Revision, check: Callable[[ModelVersion], None] | None) -> None:
        holder = ModelContext(is_live=False)
        try:
            version = self._take(edition, holder)
            if check:
                check(version)
            examples = own_examples(edition, version.folder) if self._gate else []
            del version
        finally:
            holder.end()  # an example may need the room for another model
        title = f"version {edition.version} of {quote(self._spec.shown(edition.model))}"
        if self._gate and (count := self._gate.examine(edition, examples)):
            logger.info("%d of %d examples have passed on %s", count, count, title)
        elif self._is_thorough:
            logger.warning("%s has no examples, so its answers are not checked", title)

    def _has_only_new_examples(self, old: Revision, new: Revision) -> bool:
        """Says whether `new` is the model that `old` is, with examples that `old` did not have."""
        if old.version != new.version or new.examples is None:
            return False
        model = [name for name in old.names if name != old.examples]
        return self._have_same(old, new, model) and not self._have_same(old, new, [new.examples])

    def _have_same(self, old: Revision, new: Revision, names: Collection[str]) -> bool:
        """Says whether these files are the same in both, by their copies or else as listed."""
        one, other = (self._shelf.bundles.find(each.bundle) for each in (old, new))
        if one and other:
            same, _, _ = filecmp.cmpfiles(
                one / old.prefix, other / new.prefix, names, shallow=False
            )
            return len(same) == len(names)
        listed = set(old.bundle.entries) & set(new.bundle.entries)
        return {entry.name for entry in listed}.issuperset(names)

    def _load(self, edition: Revision) -> Signature | None:
        """Loads it as the first to leave a cache, and gives its signature if it has one."""
        version = self._take(edition, ModelContext(is_live=False))
        version.used_at = 0
        return version.loaded.signature if version.loaded else None

    def _take(self, edition: Revision, holder: ModelContext) -> ModelVersion:
        try:
            return self._shelf.take(edition, holder)
        except HTTPError as error:
            raise Inconclusive(error.message) from None

    def _signature(self, edition: Revision) -> Signature | None:
        """Gives None if it does not load, or if only user code knows it."""
        self._shelf.want([edition])
        try:
            if edition.key not in self._shelf.signatures and self._shelf.opener.has_signatures:
                self._load(edition)
            return self._shelf.signatures.get(edition.key)
        except TemporaryError:  # an outage must not let a version in
            raise
        except ObjectChanged:
            renewed = edition.with_new_ctimes()
            return None if renewed == edition else self._signature(renewed)
        except StartError:
            return None
        finally:
            self._shelf.unwant([edition])

    def _breaks(self, old: Signature, new: Signature) -> list[str]:
        return breaks(old, new, outputs_by_place=self.outputs_by_place)

    def _require_fit(
        self, old: Revision, before: Signature, new: Revision, after: Signature
    ) -> None:
        if self._models.allow_signature_change or not (found := self._breaks(before, after)):
            return
        problem = (
            f"version {new.version} would break the callers of version {old.version}: "
            f"{'; '.join(found[:_MAX_BREAKS])}"
        )
        if (reason := self._steward.why_signature_may_change(new)) is None:
            raise Refused(
                f"{problem}. If they are ready for that, set "
                "predictor.models.allow_signature_change, or promote the version"
            )
        logger.warning("%s. That is allowed, as %s", problem, reason)

    def _warm(self, version: ModelVersion) -> None:
        """A first run is the slowest. It proves nothing, as the model may refuse made-up input."""
        if (model := version.loaded) and (request := example_request(model.signature.inputs)):
            with suppress(Exception):
                model.run(model.binder.bind(request).values)
