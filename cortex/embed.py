"""Runs APIs inside the caller's own process: `cortex.load` and `cortex.create_app`.

Imports that need NumPy are made inside functions, after the API has set its number of threads.
"""

import atexit
import importlib
import os
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from cortex.config.options import CACHE_DAYS, RunOptions, cache_folder, state_folder, statsd_address
from cortex.config.server import load_server
from cortex.config.spec import ApiSpec
from cortex.core.context import call
from cortex.core.environment import ProjectEnvironment
from cortex.core.http import body_too_large, request_id
from cortex.core.startup import open_apis, start_apis
from cortex.lib.errors import HTTPError, PredictorError, SpecError
from cortex.lib.storage.cache import DownloadCache
from cortex.lib.wording import listing, quote, suggest
from cortex.serve.access import ALLOWED_HOSTS, Access

if TYPE_CHECKING:
    import flask

    from cortex.core.api import Api
    from cortex.core.group import ApiGroup

_Target = str | os.PathLike[str] | None
_YES = ("1", "true", "t", "yes", "y", "on")


def load(
    target: _Target = None, *, api: str | None = None, allow_pickle: bool = False
) -> "LoadedApi":
    """Load what `cortex serve TARGET` would serve, in this process. Raises StartError.

    It opens no port, sends no metrics and does not look for new versions. Of several APIs, each is
    an item of the result: `load()["search"]`.
    """
    options = _options(target, api, allow_pickle, is_server=False)
    cache, environment = DownloadCache(options.cache_dir), ProjectEnvironment()
    server = load_server(options, cache)
    if len(server.names) == 1:
        _require_requests(server.shared)
    importlib.invalidate_caches()
    with environment.activate(), ExitStack() as stack:
        group = stack.enter_context(open_apis(server, cache, options, state_dir=options.state_dir))
        return LoadedApi(_Loaded(group, environment, stack.pop_all()), server.names)


def create_app(
    target: _Target = None, *, api: str | None = None, allow_pickle: bool = False
) -> "flask.Flask":
    """Return a WSGI app that serves what `cortex serve TARGET` would. Raises StartError.

    The project becomes the process's working directory. Call this after any fork.
    """
    options = _options(target, api, allow_pickle, is_server=True)
    cache = DownloadCache(options.cache_dir)
    server = load_server(options, cache)
    hosts = options.variables.get(ALLOWED_HOSTS, "").replace(",", " ").split()
    public, local = (Access(options.variables, on_loopback, hosts) for on_loopback in (False, True))
    group = start_apis(server, cache, options, only_realtime=True)

    from cortex.serve.served_api import prepare_to_serve
    from cortex.serve.tracing import start_tracing
    from cortex.serve.wsgi import WsgiMiddleware

    tracing = start_tracing(server.shared.name)
    prepare_to_serve(group, options, cache.stores, tracing)
    group.follow()
    middleware = WsgiMiddleware(group, public, local, tracing)
    atexit.register(middleware.close)
    return middleware.app


class _Loaded:
    """Holds what one call of `load` has loaded, until `close` or until nothing refers to it."""

    def __init__(
        self, group: "ApiGroup", environment: ProjectEnvironment, stack: ExitStack
    ) -> None:
        self.group = group
        self.environment = environment
        self.close = weakref.finalize(self, stack.close)


