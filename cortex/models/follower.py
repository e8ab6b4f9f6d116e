"""One model as a worker serves it: from "latest", a number or a label to a leased version."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

from cortex.config.predictor_spec import ModelSpec, ModelsSpec
from cortex.config.spec import ApiSpec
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
from cortex.lib.storage.cache import DownloadCache
from cortex.lib.wording import listing, quote
from cortex.models.cache import ModelCache, Withdrawn
from cortex.models.protocol import ApplyPlans, ControllerClient, Plan, Plans
from cortex.models.rollout import Rollout, Shadow
from cortex.models.version import LATEST, Catalogue, Holder, ModelVersion, Revision, version_number

# How long a call waits for the version that is to stand in for one that has failed.
STAND_IN_SECONDS = 10.0
_MAX_TRIES = 12

# Raises StartError if a call may not have that edition.
FirstUseCheck = Callable[[Revision, Holder], None]


class Routes:
    """The model's `Versions`. Calls read it with no lock, as each change is one assignment."""

    def __init__(
        self,
        model: ModelSpec,
        name: str,
        shelf: ModelCache,
        steward: ControllerClient,
        check: FirstUseCheck,
    ) -> None:
        self.plan = Plan()
        self.rollout: Rollout | None = None
        self._name = name  # as callers know it
        self._model = model.name
        self._labels = dict(model.choice.labels)
        self._shelf = shelf
        self._steward = steward
        self._check = check
        self._checked: set[str] = set()  # keys that have passed that check
        self._table: dict[str, Revision] = {}
        self._reported: set[str] = set()  # keys that the keeper knows to load
        self._changed = threading.Condition()

    def follow(self, plan: Plan) -> None:
        table = {each.version: each for each in plan.serving}
        table |= {label: table[x] for label, x in self._labels.items() if x in table}
        with self._changed:
            self._table = table | ({LATEST: plan.serving[-1]} if plan.serving else {})
            self._reported &= {each.key for each in plan.serving}
            self._checked &= {each.key for each in plan.serving}
            self.plan = plan
            self._changed.notify_all()

    def lease(self, asked: str, holder: Holder, chosen: Revision | None = None) -> ModelVersion:
        if holder.candidate is not None and self._means(asked, holder.candidate):
            try:
                return self._shelf.take(holder.candidate, holder)
            except (Withdrawn, StartError) as problem:
                raise _for_a_caller(problem) from None
        for _ in range(_MAX_TRIES):
            edition = chosen or self._table.get(asked) or self._find(asked, holder.may_block)
            watch = None
            if (rollout := self.rollout) and holder.is_live and not chosen:
                edition, watch = rollout.route() if asked.lower() == LATEST else (edition, None)
            try:
                if edition.key not in self._checked:
                    if not holder.may_block:
                        raise WouldBlock
                    self._check(edition, holder)
                    self._checked.add(edition.key)
                version = self._shelf.take(
                    edition, holder, self._loaded if holder.is_live else None
                )
            except Withdrawn:
                chosen = None
            except StartError as problem:
                self._reported.discard(edition.key)
                if not self._steward.report(edition, problem):
                    raise _for_a_caller(problem) from None
                if not self._wait_until_replaced(edition, holder):
                    break
                chosen = None
            else:
                if watch is not None:
                    holder.watches = [*(holder.watches or ()), watch]
                return version
        raise Unavailable(f"the versions of {quote(self._name)} are changing; try again")

    def resolve(self, asked: str) -> str:
        return (self._table.get(asked) or self._find(asked)).version

    def is_loaded(self, asked: str) -> bool:
        if not self._table and self.plan.trial:
            return False
        return (self._table.get(asked) or self._find(asked)).key in self._shelf.warm

    def latest(self) -> ModelVersion | None:
        edition = self._table.get(LATEST)
        return self._shelf.warm.get(edition.key) if edition else None

    def listed(self) -> list[tuple[str, int]]:
        return [(each.version, each.timestamp) for each in self.plan.serving]

    def is_available(self) -> bool:
        version = self.latest()
        return (
            (not version.loaded or version.loaded.is_available()) if version else bool(self._table)
        )

    def successor(self, used: ModelVersion, error: HTTPError) -> ModelVersion | None:
        return used if used.model.recover(error) else None

    def _means(self, asked: str, candidate: Revision) -> bool:
        return candidate.model == self._model and self._spelt(asked) in (LATEST, candidate.version)

    def _spelt(self, asked: str) -> str:
        asked = asked.strip().lower()
        number = version_number(asked)
        return self._labels.get(asked, asked) if number is None else str(number)

    def _find(self, asked: str, may_block: bool = True) -> Revision:
        wanted = self._spelt(asked)
        if not self._table and self.plan.trial:
            if not may_block:
                raise WouldBlock
            with self._changed:
                self._changed.wait_for(lambda: self._table or not self.plan.trial, STAND_IN_SECONDS)
        if edition := (table := self._table).get(wanted):
            return edition
        if not table:
            raise UnknownModel(f"{quote(self._name)} has no version that serves; see GET /models")
        raise UnknownModel(
            f"{quote(self._name)} has no version {quote(asked)}; it serves {listing(table)}"
        )

    def _wait_until_replaced(self, edition: Revision, holder: Holder) -> bool:
        """Waits for a trial that is to replace the edition. Gives False if that takes too long."""

        def is_over() -> bool:
            return edition not in self.plan.serving or not self.plan.trial

        if is_over():
            return True
        holder.let_go()  # the trial may need the room
        with self._changed:
            return self._changed.wait_for(is_over, STAND_IN_SECONDS)

    def _loaded(self, edition: Revision) -> None:
        if edition.key not in self._reported and edition in self.plan.serving:
            self._reported.add(edition.key)
            self._steward.report(edition, None)


