"""Decides for all workers which versions serve, from what storage lists and what they report."""

import os
import threading
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from time import monotonic
from typing import TYPE_CHECKING

from cortex.lib.errors import (
    AccessDenied,
    Conflict,
    Inconclusive,
    ModelError,
    ObjectChanged,
    Refused,
    StartError,
    StorageError,
    UnknownModel,
)
from cortex.lib.log import logger
from cortex.lib.metrics.prometheus import Family, Snapshot, gauge
from cortex.lib.storage.artifact import content_digest
from cortex.lib.storage.stores import Stores
from cortex.lib.wording import quote, redact, suggest
from cortex.models.discovery import Listing
from cortex.models.policy import Score, Verdict, judge
from cortex.models.poller import Poller
from cortex.models.protocol import ApplyPlans, Baseline, ControllerConfig, Plan
from cortex.models.records import Record, Records, merged
from cortex.models.state import ModelState
from cortex.models.version import Revision

_BY_HAND = "by the administrator"
_FATAL_CRASHES = 2  # one may have any cause
_CLOSING_SECONDS = 2.0


class VersionController:
    """For any thread. A worker is known by its `ApplyPlans`, which must not wait."""

    def __init__(
        self,
        terms: ControllerConfig,
        events: Counter[tuple[str, str]],
        inherited: Mapping[str, Record],
    ) -> None:
        """`inherited` are the records of the workers that a reload is replacing."""
        stores = Stores()
        self.has_served = False
        self._inherited = inherited
        self.poller = Poller(terms, stores, self._listed)
        self._terms = terms
        self._events = events  # by model and kind
        self._records = Records(stores, terms)
        self._starting = threading.Lock()  # guards the first listing
        self._saving = threading.Lock()  # guards the two below, and keeps the writes in order
        self._saved: dict[str, Record] = {}  # as they were last read or written
        self._unwritable: set[str] = set()  # the models for which the log has said so
        self._lock = threading.RLock()  # guards all below. Nothing waits while it is held
        self._tracks: dict[str, ModelState] = {}
        self._followers: set[ApplyPlans] = set()
        self._quorum: set[ApplyPlans] = set()
        self._trying: dict[ApplyPlans, Revision] = {}
        self._unsaved: set[str] = set()

    def join(self, worker: ApplyPlans) -> None:
        """Raises StartError."""
        with self._starting:
            if not self.poller.has_started:
                self._saved = self._read_records()
                self.poller.start()
        with self._lock:
            self._followers.add(worker)
            worker({name: track.plan for name, track in self._tracks.items()})
            self._require_models()

    def ready(self, worker: ApplyPlans) -> None:
        with self._lock:
            for track in self._tracks.values() if self._terms.rollout and not self._quorum else ():
                self._warn_of_skipped_rollout(track)
            self._quorum.add(worker)
            self.has_served = True
            self._advance_all()
        self._save()

    def excuse(self, worker: ApplyPlans) -> None:
        """It is on its way out: it follows the plans, but no trial waits for it."""
        with self._lock:
            self._quorum.discard(worker)
            self._advance_all()

    def leave(self, worker: ApplyPlans, crash: str | None) -> None:
        with self._lock:
            self._followers.discard(worker)
            if (edition := self._trying.pop(worker, None)) and crash:
                self._fail(edition, Refused(f"while it was being tried, the worker {crash}"))
            for track in self._tracks.values() if crash else ():
                track.crashes += track.plan.is_rolling
                if track.plan.trial and track.crashes == _FATAL_CRASHES:
                    reason = f"two workers ended during its rollout; the second {crash}"
                    self._rule(track.plan.trial, Verdict(False, reason))
            self.excuse(worker)
        if crash:  # the supervisor's main thread is not to wait for storage
            self._save_in_background()

    def finish_saving(self) -> None:
        """Gives a write that is under way a moment to end."""
        if self._saving.acquire(timeout=_CLOSING_SECONDS):
            self._saving.release()

    def records(self) -> dict[str, Record]:
        with self._lock:
            return {name: track.record for name, track in self._tracks.items()}

    def is_serving(self) -> bool:
        return bool(self._quorum)

    def is_deserted(self) -> bool:
        return not self._followers

    def trying(self, worker: ApplyPlans, edition: Revision) -> None:
        with self._lock:
            self._trying[worker] = edition

    def report(self, worker: ApplyPlans, edition: Revision, problem: StartError | None) -> bool:
        """Raises StartError if a start cannot go on."""
        if isinstance(problem, ObjectChanged) and not self._quorum:
            self.poller.poll(is_settled=True)
        with self._lock:
            if was_tried := self._trying.get(worker) == edition:
                del self._trying[worker]
        if isinstance(problem, ObjectChanged) and self._quorum and self._renew(edition):
            return True
        with self._lock:
            is_replaced = False
            if problem is not None:
                is_replaced = self._fail(edition, problem)
            elif track := self._tracks.get(edition.model):
                with self._changing(edition.model):
                    if edition.key not in track.failed | track.postponed:  # in another worker
                        track.errors.pop(edition.key, None)
                    track.proven.add(edition.key)
                    if track.plan.trial == edition:
                        track.passed.add(worker)
            if problem is not None and not self._quorum:
                self._require_models()
        if was_tried:
            self._save()
        elif self._quorum:  # a request is not to wait for storage
            self._save_in_background()
        return is_replaced

    def _renew(self, edition: Revision) -> bool:
        """Starts a new trial of a version if only its files' ctimes have changed.

        Returns whether that trial has begun.
        """
        renewed, track = edition.with_new_ctimes(), self._tracks.get(edition.model)
        if track is None or renewed == edition:
            return False
        self._digest(track, track.to_identify((renewed,)))
        with self._lock:
            if self._tracks.get(edition.model) is not track:
                return False
            with self._changing(edition.model):
                track.renew(edition, renewed)
            return track.plan.trial == renewed

    def waive(self, worker: ApplyPlans, edition: Revision) -> None:
        with self._lock:
            if self._trying.get(worker) == edition:
                del self._trying[worker]
            if (track := self._tracks.get(edition.model)) and track.plan.trial == edition:
                with self._changing(edition.model):
                    track.passed.add(worker)

    def score(self, edition: Revision, score: Score, can_compare: bool) -> None:
        with self._lock:
            track, rollout = self._tracks.get(edition.model), self._terms.rollout
            if track and rollout and track.plan.is_rolling and track.plan.trial == edition:
                track.score.add(score)
                if rollout.automatic and (verdict := judge(rollout, track.score, can_compare)):
                    self._rule(edition, verdict)
        self._save()

    def decide(self, shown: str, promote: bool) -> dict[str, object]:
        """Ends a rollout, or lets in the last version that was kept out. Raises HTTPError."""
        with self._lock:
            tracks = {track.name: track for track in self._tracks.values()}
            if (track := tracks.get(shown)) is None:
                raise UnknownModel(f"no model named {quote(shown)}; {suggest(shown, tracks)}")
            edition = track.plan.trial if track.plan.is_rolling else None
            if edition is None and promote:
                edition = next(iter(track.promotable()), None)
            if edition is None:
                raise Conflict(f"{quote(shown)} has no rollout under way; see GET /models")
            if promote and track.is_refused(edition):
                logger.info(
                    "%s is tried again, at the administrator's word", _title(track, edition)
                )
                with self._changing(edition.model):
                    track.overrule(edition)
            else:
                self._rule(edition, Verdict(promote, _BY_HAND))
            status = track.status()
        self._save()
        return status

    @contextmanager
    def tracks(self) -> Iterator[dict[str, ModelState]]:
        """To read, by the catalogue's names."""
        with self._lock:
            yield self._tracks

    def _listed(self, listing: Listing, gone_too: bool, is_settled: bool) -> bool:
        """From the poller. Gives whether something has yet to settle."""
        tracks = {name: self._identified(name, offered) for name, offered in listing.items()}
        with self._lock:
            new = [track for name, track in tracks.items() if name not in self._tracks]
            self._tracks |= tracks
            if gone_too:
                listing = dict.fromkeys(self._tracks, ()) | listing
            for name, offered in listing.items():
                track = self._tracks[name]
                if track.offered is not offered or track.unsettled or track.postponed:
                    with self._changing(name):
                        track.offer(offered, is_settled=is_settled)
                        if not self._quorum and is_settled and not track.plan.serving:
                            track.start()
                if not track.offered:
                    logger.info("%s has left storage, and is no longer served", quote(name))
                    del self._tracks[name]
                    self._tell(name, None)
            for track in new:
                for edition in track.promotable():
                    self._warn_of_refusal(track, edition)
            undecided = [name for name, x in tracks.items() if x.plan.is_rolling or x.promotable()]
            is_unsettled = any(track.unsettled for track in self._tracks.values())
        self._save(undecided)
        return is_unsettled

    def _identified(self, name: str, offered: tuple[Revision, ...]) -> ModelState:
        """Gives the model's track, once it knows which local versions are only copies."""
        track = self._tracks.get(name) or self._new_track(name, offered[0])
        if track.offered is not offered:
            self._digest(track, track.to_identify(offered))
        return track

    def _warn_of_refusal(self, track: ModelState, edition: Revision) -> None:
        logger.warning(
            "%s stays out: %s. To try it again, POST /admin/models/%s/promote, "
            "or remove %s and restart",
            *(_title(track, edition), track.error(edition), track.name),
            self._records.places(edition.model),
        )

    def _warn_of_skipped_rollout(self, track: ModelState) -> None:
        before = track.record.current
        for latest in track.plan.serving[-1:]:
            if before and latest.number > before.number:
                text = "%s has had no rollout, as version %s can no longer be loaded"
                logger.warning(text, _title(track, latest), before.version)
            elif before is None and latest.number > track.offered[0].number:
                text = "%s has had no rollout, as there is no record of an earlier one serving"
                logger.warning(text, _title(track, latest))

    def _new_track(self, name: str, offered: Revision) -> ModelState:
        terms, inherited = self._terms, self._inherited.get(name)
        record = merged(inherited or Record(), self._saved.get(name, Record()), inherited)
        try:
            record = merged(record, self._records.read_second_copy(name))
        except StorageError:
            if not self.poller.has_started:
                raise
        if record.current and not record.current.is_from_the_source_of(offered):
            # The spec names another model now. The gate can find its own refusals again.
            record = Record(rulings=record.rulings)
        choice, is_reload = terms.models.of(name).choice, inherited is not None
        return ModelState(
            terms.lone_name or name, choice, terms.rollout, record, terms.project, is_reload
        )

    def _fail(self, edition: Revision, problem: StartError) -> bool:
        track = self._tracks.get(edition.model)
        plan, key = track.plan if track else Plan(), edition.key
        is_trial = plan.trial == edition
        if track is None or not (is_trial or edition in plan.serving):
            return True
        if isinstance(problem, ObjectChanged):
            self.poller.hurry()
        if track.errors.get(key) != str(problem):
            self._events[track.name, "failed"] += 1
            if self._quorum:
                logger.error("%s does not serve: %s", _title(track, edition), problem)
            elif track.has_fallback(edition) or self._terms.models.folder:
                logger.warning("passed over: %s: %s", _title(track, edition), problem)
        track.errors[key] = str(problem)
        is_passing = isinstance(problem, StorageError | Inconclusive)
        if not is_trial and self._quorum:
            # It is left in place, for each use to try again, unless it is refused or can give way.
            may_leave = isinstance(problem, Refused) or track.has_fallback(edition)
            if is_passing or key in track.proven or not may_leave:
                return False
        elif not is_trial and key in track.proven and not isinstance(problem, ObjectChanged):
            return False
        with self._changing(edition.model):
            if isinstance(problem, Refused):
                track.refuse(edition, problem)
            else:
                (track.postponed if is_passing else track.failed).add(key)
            if not is_trial and self._quorum:
                track.withdraw(edition)
            elif not is_trial:
                track.start()
                if any(each.version == edition.version for each in track.plan.serving):
                    self._warn_of_refusal(track, edition)  # its earlier files serve
        return True

    def _rule(self, edition: Revision, verdict: Verdict) -> None:
        with self._changing(edition.model) as track:
            track.rule(edition, verdict)
            self._announce_verdict(track, edition, verdict)

    def _announce_verdict(self, track: ModelState, edition: Revision, verdict: Verdict) -> None:
        word = "promoted" if verdict.is_promoted else "rejected"
        self._events[track.name, word] += 1
        log = logger.info if verdict.is_promoted else logger.warning
        log("%s is %s: %s", _title(track, edition), word, verdict.reason)

    def _advance_all(self) -> None:
        for name in self._tracks:
            with self._changing(name):
                pass

    @contextmanager
    def _changing(self, name: str) -> Iterator[ModelState]:
        """Tells the workers, and the log, what comes of it."""
        track = self._tracks[name]
        before, record = track.plan, track.record
        yield track
        if self._quorum:
            track.advance(self._quorum)
            if track.plan.serving:
                track.note_current()
        if track.record is not record:
            self._unsaved.add(name)
        if track.plan != before:
            self._tell(name, track.plan)
            if self._quorum:
                self._announce(track, before)

    def _tell(self, name: str, plan: Plan | None) -> None:
        for follow in self._followers:
            follow({name: plan})

    def _announce(self, track: ModelState, before: Plan) -> None:
        plan, rollout = track.plan, self._terms.rollout
        for edition in plan.serving:
            if edition not in before.serving:
                self._events[track.name, "admitted"] += 1
                logger.info("%s is serving", _title(track, edition))
        for edition in before.serving:
            if edition.version not in {each.version for each in plan.serving}:
                logger.info("%s is retired", _title(track, edition))
        if rollout and plan.trial and plan.is_rolling and not before.is_rolling:
            title, share = _title(track, plan.trial), 100 * rollout.share
            logger.info("%s is a %s, for %g%% of requests", title, rollout.mode, share)

    def _require_models(self) -> None:
        models = self._terms.models
        empty = [name for name, track in self._tracks.items() if not track.plan.serving]
        if self._quorum or not empty:
            return
        problem = self._tracks[empty[0]].why_nothing_serves(self._records.places(empty[0]))
        if not models.folder:
            raise ModelError(problem)
        if len(empty) == len(self._tracks):
            raise ModelError(
                f"{models.folder} holds no model that can serve; put each in a folder of its own. "
                f"{problem}"
            )

    def _read_records(self) -> dict[str, Record]:
        """Reads every model's stored record. Only with a rollout does a failure stop the start.

        The gate can find its refusals again, but a rollout's verdict is nowhere else.
        """
        try:
            return self._records.read_all()
        except StorageError as error:
            if self._terms.rollout:
                raise
            logger.warning("starting with no record of refused versions: %s", error)
            return {}

    def _save_in_background(self) -> None:
        if self._unsaved:
            threading.Thread(target=self._save, name="cortex-verdicts", daemon=True).start()

    def _save(self, undecided: Iterable[str] = ()) -> None:
        """Writes the records that have changed, and reads those of the `undecided` models again.

        A record that cannot be written is tried again after the next poll.
        """
        if not self.has_served or self._terms.records is None:
            return
        with self._saving:
            with self._lock:
                changed = set(filter(self._is_worth_saving, self._unsaved & self._tracks.keys()))
                tracks = {x: self._tracks[x] for x in {*changed, *undecided} & self._tracks.keys()}
                self._unsaved = set()
            for name, track in tracks.items():
                try:
                    self._adopt(name, track)
                    if name in changed:
                        self._write(name, track)  # first, as a large model takes long to read
                    if editions := track.to_digest():
                        self._digest(track, editions)
                        self._write(name, track)
                except StorageError as error:
                    if name in changed:
                        self._did_not_save(name, error)

    def _is_worth_saving(self, name: str) -> bool:
        """Says whether a start could choose wrongly without this model's record."""
        track = self._tracks[name]
        has_history = len(track.offered) > 1 or track.record.refusals or name in self._saved
        return bool(has_history or self._terms.rollout)

    def _adopt(self, name: str, track: ModelState) -> None:
        """Takes in the stored decisions, so that processes that share them follow the first."""
        try:
            stored = self._records.read(name)
        except AccessDenied:  # S3 may say this of a record that is not there yet
            return
        with self._lock:
            before, plan = track.record, track.plan
            decisions = Record(rulings=stored.rulings, refusals=stored.refusals)
            track.record = record = merged(before, decisions, self._saved.get(name))
        self._saved[name] = stored
        if record != before:
            self._digest(track, track.to_identify(track.offered))
            with self._lock:
                if self._tracks.get(name) is not track:
                    return
                trial = plan.trial if plan.is_rolling and track.plan == plan else None
                if trial and (ruling := track.ruling(trial)):
                    self._announce_verdict(track, trial, ruling.verdict)
                with self._changing(name):
                    pass

    def _digest(self, track: ModelState, editions: list[Revision]) -> None:
        for edition in editions:
            with suppress(StorageError):  # they have changed again, and the next poll will say how
                content = track.contents.get(edition.key) or content_digest(edition.bundle.entries)
                with self._lock:
                    track.note_content(edition, content)

    def _write(self, name: str, track: ModelState) -> None:
        self._records.write(name, record := track.record)
        self._saved[name] = record
        self._unwritable.discard(name)

    def _did_not_save(self, name: str, error: StorageError) -> None:
        if not self._unwritable:
            logger.warning("verdicts on versions would not survive a restart: %s", error)
        self._unwritable.add(name)
        with self._lock:
            self._unsaved.add(name)


