"""Decides for all workers which versions serve, from what storage holds and what they report."""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec import Struct

from cortex.config.predictor_spec import ModelsSpec
from cortex.config.spec import RolloutSpec
from cortex.lib.errors import (
    Conflict,
    Inconclusive,
    ModelError,
    ObjectChanged,
    Refused,
    StartError,
    StorageError,
    TimedOut,
    Unavailable,
    UnknownModel,
)
from cortex.lib.log import logger
from cortex.lib.storage import urls
from cortex.lib.storage.cache import DownloadCache, digest
from cortex.lib.wording import quote, redact, suggest
from cortex.models.discovery import Listing, Poller, SearchOptions
from cortex.models.policy import ApplyPlans, Plan, Revisions, Score, Verdict, judge
from cortex.models.project_digest import ProjectDigest
from cortex.models.record_sync import RecordSync
from cortex.models.records import (
    ModelHistory,
    ModelRecord,
    RecordStore,
    merge_records,
)
from cortex.models.state import ModelState
from cortex.models.version import Revision

_CRASHES_THAT_REJECT = 2  # during a rollout. A single crash may have any cause
PIN_SECONDS = 100.0  # how long the administrator waits for a version to load


class ControllerConfig(Struct, frozen=True):
    """Tells a controller about its API. Workers send it, as only they load the project."""

    models: ModelsSpec
    single_name: str | None  # what callers call the model, if the API has a single one
    rollout: RolloutSpec | None
    cache_dir: Path
    search: SearchOptions
    records_dir: str | None  # None: records are neither read nor written
    backup_name: str | None  # see `RecordStore`
    project: ProjectDigest | None  # see `ModelHistory`
    variables: tuple[tuple[str, str], ...]  # the project's environment, for storage libraries


