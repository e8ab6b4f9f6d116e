"""Takes a request from an engine to the dispatcher of its API, the same for every transport.

An engine calls `admit` on the headers, `receive` as the body arrives, and `dispatch` once that is
whole. None of them blocks. The request's `respond` is called once, and the engine then calls
`conclude` and sends the reply.

A request that names its API only in its body, as gRPC's and OpenAI's do, is admitted twice: under
the server's limits while it arrives, and then under those of its API.
"""

import math
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic
from typing import TYPE_CHECKING

from cortex.config.server import ServerSpec
from cortex.core.http import HttpRequest, Reply, Route, predict_route
from cortex.lib.errors import CallerGone, HTTPError, TimedOut
from cortex.lib.metrics.prometheus import Outcome
from cortex.lib.threads import ThreadPool
from cortex.serve.access import Access
from cortex.serve.api_dispatch import ApiDispatcher, Host
from cortex.serve.server_routes import ServerRoutes, addressed_api
from cortex.serve.tracing import Tracing

if TYPE_CHECKING:  # the supervisor has a dispatcher too, and must not import NumPy
    from cortex.compat.cortex.probes import InFlight
    from cortex.core.api import Api

_NO_CHECKS = Access({}, False, ())  # for the copy of a request that has passed them


class Dispatcher:
    """Gives each of a process's requests to its API. With no loaded `apis`, it admits none."""

    def __init__(
        self,
        server: ServerSpec,
        access: Access,
        host: Host,
        apis: Sequence["Api"] = (),
        tracing: Tracing | None = None,
        in_flight_files: "InFlight | None" = None,
    ) -> None:
        self.routes = ServerRoutes(server)
        self.limits = server.shared.limits
        self.pool = ThreadPool("cortex-io")  # for work that may wait long: loads and streams
        self.refused = Counter[str]()  # by API, the predictions that got 503 as none is loaded
        new = partial(ApiDispatcher, access, host, self.pool, tracing, in_flight_files)
        loaded = {api.spec.name: api for api in apis}
        self.by_api: dict[str, ApiDispatcher] = {}
        for spec in server.served:
            api = loaded.get(spec.name)
            record = api.recorder.record if api else partial(self._count_refusal, spec.name)
            self.by_api[spec.name] = new(spec, [api] if api else [], record)
        if not self.routes.top:  # The server's own routes belong to no API's metrics.
            self.by_api[""] = new(server.shared, apis, lambda _: None)
        self._top = self.by_api[self.routes.top]

    def close(self) -> None:
        """Let the threads of its pools end once they are idle."""
        self.pool.close()
        for each in self.by_api.values():
            each.close()

    def admit(self, request: HttpRequest, access: Access | None = None) -> bool:
        """Decide on a request by its headers. Return whether its body is wanted."""
        route = self._route(request)
        if not request.api and route.model in self.by_api:
            request.api = str(route.model)
        elif not request.api or route.is_addressed_by_body:
            request.forward = partial(self._forward, access)
        return self.by_api[request.api].admit(request, access)

    def check_access(self, request: HttpRequest, access: Access | None = None) -> None:
        """Raise HTTPError if the caller may not use the request's route."""
        self._of(request).check_access(request, access)

    def refuse(self, request: HttpRequest, error: HTTPError) -> None:
        """Answer with an error that has kept a request from being served."""
        self._route(request)
        self._of(request).refuse(request, error)

    def receive(self, request: HttpRequest, size: int) -> None:
        """Count the bytes of a body that have arrived. Cancel the request if they do not fit."""
        try:
            self._of(request).admission.grow(request, size)
        except HTTPError as error:
            request.cancel(error)

    def dispatch(self, requests: Sequence[HttpRequest]) -> None:
        """Start on admitted requests, whose `data` is now whole."""
        if self.routes.top:
            self._top.dispatch(requests)
            return
        by_api: dict[str, list[HttpRequest]] = {}
        for request in requests:
            by_api.setdefault(request.api, []).append(request)
            if request.shadow and (copy := self._admit_shadow(request, request.shadow)):
                by_api.setdefault(copy.api, []).append(copy)
        for name, its_requests in by_api.items():
            self.by_api[name].dispatch(its_requests)

    def conclude(self, request: HttpRequest) -> None:
        """Give a reply its last headers, report it, and free what its request holds."""
        self._of(request).conclude(request)

    def release(self, request: HttpRequest) -> None:
        """Free all that an answered request holds. `conclude` does so; a second call is safe."""
        self._of(request).release(request)

    def is_held(self, request: HttpRequest) -> bool:
        """Tell whether a request still has its place in a queue."""
        return request in self._of(request).admission.requests

    def encode_error(self, error: HTTPError, request: HttpRequest) -> Reply:
        """Return an error's reply in the form of the request's protocol."""
        return self._of(request).encode_error(error, request)

    def check_timeouts(self, now: float) -> None:
        """Cancel the requests that have passed a time limit. The engine calls it periodically."""
        for each in self.by_api.values():
            each.check_timeouts(now)

    def is_backed_up(self) -> bool:
        """Tell whether the engine may pause, as the server's only API has a deep queue."""
        return bool(self.routes.top) and self._top.is_backed_up()

    def in_flight(self) -> list[HttpRequest]:
        """Return the requests that have been admitted and not yet answered in full."""
        return [request for each in self.by_api.values() for request in each.in_flight()]

    def admitted(self) -> int:
        """Return how many requests the APIs have admitted since the process started."""
        return sum(each.admission.admitted for name, each in self.by_api.items() if name)

    def _route(self, request: HttpRequest) -> Route:
        """Find a request's route and API. One that has not come by HTTP has its route already."""
        if request.route is None:
            request.route = self.routes.find(request)
        request.api = request.api or self.routes.top
        return request.route

    def _of(self, request: HttpRequest) -> ApiDispatcher:
        return self.by_api.get(request.api, self._top)

    def _count_refusal(self, api: str, outcome: Outcome) -> None:
        self.refused[api] += outcome.status == 503

    def _forward(self, access: Access | None, request: HttpRequest) -> bool:
        """Pass a request on to the API that it names. Return False if it is for none of them."""
        source, route = self._of(request), request.route
        apis = source.apis
        name = route.model
        if name is None and (read := source.name_reader(route)):
            name = read(request, source.spec, apis)
        kind = request.route.kind  # `read` may have changed the route
        if name is None and (kind == "query" or (kind == "admin" and request.method == "GET")):
            return False
        api = apis[0] if request.api else addressed_api(apis, name, route.task)
        if source.hand_over(request):
            request.api, request.is_whole, request.length = api.spec.name, True, len(request.data)
            if (target := self.by_api[request.api]).admit(request, access):
                if request.is_gone:  # It was cancelled while it belonged to neither.
                    request.cancel(request.why_gone())
                else:
                    target.dispatch([request])
        return True

    def _admit_shadow(self, request: HttpRequest, name: str) -> HttpRequest | None:
        """Return a copy of a request for a splitter's shadow, unless that API has no room."""
        copy = HttpRequest(
            *(request.method, f"/{name}/predict", request.query_string, request.client),
            *(len(request.data), request.arrived, self._discard_reply, request.data),
            is_whole=True,
            id=request.id,
            headers=request.headers,
        )
        shadow = self.by_api[name]
        copy.api, copy.route = name, predict_route(shadow.spec)
        return copy if shadow.admit(copy, _NO_CHECKS) else None

    def _discard_reply(self, request: HttpRequest) -> None:
        self.conclude(request)
        if stream := request.stream:
            self.pool.start(_read_until, request.deadline or math.inf, stream)


