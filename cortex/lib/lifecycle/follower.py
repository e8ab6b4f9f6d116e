"""A worker's side of the lifecycle: it keeps its catalogue as the keeper's plans say."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

from cortex.lib.lifecycle.protocol import Follow, Plan, Plans, Steward
from cortex.lib.lifecycle.rollout import Rollout, Shadow
from cortex.lib.lifecycle.routes import FirstUseCheck, Routes
from cortex.lib.lifecycle.shelf import Shelf
from cortex.lib.model.catalogue import Catalogue
from cortex.lib.model.edition import Edition
from cortex.lib.spec.api_spec import ApiSpec, ModelsSpec
from cortex.lib.storage.bundles import Bundles


class Follower:
    def __init__(
        self,
        spec: ApiSpec,
        models: ModelsSpec,
        bundles: Bundles,
        connect: Callable[[Follow], Steward],
    ) -> None:
        self.catalogue = Catalogue({})
        self.shelf = Shelf(bundles, models.cache_size, models.disk_cache_size)
        self.trials: SimpleQueue[Edition] = SimpleQueue()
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

    def serving(self) -> list[Edition]:
        """Each model's, its newest first."""
        with self._lock:
            return [each for x in self._routes.values() for each in reversed(x.plan.serving)]

    def passed(self, edition: Edition) -> None:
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


def _editions(plan: Plan) -> tuple[Edition, ...]:
    return (*plan.serving, plan.trial) if plan.trial else plan.serving
