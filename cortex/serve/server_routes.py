"""Finds which of a server's APIs a request is for: by its path, or by the name in its body."""

import os
import random
from collections.abc import Sequence
from typing import TYPE_CHECKING

from cortex.config.server import ServerSpec
from cortex.config.splitter import Splitter
from cortex.core.http import HttpRequest, Route
from cortex.lib.client.settings import Task
from cortex.lib.errors import UnknownModel
from cortex.lib.wording import listing, quote
from cortex.serve.routes import ADMIN_NOT_FOUND, NOT_FOUND, RouteTable

if TYPE_CHECKING:  # the supervisor has these routes too, and must not import NumPy
    from cortex.core.api import Api

_random = random.Random()  # user code may seed the shared generator
os.register_at_fork(after_in_child=_random.seed)


class ServerRoutes:
    """Finds each request's route and API. All of an API's routes are also below `/NAME`.

    The routes at the top are those of the only API. With several, they are the server's own.
    """

    def __init__(self, server: ServerSpec) -> None:
        served = server.served
        self._tables = {spec.name: RouteTable(spec) for spec in served}
        self.top = served[0].name if len(served) == 1 else ""  # the API that has the top routes
        self._top_table = self._tables.get(self.top) or RouteTable(server.shared)
        self.has_console = self._top_table.has_console
        self._splitters = {
            path: splitter
            for splitter in server.splitters
            for path in (splitter.endpoint, f"/{splitter.name}/predict")
        }
        # The API of each endpoint that is its alone, as `networking.endpoint` is.
        self._owners = {
            path: spec.name
            for spec in served
            for path in self._tables[spec.name].endpoints
            if path == spec.endpoint or path not in ("/", "/predict")
        }
        self.endpoints = {*self._top_table.endpoints, *self._owners, *self._splitters}
        self.endpoints.update(f"/{name}/predict" for name in self._tables)

    def find(self, request: HttpRequest) -> Route:
        """Return a request's route, and set its `api`, which is "" for the server's own routes."""
        path = request.trimmed_path()
        if splitter := self._splitters.get(path):
            return self._split(request, splitter)
        if not self.top and (owner := self._owners.get(path)):
            return self._find_in(owner, request, path)
        request.api, route = self.top, self._top_table.find(request, path)
        if route is not NOT_FOUND and route is not ADMIN_NOT_FOUND:
            return route
        name, _, rest = path[1:].partition("/")
        if name in self._tables:
            if (own := self._find_in(name, request, f"/{rest}")) is not NOT_FOUND:
                request.prefix = f"/{name}"
                return own
            request.api = self.top
        # Below an endpoint are its signature and the results of its async requests.
        if not self.top and (owner := self._owners.get(path.rpartition("/")[0])):
            return self._find_in(owner, request, path)
        return route

    def _find_in(self, name: str, request: HttpRequest, path: str) -> Route:
        request.api = name
        return self._tables[name].find(request, path)

    def _split(self, request: HttpRequest, splitter: Splitter) -> Route:
        """Draw the API that is to answer by the weights, and whether a shadow gets a copy."""
        answering = [share for share in splitter.apis if not share.shadow]
        (chosen,) = _random.choices(answering, [share.weight for share in answering])
        route = self._find_in(chosen.name, request, "/predict")
        for share in splitter.apis:
            if share.shadow and route.kind == "call" and _random.randrange(100) < share.weight:
                request.shadow = share.name
        return route


def addressed_api(apis: Sequence["Api"], name: str | None, task: Task | None) -> "Api":
    """Return the API that has that name, or a model of that name, or else the only one for a task.

    Raises UnknownModel. It never waits.
    """
    found = [api for api in apis if api.spec.name == name]
    found = found or [api for api in apis if name and _has_model(api, name)]
    found = found or [api for api in apis if task and _does_task(api, task)]
    if len(found) == 1:
        return found[0]
    names = [api.spec.name for api in found or apis]
    if found:
        problem = f"each of {listing(names)} could answer"
    elif name:
        problem = f"no model named {quote(name)}; the server has the APIs {listing(names)}"
    else:
        problem = f"the server has the APIs {listing(names)}"
    raise UnknownModel(f"{problem}; name one at the start of the path, as in /{names[0]}/predict")


def _has_model(api: "Api", name: str) -> bool:
    if repository := api.predictor().repository:
        return any(entry.name == name for entry in repository.entries())
    return name in api.models.models and not api.models.single


def _does_task(api: "Api", task: Task) -> bool:
    models = () if api.predictor().has_code else api.models.loaded().values()
    return any(model.task is task for model in models)