def _title(track: ModelState, edition: Revision) -> str:
    return f"version {edition.version} of {quote(track.name)}"


# The keeper's state, as metrics. Every label's value comes from storage, and none from callers.

_STATES = ("serving", "failed")  # these are always given, so that an alert sees them rise
_HELP = {
    "cortex_model_version": 'The number of the version that "latest" means.',
    "cortex_model_versions": "Versions in each state of GET /models.",
    "cortex_rollout_compared": "Requests that both versions have run.",
    "cortex_rollout_agreement": "The share of them on which they agreed.",
    "cortex_rollout_largest_difference": "Between any two of their numbers.",
    "cortex_rollout_requests": "Requests that each side has had in this rollout.",
    "cortex_rollout_errors": "Those of them that failed.",
    "cortex_rollout_latency_seconds": "The mean time of the others.",
}


def figures(keeper: VersionController, events: Counter[tuple[str, str]]) -> Snapshot:
    snapshot = {name: Family("gauge", text) for name, text in _HELP.items()}
    changes = Family("counter", "Versions admitted, failed, promoted and rejected.")

    def put(name: str, value: float | None, **labels: str) -> None:
        if value is not None:
            snapshot[f"cortex_{name}"].samples["", tuple(labels.items())] = value

    with keeper.tracks() as tracks:
        for track in tracks.values():
            model, plan, score = track.name, track.plan, track.score
            put("model_version", plan.serving[-1].number if plan.serving else None, model=model)
            counts = Counter(dict.fromkeys(_STATES, 0))
            for _, state, error in track.states():
                counts[state] += 1
                counts["failed"] += bool(error) and state == "serving"  # its new files have
            for state, count in counts.items():
                put("model_versions", count, model=model, state=state)
            if plan.is_rolling:
                put("rollout_compared", score.compared, model=model)
                put("rollout_agreement", score.agreement(), model=model)
                put("rollout_largest_difference", score.largest_difference, model=model)
                for name, side in (("candidate", score.candidate), ("current", score.current)):
                    put("rollout_requests", side.requests, model=model, side=name)
                    put("rollout_errors", side.errors, model=model, side=name)
                    put("rollout_latency_seconds", side.latency(), model=model, side=name)
        for (model, event), count in list(events.items()):
            changes.samples["_total", (("model", model), ("event", event))] = count
    snapshot["cortex_model_events"] = changes
    if (poller := keeper.poller).is_polling:
        snapshot |= {
            "cortex_model_poll_age_seconds": gauge(
                "Since storage was last listed in full.", monotonic() - poller.good_at
            ),
            "cortex_model_poll_duration_seconds": gauge("Of the last poll.", poller.seconds),
            "cortex_model_polls": Family(
                "counter",
                "Polls of storage, by result.",
                {("_total", (("result", x),)): n for x, n in poller.results.items()},
            ),
        }
    return snapshot


