"""Connects each worker to the `VersionController` of its generation, and reports its metrics.

During a reload, the old and the new workers may have different specs, so each generation has a
controller of its own. A process with no supervisor makes a pool for itself.
"""

import os
import pkgutil
import threading
from collections import Counter
from collections.abc import Hashable
from time import monotonic
from typing import Any

from msgspec.structs import replace

from cortex.lib.errors import Conflict, StartError
from cortex.lib.metrics.prometheus import Family, Snapshot, gauge
from cortex.lib.wording import redact
from cortex.models.controller import ControllerConfig, VersionController
from cortex.models.policy import ApplyPlans, Score
from cortex.models.state import Baseline
from cortex.models.version import Revision

_GAUGES = {
    "cortex_model_version": 'The number of the version that "latest" means.',
    "cortex_model_pinned": "1 while the administrator has pinned that version.",
    "cortex_model_versions": "Versions in each state of GET /models.",
    "cortex_rollout_compared": "Requests that both versions have run.",
    "cortex_rollout_agreement": "The share of them on which they agreed.",
    "cortex_rollout_largest_difference": "Between any two of their numbers.",
    "cortex_rollout_requests": "Requests that each side has had in this rollout.",
    "cortex_rollout_errors": "Those of them that failed.",
    "cortex_rollout_latency_seconds": "The mean time of the others.",
}


class ControllerPool:
    """Holds the controllers, and the objects that runtimes share among workers. For any thread."""

    def __init__(self) -> None:
        self._events: Counter[tuple[str, str]] = Counter()  # These counts outlast a reload.
        self._lock = threading.Lock()  # guards the three below
        self._controllers: dict[tuple[Hashable, ControllerConfig], VersionController] = {}
        self._shared: dict[tuple[str, str], Any] = {}  # by class and name
        self._ended: list[ControllerClient] = []  # workers that `_shared` has yet to forget

    def controller(self, generation: Hashable, config: ControllerConfig) -> VersionController:
        """Return the controller for workers of this generation and configuration."""
        # A running predictor may write files in its project. That must not split a generation.
        key = (
            generation,
            replace(config, project=config.project and replace(config.project, files="")),
        )
        with self._lock:
            if key not in self._controllers:
                os.environ.update(config.variables)
                served = [each for each in self._controllers.values() if each.has_served]
                models = served[-1].models.copy() if served else {}
                inherited = {name: model.history.record for name, model in models.items()}
                self._controllers[key] = VersionController(config, self._events, inherited)
            return self._controllers[key]

    def require_no_reload(self, own: VersionController) -> None:
        """Raise Conflict if another generation's workers are loading or serving."""
        with self._lock:
            others = [each for each in self._controllers.values() if each is not own]
        if any(each.ready or (each.workers and not each.has_served) for each in others):
            raise Conflict("the workers are being replaced; try again once that has ended")

    def shared(self, class_name: str, name: str, argument: object) -> Any:
        """Return the named instance of a "module:Class", and make it from `argument` if need be."""
        cls = pkgutil.resolve_name(class_name)
        with self._lock:
            if (class_name, name) not in self._shared:
                self._shared[class_name, name] = cls(argument)
            return self._shared[class_name, name]

    def add_ended(self, client: "ControllerClient") -> None:
        """Note that a worker has ended, for `release_unused`."""
        with self._lock:
            self._ended.append(client)

    def release_unused(self, generations: set[Hashable]) -> None:
        """Release what only workers that have ended were using. `generations` are still in use.

        Do not call it while a worker is loading, which is likely to need the same files.
        """
        with self._lock:
            ended, self._ended = self._ended, []
            shared = list(self._shared.values())
            is_serving = any(each.ready for each in self._controllers.values())
            unused = [
                self._controllers.pop(key)
                for key, controller in list(self._controllers.items())
                if is_serving and not controller.workers and key[0] not in generations
            ]
        for controller in unused:
            controller.poller.close(remove_downloads=True)
        for each in shared:
            each.forget(ended)

    def metrics(self) -> Snapshot:
        """Return the metrics of the newest controller that is serving."""
        with self._lock:
            controllers = list(self._controllers.values())
        serving = [each for each in controllers if each.ready] or controllers[:1]
        return _metrics(serving[-1], self._events) if serving else {}

    def close(self) -> None:
        """Close every controller."""
        with self._lock:
            controllers = list(self._controllers.values())
        for controller in controllers:
            controller.close()


