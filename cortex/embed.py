"""Runs an API inside the caller's own process: `cortex.load` and `cortex.create_app`.

Imports that need NumPy are made inside functions, after the API has set its number of threads.
"""

import atexit
import importlib
import io
import json
import os
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from cortex.config.options import RunOptions, cache_folder, state_folder, statsd_address
from cortex.config.target import load_spec
from cortex.core.context import call
from cortex.core.environment import ProjectEnvironment
from cortex.core.http import JSON, body_too_large, request_id
from cortex.core.startup import open_api, start_api
from cortex.lib.errors import HTTPError, InputError, PredictorError, SpecError
from cortex.lib.storage.cache import DownloadCache
from cortex.serve.access import ALLOWED_HOSTS, Access

if TYPE_CHECKING:
    import flask

    from cortex.core.api import Api

_Target = str | os.PathLike[str] | None
_YES = ("1", "true", "t", "yes", "y", "on")


def load(
    target: _Target = None, *, api: str | None = None, allow_pickle: bool = False
) -> "LoadedApi":
    """Load what `cortex serve TARGET` would serve, in this process. Raises StartError.

    It opens no port, sends no metrics and does not look for new versions.
    """
    options = _options(target, api, allow_pickle, is_server=False)
    cache, environment = DownloadCache(options.cache_dir), ProjectEnvironment()
    spec = load_spec(options.target, cache, options.variables, options.api)
    if spec.runs_only_in_jobs:
        raise SpecError(f"{spec.name} runs jobs, and answers no requests; see `cortex job submit`")
    importlib.invalidate_caches()
    with environment.activate(), ExitStack() as stack:
        opened = stack.enter_context(open_api(spec, cache, options, state_dir=options.state_dir))
        return LoadedApi(opened, environment, stack.pop_all())


def create_app(
    target: _Target = None, *, api: str | None = None, allow_pickle: bool = False
) -> "flask.Flask":
    """Return a WSGI app that serves what `cortex serve TARGET` would. Raises StartError.

    The project becomes the process's working directory. Call this after any fork.
    """
    options = _options(target, api, allow_pickle, is_server=True)
    cache = DownloadCache(options.cache_dir)
    spec = load_spec(options.target, cache, options.variables, options.api)
    hosts = options.variables.get(ALLOWED_HOSTS, "").replace(",", " ").split()
    public, local = (Access(options.variables, on_loopback, hosts) for on_loopback in (False, True))
    served = start_api(spec, cache, options, queue_only=spec.kind != "realtime")

    from cortex.serve.served_api import prepare_to_serve
    from cortex.serve.wsgi import WsgiMiddleware

    prepare_to_serve(served, options, cache.stores)
    served.models.follow(served.executor.is_spare)
    middleware = WsgiMiddleware(served, public, local)
    atexit.register(middleware.close)
    return middleware.app


class LoadedApi:
    """An API that `cortex.load` has loaded. It is closed by `close`, by `with` or when dropped."""

    def __init__(self, api: "Api", environment: ProjectEnvironment, stack: ExitStack) -> None:
        self.name = api.spec.name
        self._api = api
        self._environment = environment
        self._close = weakref.finalize(self, stack.close)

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
        if not self._close.alive:
            raise ValueError(f"{self.name} has been closed")
        body, content_type = _body_of(payload)
        named = {"content-type": content_type} | {k.lower(): x for k, x in (headers or {}).items()}
        chosen = {"model": model, "version": version, **(query_params or {})}
        query = [(key, str(value)) for key, value in chosen.items() if value is not None]
        with self._environment.activate():
            try:
                return self._post(body, named, query)
            finally:
                self._api.executor.background.wait()

    def close(self) -> None:
        """Unload the predictor and its models."""
        self._close()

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


def _body_of(payload: Any) -> tuple[bytes, str]:
    """Return the body and the content type with which a payload is sent."""
    if isinstance(payload, bytes | bytearray | memoryview):
        return bytes(payload), "application/octet-stream"
    if hasattr(payload, "getexif"):
        from PIL import ImageOps  # optional, and loaded already if this is an image

        upright = ImageOps.exif_transpose(payload)
        upright = upright.convert("RGB") if upright.mode in ("CMYK", "YCbCr") else upright
        upright.save(file := io.BytesIO(), "PNG", compress_level=1)
        return file.getvalue(), "image/png"
    try:
        return json.dumps(payload, default=_to_json).encode(), JSON  # which keeps NaN
    except (TypeError, ValueError) as error:
        raise InputError(f"the payload has no JSON form: {error}") from None


def _to_json(value: Any) -> Any:
    """Convert a data frame, an array or a record to values that `json` can write."""
    from cortex.lib.tensor.arrays import as_array
    from cortex.lib.tensor.json_codec import write_json
    from cortex.lib.tensor.results import as_mapping

    if hasattr(value, "iterrows"):  # a frame whose columns have no names is a matrix
        has_names = all(isinstance(name, str) for name in value.columns)
        return value.to_dict("records") if has_names else as_array(value).tolist()
    if hasattr(value, "to_dict") and all(isinstance(x, str) for x in getattr(value, "index", [0])):
        return value.to_dict()  # one row of a frame
    if hasattr(value, "__array__"):
        return as_array(value).tolist()
    if hasattr(value, "model_dump"):
        return value.model_dump(by_alias=True)
    if (fields := as_mapping(value)) is not value:
        return fields
    try:
        return json.loads(write_json(value))
    except HTTPError:
        raise TypeError(f"it holds a value of type {type(value).__name__}") from None


def _options(
    target: _Target, api: str | None, allow_pickle: bool, *, is_server: bool
) -> RunOptions:
    """Return the options, with defaults from the variables that `cortex serve` reads."""
    environ = dict(os.environ)
    try:
        host, port = statsd_address(environ.get("CORTEX_STATSD"))
    except ValueError as error:
        raise SpecError(f"CORTEX_STATSD: {error}") from None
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
        statsd_host=host,
        statsd_port=port,
        state_dir=state_folder(environ.get("CORTEX_STATE_DIR")),
        json_log=False,
        log_config=None,
        keeps_stdout=False,
    )