# The supervisor's side of the lifecycle: a keeper for each generation of workers.

if TYPE_CHECKING:
    from cortex.lib.client.tf_registration import Export, Registrar


class ControllerPool:
    """For any thread. A process with no supervisor has one of its own."""

    def __init__(self) -> None:
        self._events: Counter[tuple[str, str]] = Counter()
        self._lock = threading.Lock()  # guards the three below
        self._keepers: dict[
            tuple[Hashable, ControllerConfig], VersionController
        ] = {}  # the oldest first
        self._registrars: dict[str, Registrar] = {}  # by address
        self._departed: list[Member] = []

    def member(self, follow: ApplyPlans, generation: Hashable = 0) -> "Member":
        return Member(self, follow, generation)

    def keeper(self, generation: Hashable, terms: ControllerConfig) -> VersionController:
        key = generation, terms.identity()
        with self._lock:
            if key not in self._keepers:
                os.environ.update(terms.variables)
                served = [keeper for keeper in self._keepers.values() if keeper.has_served]
                inherited = served[-1].records() if served else {}
                self._keepers[key] = VersionController(terms, self._events, inherited)
            return self._keepers[key]

    def registrar(self, export: "Export") -> "Registrar":
        from cortex.lib.client.tf_registration import Registrar  # it needs gRPC

        with self._lock:
            if export.server.address not in self._registrars:
                self._registrars[export.server.address] = Registrar(export)
            return self._registrars[export.server.address]

    def departed(self, member: "Member") -> None:
        with self._lock:
            self._departed.append(member)

    def tidy(self, generations: set[Hashable]) -> None:
        """Lets go of what only workers that have ended needed. `generations` still have a use.

        Not while a worker loads, which is likely to need the same.
        """
        with self._lock:
            departed, self._departed = self._departed, []
            registrars = list(self._registrars.values())
            has_heir = any(keeper.is_serving() for keeper in self._keepers.values())
            ended = [
                self._keepers.pop(key)
                for key, keeper in list(self._keepers.items())
                if keeper.is_deserted() and has_heir and key[0] not in generations
            ]
        for keeper in ended:
            keeper.poller.close(tidy=True)
        for registrar in registrars:
            registrar.forget(departed)

    def metrics(self) -> Snapshot:
        with self._lock:
            keepers = list(self._keepers.values())
        serving = [keeper for keeper in keepers if keeper.is_serving()] or keepers[:1]
        return figures(serving[-1], self._events) if serving else {}

    def close(self) -> None:
        with self._lock:
            keepers = list(self._keepers.values())
        for keeper in keepers:
            keeper.poller.close(tidy=False)
            keeper.finish_saving()