class LoadedApi:
    """One or several APIs from `cortex.load`. `close`, `with` or dropping it unloads them all."""

    def __init__(self, loaded: _Loaded, names: tuple[str, ...]) -> None:
        self.names = names
        self.name = ", ".join(names)
        self._loaded = loaded

    def __getitem__(self, name: str) -> "LoadedApi":
        """Return the API of that name."""
        if name not in (apis := self._loaded.group.apis):
            raise KeyError(f"no API named {quote(name)}; {suggest(name, apis)}")
        _require_requests(apis[name].spec)
        return LoadedApi(self._loaded, (name,))

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    @property
    def _api(self) -> "Api":
        if len(self.names) > 1:
            choice = 'load(...)["NAME"]'
            raise SpecError(f"there are the APIs {listing(self.names)}; choose one, as in {choice}")
        return self._loaded.group.apis[self.name]

    @property
    def example(self) -> Any:
        """Return a payload that works, as `GET /predict` offers it, or None."""
        return self._api.predictor().example()

    def predict(
        self,
        payload: Any,
        *,
        model: str | None = None,
        version: str | int | None = None,
        query_params: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Any:
        """Return what a caller of `POST /predict` would get. A stream is the list of its chunks.

        Bytes are sent as they are, an image as a PNG, and anything else as JSON. Raises HTTPError,
        from the predictor's own exception if there is one.
        """
        from cortex.core.values import body_of

        if not self._loaded.close.alive:
            raise ValueError(f"{self.name} has been closed")
        body, content_type = body_of(payload)
        named = {"content-type": content_type} | {k.lower(): x for k, x in (headers or {}).items()}
        chosen = {"model": model, "version": version, **(query_params or {})}
        query = [(key, str(value)) for key, value in chosen.items() if value is not None]
        with self._loaded.environment.activate():
            try:
                return self._post(body, named, query)
            finally:
                self._loaded.group.wait_for_background()

    def close(self) -> None:
        """Unload the predictors and their models."""
        self._loaded.close()

    def __enter__(self) -> "LoadedApi":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<cortex.LoadedApi {self.name}>"

    def _post(self, body: bytes, headers: dict[str, str], query: list[tuple[str, str]]) -> Any:
        """Send a request with no time limit, so that a debugger may stop in the predictor."""
        from cortex.core.dry_run import cause_of, content_of, predict_request

        api, id = self._api, request_id(headers.get("x-request-id"))
        http, protocol = predict_request(api, id, body, headers, query)
        try:
            if len(body) > api.spec.limits.max_body_size:
                raise body_too_large(api.spec.limits.max_body_size)
            protocol.decode(http, api)
            content = content_of(reply := call(api.submit, http).value)
        except HTTPError as error:
            status = protocol.encode_error(error, http, api).status
            cause = error.cause if isinstance(error, PredictorError) else None
            raise HTTPError(status, cause_of(error)) from cause
        finally:
            http.is_gone = True
        if reply.status >= 400:  # the predictor's own response
            raise HTTPError(min(reply.status, 599), str(content))
        return content


def _require_requests(spec: ApiSpec) -> None:
    if spec.runs_only_in_jobs:
        raise SpecError(f"{spec.name} runs jobs, and answers no requests; see `cortex job submit`")


def _options(
    target: _Target, api: str | None, allow_pickle: bool, *, is_server: bool
) -> RunOptions:
    """Return the options, with defaults from the variables that `cortex serve` reads."""
    environ = dict(os.environ)
    try:
        host, port = statsd_address(environ.get("CORTEX_STATSD"))
    except ValueError as error:
        raise SpecError(f"CORTEX_STATSD: {error}") from None
    days = os.environ.get("CORTEX_CACHE_DAYS", "").strip()
    return RunOptions(
        target=os.fspath(target or environ.get("CORTEX_API_SPEC") or "."),
        api=api or environ.get("CORTEX_API_NAME") or None,
        cache_dir=cache_folder(environ.get("CORTEX_CACHE_DIR")),
        project_dir=None,
        model_dir=None,
        install=False,
        allow_pickle=allow_pickle or environ.get("CORTEX_ALLOW_PICKLE", "").strip().lower() in _YES,
        owns_tf_serving=is_server,
        variables=environ,
        more_targets=(),
        has_siblings=False,
        statsd_host=host,
        statsd_port=port,
        state_dir=state_folder(environ.get("CORTEX_STATE_DIR")),
        json_log=False,
        log_config=None,
        keeps_stdout=False,
        cache_days=int(days) if days.isdecimal() else CACHE_DAYS,
    )
