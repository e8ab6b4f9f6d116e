"""`cortex.create_app`: the app and its door, for a WSGI server that is not ours."""

import atexit
import io
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import flask
from werkzeug.wsgi import ClosingIterator

from cortex.lib.admission import Admission
from cortex.lib.errors import HTTPError, ServerFault
from cortex.lib.metrics.ledger import Ledger
from cortex.lib.spec.target import load_spec
from cortex.lib.startup import start_api
from cortex.lib.storage.cache import DownloadCache
from cortex.lib.storage.stores import Stores
from cortex.serve.access import ALLOWED_HOSTS, Access
from cortex.serve.door import Door
from cortex.serve.embedded.arguments import Place, options_for
from cortex.serve.embedded.loopback import is_on_loopback
from cortex.serve.head import Head
from cortex.serve.protocols.http import Reply, error_reply
from cortex.serve.rehearsal import rehearse
from cortex.serve.workers.board import MODELS_AWAY

if TYPE_CHECKING:
    from cortex.lib.api import Api
    from cortex.lib.metrics.recorder import Recorder

Wsgi = Callable[[dict[str, Any], Any], Iterable[bytes]]

_FLUSH_SECONDS = 3.0
_FORKED = (
    "cortex.create_app ran before this process was forked; call it in each worker (no --preload)"
)


def create_app(
    target: Place | None = None, *, api: str | None = None, allow_pickle: bool = False
) -> flask.Flask:
    """The WSGI app of what `cortex serve TARGET` would serve. Raises StartError.

    As there, the project becomes the process's working directory.
    """
    options, stores = options_for(target, api, allow_pickle, is_server=True), Stores()
    cache = DownloadCache(options.cache_dir, stores)
    spec = load_spec(options.target, cache, options.variables, options.api)
    hosts = options.variables.get(ALLOWED_HOSTS, "").replace(",", " ").split()
    public, local = (Access(options.variables, on_loopback, hosts) for on_loopback in (False, True))
    served, recorder = start_api(
        spec, cache, options, rehearsal=rehearse, is_hollow=spec.kind != "realtime"
    )
    from cortex.serve import app  # only now may NumPy be imported
    from cortex.serve.equipment import equip
    from cortex.serve.tracing import start_tracing

    equip(served, options, stores)
    if served.supply:
        served.supply.follow()
    site = app.Site(public.keys is not None, options.state_dir)
    made = app.create_app(served, start_tracing(spec.name), site)
    made.wsgi_app = _Porch(made.wsgi_app, served, public, local, recorder)  # type: ignore[method-assign]
    return made


class _Porch:
    """Puts the door in front of the app, and is its `Host`."""

    def __init__(
        self, app: Wsgi, api: "Api", public: Access, local: Access, recorder: "Recorder"
    ) -> None:
        spec = api.spec
        self.record = api.record
        self._app = app
        self._api = api
        self._recorder = recorder
        self._pid = os.getpid()
        self._admission = Admission(spec.predictor.threads, spec.limits)
        self._ledger = Ledger(spec.name, spec.tracker.max_classes if spec.tracker else 100)
        self._public_door, self._local_door = Door(spec, public, self), Door(spec, local, self)
        atexit.register(self._close)

    def __call__(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        from cortex.serve.answering import Answer
        from cortex.serve.wsgi import Response, read_head

        head = read_head(environ)
        if os.getpid() != self._pid:  # the predictor's threads have not come along
            reply: Reply | Callable[[], Reply] | None = error_reply(ServerFault(_FORKED))
        else:
            door = self._local_door if is_on_loopback(environ) else self._public_door
            reply = door.receive(head) or self._read_body(environ, head, door)
        if reply is not None:
            whole = reply if isinstance(reply, Reply) else reply()
            return Response(Answer(head, whole))(environ, start_response)
        ticket = head.ticket
        assert ticket is not None
        try:
            body = self._app(environ, start_response)
        except BaseException:
            self._admission.release(ticket)
            raise
        if isinstance(body, tuple):  # it is whole
            self._admission.release(ticket)
            return body
        return ClosingIterator(body, lambda: self._admission.release(ticket))

    def unready(self) -> str | None:
        return None if self._api.ready else MODELS_AWAY

    def models_unready(self) -> str | None:
        return None if self._api.directory.is_ready() else "a model is not ready"

    def admit(self, head: Head) -> None:
        head.ticket = self._admission.admit(head.length)

    def metrics(self) -> bytes:
        from cortex.serve.vitals import vitals

        self._ledger.update(self._pid, 0, vitals(self._api, self._recorder, self._admission))
        return self._ledger.text({})

    def _read_body(self, environ: dict[str, Any], head: Head, door: Door) -> Reply | None:
        """Read the whole body and put the request in the queue, or return its refusal."""
        from cortex.serve.wsgi import read_body

        assert head.ticket is not None
        try:
            data = read_body(environ, self._api.spec.limits.max_body_size)
            self._admission.enqueue(head.ticket, len(data))
        except BaseException as error:
            self._admission.release(head.ticket)
            if isinstance(error, HTTPError):
                return door.refuse(head, error)
            raise
        environ["wsgi.input"] = io.BytesIO(data)
        return None

    def _close(self) -> None:
        if os.getpid() == self._pid:
            self._api.close(_FLUSH_SECONDS)
            self._recorder.close(_FLUSH_SECONDS)