class Member:
    """One worker's `Steward`."""

    def __init__(
        self, stewardship: ControllerPool, follow: ApplyPlans, generation: Hashable
    ) -> None:
        self._stewardship = stewardship
        self._follow = follow
        self._generation = generation
        self._keeper: VersionController | None = None
        # A worker may end during a call of its own, which therefore looks at these afterwards.
        self._is_excused = self._has_left = False

    def join(self, terms: ControllerConfig) -> None:
        self._keeper = keeper = self._stewardship.keeper(self._generation, terms)
        try:
            keeper.join(self._follow)
        finally:
            if self._has_left:
                keeper.leave(self._follow, None)

    def ready(self) -> None:
        self._joined().ready(self._follow)
        if self._is_excused:
            self._joined().excuse(self._follow)

    def excuse(self) -> None:
        self._is_excused = True
        if self._keeper:
            self._keeper.excuse(self._follow)

    def leave(self, crash: str | None) -> None:
        self._is_excused = self._has_left = True
        if self._keeper:
            self._keeper.leave(self._follow, crash)
        self._stewardship.departed(self)

    def trying(self, edition: Revision) -> None:
        self._joined().trying(self._follow, edition)

    def report(self, edition: Revision, problem: StartError | None) -> bool:
        return self._joined().report(self._follow, edition, problem)

    def waive(self, edition: Revision) -> None:
        self._joined().waive(self._follow, edition)

    def before(self, edition: Revision) -> Revision | None:
        with self._joined().tracks() as tracks:
            offered = tracks[edition.model].offered
        return next((each for each in reversed(offered) if each.number < edition.number), None)

    def baselines(self) -> dict[Revision, Baseline]:
        with self._joined().tracks() as tracks:
            latest = [each for track in tracks.values() for each in track.plan.serving[-1:]]
            return {x: found for x in latest if (found := tracks[x.model].baseline(x))}

    def baseline(self, edition: Revision) -> Baseline | None:
        with self._joined().tracks() as tracks:
            track = tracks.get(edition.model)
            return track.baseline(edition) if track else None

    def why_signature_may_change(self, edition: Revision) -> str | None:
        with self._joined().tracks() as tracks:
            track = tracks.get(edition.model)
            return track.why_signature_may_change(edition) if track else None

    def score(self, edition: Revision, score: Score, can_compare: bool) -> None:
        self._joined().score(edition, score, can_compare)

    def status(self, for_callers: bool) -> list[dict[str, object]]:
        keeper = self._joined()
        errors = {name: redact(error) for name, error in keeper.poller.errors.items()}
        with keeper.tracks() as tracks:
            return [
                track.status(for_callers=for_callers)
                | {"error": errors.get(name) or errors.get(None)}
                for name, track in tracks.items()
            ]

    def decide(self, model: str, promote: bool) -> dict[str, object]:
        return self._joined().decide(model, promote)

    def refresh(self) -> None:
        self._joined().poller.poll(is_settled=True)

    def register(self, export: "Export") -> int:
        try:
            return self._stewardship.registrar(export).register(self, export)
        finally:
            if self._has_left:
                self._stewardship.departed(self)

    def unregister(self, export: "Export") -> None:
        self._stewardship.registrar(export).unregister(self, export)

    def renew(self, export: "Export", number: int, timeout: float) -> None:
        self._stewardship.registrar(export).renew(export.name, number, timeout)

    def _joined(self) -> VersionController:
        assert self._keeper is not None
        return self._keeper