class ControllerClient:
    """Connects one worker to its controller. Any thread may call it, and each call blocks.

    It lives in the controller's process. A worker process calls it through a proxy, which pickles
    the arguments.
    """

    _controller: VersionController  # set by `join`

    def __init__(
        self, pool: ControllerPool, apply_plans: ApplyPlans, generation: Hashable = 0
    ) -> None:
        self._pool = pool
        self._worker = apply_plans
        self._generation = generation
        self._trial: Revision | None = None  # the trial that the worker is running
        # A worker may end during one of its own calls, so those calls check these at their end.
        self._has_joined = self._is_draining = self._has_ended = False

    # For the worker.

    def join(self, config: ControllerConfig) -> None:
        """Start getting plans. The first have been applied when it returns. Raises StartError."""
        self._controller = self._pool.controller(self._generation, config)
        self._has_joined = True
        try:
            self._controller.add_worker(self._worker)
        finally:
            if self._has_ended:
                self._controller.remove_worker(self._worker, None, None)

    def ready(self) -> None:
        """Make every later trial wait until this worker has passed it."""
        self._controller.set_ready(self._worker)
        if self._is_draining:
            self.drain()

    def begin_trial(self, revision: Revision) -> None:
        """Say that this revision is to blame if the worker dies before it reports."""
        self._trial = revision

    def report(self, revision: Revision, problem: StartError | None) -> bool:
        """Say that a revision has passed or failed, and return whether it is being replaced."""
        return self._controller.report(self._worker, revision, problem, self._end_trial(revision))

    def skip_trial(self, revision: Revision) -> None:
        """Let a revision serve untried, as this worker would load it only on its first use."""
        self._end_trial(revision)
        self._controller.skip_trial(self._worker, revision)

    def add_score(self, revision: Revision, score: Score, can_compare: bool) -> None:
        """Report what the worker has measured of a rollout since its last report."""
        self._controller.add_score(revision, score, can_compare)

    def previous(self, revision: Revision) -> Revision | None:
        """Return the next lower version in storage."""
        stored = self._controller.models[revision.model].stored
        return next((each for each in reversed(stored) if each.number < revision.number), None)

    def baselines(self, revisions: list[Revision]) -> dict[Revision, Baseline]:
        """Return the baseline of each revision that is new, and is or would be the latest."""
        with self._controller.lock:
            models = self._controller.models
            found = {x: models[x.model].baseline(x) for x in revisions if x.model in models}
        return {revision: baseline for revision, baseline in found.items() if baseline}

    def why_signature_may_change(self, revision: Revision) -> str | None:
        """Return the reason, if any, why the revision may serve though it would break callers."""
        with self._controller.lock:
            model = self._controller.models.get(revision.model)
            return model.why_signature_may_change(revision) if model else None

    def status(self, for_callers: bool) -> list[dict[str, Any]]:
        """Return each model's entry in `GET /models`."""
        errors = {name: redact(error) for name, error in self._controller.poller.errors.items()}
        with self._controller.lock:
            return [
                model.status(for_callers=for_callers)
                | {"error": errors.get(name, errors.get(None))}
                for name, model in self._controller.models.items()
            ]

    def decide(self, name: str, promote: bool) -> dict[str, Any]:
        """Promote or reject a model's candidate, for the administrator. Raises HTTPError."""
        return self._controller.decide(name, promote)

    def pin(self, name: str, version: str | None) -> dict[str, Any]:
        """Pin a model's version, or with None the one before the latest. Raises HTTPError."""
        self._pool.require_no_reload(self._controller)
        return self._controller.pin(name, version)

    def unpin(self, name: str) -> dict[str, Any]:
        """Remove a model's pin. Raises HTTPError."""
        self._pool.require_no_reload(self._controller)
        return self._controller.unpin(name)

    def is_pinned(self, revision: Revision) -> bool:
        """Return whether the administrator wants this version to be the latest."""
        with self._controller.lock:
            model = self._controller.models.get(revision.model)
            return model is not None and model.pin == revision.version

    def refresh(self) -> None:
        """List storage now. Any new plans have been applied when it returns."""
        self._controller.poller.poll(is_confirmed=True)

    def call_shared(self, class_name: str, name: str, method: str, *arguments: object) -> Any:
        """Call a method of an object that all workers share, for a runtime that needs one.

        The object is made on first use, from the first argument. The method gets a token for this
        worker before the arguments, and `forget(tokens)` is called once workers have ended.
        """
        try:
            shared = self._pool.shared(class_name, name, arguments[0])
            return getattr(shared, method)(self, *arguments)
        finally:
            if self._has_ended:
                self._pool.add_ended(self)

    # For the supervisor.

    def drain(self) -> None:
        """Stop trials waiting for the worker, which is about to end."""
        self._is_draining = True
        if self._has_joined:
            self._controller.set_draining(self._worker)

    def leave(self, crash: str | None) -> None:
        """Forget the worker, which has ended. `crash` says how, if it did not mean to."""
        self._is_draining = self._has_ended = True
        if self._has_joined:
            self._controller.remove_worker(self._worker, crash, self._trial)
        self._pool.add_ended(self)

    def _end_trial(self, revision: Revision) -> bool:
        """End the worker's trial if it is of this revision, and return whether it was."""
        if was_trial := self._trial == revision:
            self._trial = None
        return was_trial