class VersionController:
    """Sends plans to one generation of workers, and changes them as storage and trials dictate.

    Any thread may call it. A worker is identified by the function that applies its plans.
    """

    def __init__(
        self,
        config: ControllerConfig,
        events: Counter[tuple[str, str]],
        inherited: Mapping[str, ModelRecord],
    ) -> None:
        """`inherited` are the records of the generation that a reload is replacing."""
        downloads = DownloadCache(config.cache_dir)
        self.has_served = False
        self._config = config
        self._events = events  # counts for the metrics, by model and kind of event
        self._inherited = inherited
        self._starting = threading.Lock()  # guards the first listing
        self._pinning = threading.Lock()  # allows one change of a pin at a time
        # It guards all below, and is notified of each change. Nothing blocks while it is held.
        self.lock = threading.Condition()
        self.models: dict[str, ModelState] = {}
        self.workers: set[ApplyPlans] = set()  # all that get plans
        self.ready: set[ApplyPlans] = set()  # all that must pass a trial; empty during a start
        folder, stores = config.records_dir, downloads.stores
        copies = str(config.cache_dir / "pins" / digest(folder))
        self._records = RecordSync(
            RecordStore(stores, folder, config.models, config.backup_name),
            RecordStore(stores, copies, config.models, None)
            if urls.is_remote(folder or "")
            else None,
            self.models,
            self.lock,
            self._on_merged,
            has_rollout=config.rollout is not None,
        )
        self.poller = Poller(
            config.models, downloads, config.search, self._on_listing, self._records.follow_replicas
        )

    def add_worker(self, worker: ApplyPlans) -> None:
        """Send a worker the plans, listing storage first if need be. Raises StartError."""
        with self._starting:
            if not self.poller.has_started:
                self._records.load()
                self.poller.start()
        with self.lock:
            self.workers.add(worker)
            worker({name: model.plan for name, model in self.models.items()})
            self._require_models()

    def set_ready(self, worker: ApplyPlans) -> None:
        """Make every later trial wait until this worker has passed it."""
        with self.lock:
            if self._config.rollout and not self.ready:
                for model in self.models.values():
                    _warn_of_skipped_rollout(model)
            self.ready.add(worker)
            self.has_served = True
            self._records.is_active = self._config.records_dir is not None
            self._advance(self.models)
        self._records.save()
        self._records.follow_replicas()  # A pin may have come while the worker was loading.

    def set_draining(self, worker: ApplyPlans) -> None:
        """Stop trials waiting for this worker. It still gets the plans."""
        with self.lock:
            self.ready.discard(worker)
            self._advance(self.models)

    def remove_worker(self, worker: ApplyPlans, crash: str | None, trial: Revision | None) -> None:
        """Forget a worker. If it crashed, blame the `trial` that it was in, and any rollout."""
        with self.lock:
            self.workers.discard(worker)
            if crash and trial:
                self._fail(trial, Refused(f"while it was being tried, the worker {crash}"))
            for model in self.models.values() if crash else ():
                model.crashes += model.plan.is_rolling
                if model.plan.trial and model.crashes == _CRASHES_THAT_REJECT:
                    reason = f"two workers ended during its rollout; the second {crash}"
                    self._end_rollout(model.plan.trial, Verdict(False, reason))
            self.set_draining(worker)
        if crash:  # The supervisor's main thread must not wait for storage.
            self._records.save_in_background()

    def report(
        self, worker: ApplyPlans, revision: Revision, problem: StartError | None, is_trial: bool
    ) -> bool:
        """Take a worker's result for a revision, and return whether the revision is being replaced.

        Raises StartError if that leaves a start with nothing to serve.
        """
        if isinstance(problem, ObjectChanged):  # Its files are no longer those that were listed.
            if not self.ready:
                self.poller.poll(is_confirmed=True)
            if self.ready and self._retry_with_new_ctimes(revision):
                return True
        is_replaced = False
        with self.lock:
            if problem is not None:
                is_replaced = self._fail(revision, problem)
                self._require_models()
            elif revision.model in self.models:
                with self._changing(revision.model) as model:
                    # An error stays if the revision has failed in another worker.
                    if revision.key not in model.failed | model.postponed:
                        model.errors.pop(revision.key, None)
                    model.validated.add(revision.key)
                    if model.plan.trial == revision:
                        model.passed.add(worker)
        if is_trial:
            self._records.save()
        elif self.ready:  # A request must not wait for storage.
            self._records.save_in_background()
        return is_replaced

    def skip_trial(self, worker: ApplyPlans, revision: Revision) -> None:
        """Let a trial go on without this worker, which has not loaded it."""
        with self.lock:
            if (model := self.models.get(revision.model)) and model.plan.trial == revision:
                with self._changing(revision.model):
                    model.passed.add(worker)

    def add_score(self, revision: Revision, score: Score, can_compare: bool) -> None:
        """Add a worker's measurements to a rollout, and end it if they are enough."""
        with self.lock:
            model, rollout = self.models.get(revision.model), self._config.rollout
            if model and rollout and model.plan.is_rolling and model.plan.trial == revision:
                model.score.add(score)
                if rollout.automatic and (verdict := judge(rollout, model.score, can_compare)):
                    self._end_rollout(revision, verdict)
        self._records.save()

    def decide(self, name: str, promote: bool) -> dict[str, Any]:
        """End a model's rollout, or else let in its highest version that is kept out.

        Returns the model's entry in `GET /models`. Raises HTTPError.
        """
        with self.lock:
            model = self.models[self._key_of(name)]
            revision = model.plan.trial if model.plan.is_rolling else None
            if revision is None and promote:
                revision = next(iter(model.promotable()), None)
            if revision is None:
                raise Conflict(f"{quote(name)} has no rollout under way; see GET /models")
            if promote and model.history.is_refused(revision):
                logger.info("%s is tried again, as the administrator asks", model.title(revision))
                with self._changing(revision.model):
                    model.history.overrule(revision)
            else:
                self._end_rollout(revision, Verdict(promote, "by the administrator"))
            status = model.status()
        self._records.save()
        return status

    def pin(self, name: str, version: str | None) -> dict[str, Any]:
        """Keep a version as the latest, or with None the one before the latest.

        Returns the model's entry in `GET /models` once that version serves. Raises HTTPError.
        """
        with self.lock:
            model = self.models[key := self._key_of(name)]
            version = version or model.previous_version()
        with self._changing_pin(key):
            with self._changing(key):
                model.request_pin(version)
                version = str(int(version))
            self.lock.wait_for(lambda: not (model.requested_pin and self.ready), PIN_SECONDS)
            if model.requested_pin and not self.ready:
                model.requested_pin = None
                raise Conflict("the workers were replaced or stopped meanwhile; try again")
            if model.requested_pin:
                raise TimedOut(f"version {version} is still loading, and is pinned once it serves")
            if model.pin != version:
                errors = (model.public_error(x) for x in model.stored if x.version == version)
                reason = next(errors, None) or "it has left storage"
                raise Conflict(f"version {version} cannot serve, so nothing has changed: {reason}")
            return model.status()

    def unpin(self, name: str) -> dict[str, Any]:
        """Remove a model's pin, and return its entry once any newer version has been tried."""
        with self.lock:
            model = self.models[key := self._key_of(name)]
        with self._changing_pin(key):
            with self._changing(key):
                model.unpin()
            self.lock.wait_for(lambda: not model.plan.trial or model.plan.is_rolling, PIN_SECONDS)
            return model.status()

    def close(self) -> None:
        """Stop polling, and give a write that is under way a moment to end."""
        self.poller.close(remove_downloads=False)
        self._records.close()

    def _key_of(self, name: str) -> str:
        """Return the key in `models` of the model that callers know by this name."""
        keys = {model.name: key for key, model in self.models.items()}
        if name not in keys:
            raise UnknownModel(f"no model named {quote(name)}; {suggest(name, keys)}")
        return keys[name]

    @contextmanager
    def _changing_pin(self, key: str) -> Iterator[None]:
        """Hold the lock with the newest listing and record at hand, and then store the record."""
        if not self._pinning.acquire(blocking=False):
            raise Conflict("another change of a pin is under way; see GET /models")
        try:
            if not self.poller.is_polling:
                self._records.follow_replicas()
            elif self.poller.poll():  # A version that has just been uploaded needs a second look.
                self.poller.wake()
            with self.lock:
                if key not in self.models:
                    raise UnknownModel(f"{quote(key)} has left storage")
                yield
            self._records.save()
            if error := self._records.write_errors.get(key):
                raise Unavailable(
                    "this server has made the change, but a restart or another replica would not "
                    f"know of it until it can be stored: {redact(str(error))}"
                )
        finally:
            self._pinning.release()

    # Changes to the plans.

    def _on_listing(self, listing: Listing, is_complete: bool, is_confirmed: bool) -> bool:
        """Take a listing from the poller, and return whether it has changes to be confirmed."""
        models = {name: self.models.get(name) or self._new_model(x) for name, x in listing.items()}
        for name, model in models.items():
            if model.stored is not listing[name]:
                self._records.read_contents(model, model.history.possible_copies(listing[name]))
        with self.lock:
            new = [model for name, model in models.items() if name not in self.models]
            self.models |= models
            if is_complete:
                listing = dict.fromkeys(self.models, ()) | listing
            for name, listed in listing.items():
                model = self.models[name]
                if model.stored is not listed or model.unconfirmed or model.postponed:
                    with self._changing(name):
                        model.set_stored(listed, is_confirmed=is_confirmed)
                        if not self.ready and is_confirmed and not model.plan.serving:
                            model.start()
                if not model.stored:
                    logger.info("%s has left storage, and is no longer served", quote(name))
                    del self.models[name]
                    self._send(name, None)
            for model in new:
                if model.pin:
                    text = "%s is pinned to version %s, until `cortex models unpin`"
                    logger.warning(text, quote(model.name), model.pin)
                elif pin := next((x for x in model.history.record.pins if x.version), None):
                    text = "%s does not follow the pin of version %s that was made for %s"
                    logger.warning(text, quote(model.name), pin.version, pin.source)
                for revision in model.promotable():
                    self._warn_of_refusal(model, revision)
            undecided = [name for name, x in models.items() if x.plan.is_rolling or x.promotable()]
            has_changes = any(model.unconfirmed for model in self.models.values())
        self._records.save(undecided)
        return has_changes

    def _new_model(self, listed: Revisions) -> ModelState:
        """Return the state for a newly listed model, with all that is recorded about it."""
        config, name = self._config, listed[0].model
        inherited, saved = self._inherited.get(name), self._records.saved.get(name, ModelRecord())
        record = merge_records(inherited or ModelRecord(), saved, inherited)
        try:
            record = merge_records(record, self._records.store.read_backup(name))
        except StorageError:
            if not self.poller.has_started:
                raise
        if record.current and record.current.source != listed[0].source:
            # The spec names another model now. The gate can find its refusals again.
            record = ModelRecord(rulings=record.rulings, pins=record.pins)
        history, choice = ModelHistory(record, config.project), config.models.of(name).choice
        shown, is_reload = config.single_name or name, inherited is not None
        return ModelState(shown, listed[0].source, choice, config.rollout, history, is_reload)

    def _on_merged(self, name: str, before: Plan) -> None:
        """Act on what another replica has decided."""
        model = self.models[name]
        trial = before.trial if before.is_rolling and model.plan == before else None
        if trial and (ruling := model.history.ruling(trial)):
            self._log_verdict(model, trial, ruling.verdict)
        self._advance([name])

    def _retry_with_new_ctimes(self, revision: Revision) -> bool:
        """Start a new trial if only the files' ctimes have changed, and return whether it has."""
        new, model = revision.with_new_ctimes(), self.models.get(revision.model)
        if model is None or new == revision:
            return False
        self._records.read_contents(model, model.history.possible_copies([new]))
        with self.lock:
            if self.models.get(revision.model) is not model:
                return False
            with self._changing(revision.model):
                model.replace_stored(revision, new)
            return model.plan.trial == new

    def _fail(self, revision: Revision, problem: StartError) -> bool:
        """Note that a revision has failed, and return whether it is out of the plan now."""
        model, key = self.models.get(revision.model), revision.key
        if model is None or revision not in model.plan.revisions:
            return True
        if isinstance(problem, ObjectChanged):
            self.poller.wake()
        if model.errors.get(key) != str(problem):
            self._events[model.name, "failed"] += 1
            if self.ready:
                logger.error("%s does not serve: %s", model.title(revision), problem)
            elif model.has_fallback(revision) or self._config.models.folder:
                logger.warning("passed over: %s: %s", model.title(revision), problem)
        model.errors[key] = str(problem)

        is_serving = revision != model.plan.trial
        is_temporary = isinstance(problem, StorageError | Inconclusive)
        if is_serving and self.ready:
            # It stays for the next request to try again, unless it is refused or has a fallback.
            may_leave = isinstance(problem, Refused) or model.has_fallback(revision)
            if is_temporary or key in model.validated or not may_leave:
                return False
        elif is_serving and key in model.validated and not isinstance(problem, ObjectChanged):
            return False  # Another starting worker has loaded it, so the fault is this worker's.

        with self._changing(revision.model):
            if isinstance(problem, Refused):
                model.history.refuse(revision, problem)
            else:
                (model.postponed if is_temporary else model.failed).add(key)
            if is_serving and self.ready:
                model.withdraw(revision)
            elif is_serving:
                model.start()
                if any(each.version == revision.version for each in model.plan.serving):
                    self._warn_of_refusal(model, revision)  # The copy of its earlier files serves.
        return True

    def _end_rollout(self, revision: Revision, verdict: Verdict) -> None:
        with self._changing(revision.model) as model:
            against = model.plan.latest.version if model.plan.latest else ""
            model.history.add_ruling(revision, against, verdict, model.score)
            self._log_verdict(model, revision, verdict)

    def _advance(self, names: Iterable[str]) -> None:
        """Move these models' plans on, after a change in the workers or the records."""
        for name in names:
            with self._changing(name):
                pass

    @contextmanager
    def _changing(self, name: str) -> Iterator[ModelState]:
        """Yield a model to be changed. Then advance its plan, and tell the workers and the log."""
        model = self.models[name]
        plan, record = model.plan, model.history.record
        yield model
        if self.ready:
            model.advance(self.ready)
        if model.history.record is not record:
            self._records.mark_unsaved(name)
        self.lock.notify_all()
        if model.plan != plan:
            self._send(name, model.plan)
            if self.ready:
                self._log_plan(model, plan)

    def _send(self, name: str, plan: Plan | None) -> None:
        for apply_plans in self.workers:
            apply_plans({name: plan})

    def _require_models(self) -> None:
        """Raise ModelError if a start has no version of a named model, or no model of a folder."""
        empty = [name for name, model in self.models.items() if not model.plan.serving]
        if self.ready or not empty:
            return
        problem = self.models[empty[0]].why_nothing_serves(self._records.store.places(empty[0]))
        if not (folder := self._config.models.folder):
            raise ModelError(problem)
        if len(empty) == len(self.models):
            raise ModelError(
                f"{folder} holds no model that can serve; put each in a folder of its own. "
                f"{problem}"
            )

    # The log, and the counts of events.

    def _log_plan(self, model: ModelState, before: Plan) -> None:
        plan, rollout = model.plan, self._config.rollout
        for revision in plan.serving:
            if revision not in before.serving:
                self._events[model.name, "admitted"] += 1
                logger.info("%s is serving", model.title(revision))
        for revision in before.serving:
            if revision.version not in {each.version for each in plan.serving}:
                logger.info("%s is retired", model.title(revision))
        if plan.pinned != before.pinned:
            change = f"pinned to version {plan.pinned}" if plan.pinned else "no longer pinned"
            logger.info("%s is %s", quote(model.name), change)
        if rollout and plan.trial and plan.is_rolling and not before.is_rolling:
            title, share = model.title(plan.trial), 100 * rollout.share
            logger.info("%s is a %s, for %g%% of requests", title, rollout.mode, share)

    def _log_verdict(self, model: ModelState, revision: Revision, verdict: Verdict) -> None:
        event = "promoted" if verdict.is_promoted else "rejected"
        self._events[model.name, event] += 1
        log = logger.info if verdict.is_promoted else logger.warning
        log("%s is %s: %s", model.title(revision), event, verdict.reason)

    def _warn_of_refusal(self, model: ModelState, revision: Revision) -> None:
        logger.warning(
            "%s stays out: %s. To try it again, POST /admin/models/%s/promote, "
            "or remove %s and restart",
            model.title(revision),
            model.error(revision),
            model.name,
            self._records.store.places(revision.model),
        )


def _warn_of_skipped_rollout(model: ModelState) -> None:
    before, latest = model.history.record.current, model.plan.latest
    if model.pin:
        return
    if latest and before and latest.number > before.number:
        text = "%s has had no rollout, as version %s can no longer be loaded"
        logger.warning(text, model.title(latest), before.version)
    elif latest and before is None and latest.number > model.stored[0].number:
        text = "%s has had no rollout, as there is no record of an earlier one serving"
        logger.warning(text, model.title(latest))