def _for_a_caller(problem: Exception) -> BaseException:
    if isinstance(problem, UserCodeError) and problem.__cause__:  # the predictor may expect it
        return problem.__cause__
    if isinstance(problem, StorageError | Inconclusive | Withdrawn):
        return Unavailable("the model cannot be fetched at the moment; try again", str(problem))
    return ModelFailure(str(problem))


# A worker's side of the lifecycle: it keeps its catalogue as the keeper's plans say.


class Follower:
    def __init__(
        self,
        spec: ApiSpec,
        models: ModelsSpec,
        bundles: DownloadCache,
        connect: Callable[[ApplyPlans], ControllerClient],
    ) -> None:
        self.catalogue = Catalogue({})
        self.shelf = ModelCache(bundles, models.cache_size, models.disk_cache_size)
        self.trials: SimpleQueue[Revision] = SimpleQueue()
        self.shadow: Shadow | None = None
        self.check_first_use: FirstUseCheck = lambda edition, holder: None  # set before any plan
        self._spec = spec
        self._models = models
        self._lock = threading.Condition()  # guards the three below
        self._routes: dict[str, Routes] = {}
        self._passed: dict[str, str] = {}  # by model, the key of the trial that has passed here
        self._withheld: dict[str, Plan | None] = {}  # the plans of models that are unloaded
        self.steward = connect(self._follow)

    def plan(self, model: str) -> Plan:
        routes = self._routes.get(model)
        return routes.plan if routes else Plan()

    def serving(self) -> list[Revision]:
        """Each model's, its newest first."""
        with self._lock:
            return [each for x in self._routes.values() for each in reversed(x.plan.serving)]

    def passed(self, edition: Revision) -> None:
        """Only now may its rollout reach this worker, which may have started during it."""
        with self._lock:
            if (routes := self._routes.get(edition.model)) and routes.plan.trial == edition:
                self._passed[edition.model] = edition.key
                self._set_rollout(edition.model, routes)

    def withhold(self, model: str) -> None:
        """It is neither served nor held in memory, and no new version is tried, until `restore`."""
        with self._lock:
            if routes := self._routes.get(model):
                plan = routes.plan
                self._follow({model: None})
                self._withheld[model] = plan

    def restore(self, model: str) -> None:
        with self._lock:
            if model in self._withheld:
                self._follow({model: self._withheld.pop(model)})

    def wait_for_change(self, model: str, plan: Plan) -> None:
        with self._lock:
            self._lock.wait_for(lambda: self.plan(model) != plan)

    def knows(self, model: str) -> bool:
        return model in self._routes or model in self._withheld

    def _follow(self, plans: Plans) -> None:
        """It takes no time, so a rollback never waits for a load."""
        with self._lock:
            for name, plan in plans.items():
                if name in self._withheld:
                    self._withheld[name] = plan
                    continue
                routes = self._routes.get(name) or self._add(name)
                before, after = routes.plan, plan or Plan()
                self.shelf.want(_editions(after))
                routes.follow(after)
                if after.trial != before.trial:
                    self._passed.pop(name, None)
                    if after.trial:
                        self.trials.put(after.trial)
                self._set_rollout(name, routes)
                self.shelf.unwant(_editions(before))
                if plan is None:
                    del self._routes[name], self.catalogue.models[name]
            self._lock.notify_all()

    def _add(self, name: str) -> Routes:
        model, shown = self._models.of(name), self._spec.shown(name)
        routes = Routes(model, shown, self.shelf, self.steward, self.check_first_use)
        self._routes[name] = self.catalogue.models[name] = routes
        return routes

    def _set_rollout(self, name: str, routes: Routes) -> None:
        plan, old, spec = routes.plan, routes.rollout, self._spec.rollout
        if spec and self.shadow and plan.trial and plan.is_rolling and name in self._passed:
            if old and (old.current, old.candidate) == (plan.serving[-1], plan.trial):
                return
            routes.rollout = Rollout(plan.serving[-1], plan.trial, spec, self.shadow)
        else:
            routes.rollout = None
        if old:
            old.is_over = True


def _editions(plan: Plan) -> tuple[Revision, ...]:
    return (*plan.serving, plan.trial) if plan.trial else plan.serving