def _metrics(controller: VersionController, events: Counter[tuple[str, str]]) -> Snapshot:
    """Return a controller's state as metrics. No label's value comes from a caller."""
    snapshot = {name: Family("gauge", text) for name, text in _GAUGES.items()}

    def put(name: str, value: float | None, **labels: str) -> None:
        if value is not None:
            snapshot[f"cortex_{name}"].samples["", tuple(labels.items())] = value

    with controller.lock:
        for state in controller.models.values():
            model, plan, score = state.name, state.plan, state.score
            put("model_version", plan.latest.number if plan.latest else None, model=model)
            put("model_pinned", plan.pinned is not None, model=model)
            counts = Counter(serving=0, failed=0)  # always present, so that an alert sees them rise
            for each in state.versions():
                counts[each["state"]] += 1
                counts["failed"] += bool(each["error"]) and each["state"] == "serving"  # new files
            for name, count in counts.items():
                put("model_versions", count, model=model, state=name)
            if plan.is_rolling:
                put("rollout_compared", score.compared, model=model)
                put("rollout_agreement", score.agreement, model=model)
                put("rollout_largest_difference", score.largest_difference, model=model)
                for side, runs in (("candidate", score.candidate), ("current", score.current)):
                    put("rollout_requests", runs.requests, model=model, side=side)
                    put("rollout_errors", runs.errors, model=model, side=side)
                    put("rollout_latency_seconds", runs.latency, model=model, side=side)
    snapshot["cortex_model_events"] = Family(
        "counter",
        "Versions admitted, failed, promoted and rejected.",
        {("_total", (("model", x), ("event", y))): n for (x, y), n in list(events.items())},
    )
    if (poller := controller.poller).is_polling:
        age = monotonic() - poller.succeeded_at
        snapshot |= {
            "cortex_model_poll_age_seconds": gauge("Since storage was last listed in full.", age),
            "cortex_model_poll_duration_seconds": gauge("Of the last poll.", poller.seconds),
            "cortex_model_polls": Family(
                "counter",
                "Polls of storage, by result.",
                {("_total", (("result", x),)): n for x, n in poller.results.items()},
            ),
        }
    return snapshot