def _read_until(deadline: float, stream: Generator[bytes]) -> None:
    with suppress(HTTPError), closing(stream):
        for _ in stream:
            if monotonic() > deadline:
                break


def serve_and_wait(
    dispatcher: Dispatcher,
    request: HttpRequest,
    read: Callable[[], bytes],
    interrupt: Callable[[], object] | None = None,
    access: Access | None = None,
) -> None:
    """Serve a request on the calling thread, as gRPC streams, FlatBuffers and WSGI do.

    It returns once the request has its reply, which the caller must conclude and send.
    `read` gives the body or raises HTTPError, and is called only if the request is admitted.
    `interrupt` makes `read` return early, if another thread cancels the request meanwhile.
    """
    answered, is_reading = SimpleQueue[None](), False

    def respond(_: HttpRequest) -> None:
        if is_reading and interrupt:
            interrupt()
        answered.put(None)

    request.respond = respond
    if dispatcher.admit(request, access):
        try:
            is_reading = True
            try:
                request.data = read()
            finally:
                is_reading = False
        except (HTTPError, OSError) as error:
            request.cancel(error if isinstance(error, HTTPError) else CallerGone())
        else:
            dispatcher.dispatch([request])
    try:
        answered.get(timeout=request.deadline and max(request.deadline - monotonic(), 0))
    except Empty:
        if request.on_done:  # a stream that has begun has no `on_done`, and times its own chunks
            request.cancel(TimedOut())
        answered.get()
