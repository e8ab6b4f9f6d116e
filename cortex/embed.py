"""The options of an API that no command line has started."""

import atexit
import importlib
import io
import json
import os
import sys
import threading
import weakref
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import ModuleType, TracebackType
from typing import TYPE_CHECKING, Any

from cortex.config.options import RunOptions, cache_folder, state_folder, statsd_address
from cortex.config.target import load_spec
from cortex.core.context import call
from cortex.core.http import JSON, body_too_large, request_id
from cortex.core.startup import start_api
from cortex.lib.errors import HTTPError, InputError, PredictorError, SpecError
from cortex.lib.storage.cache import DownloadCache
from cortex.lib.storage.stores import Stores
from cortex.serve.access import ALLOWED_HOSTS, Access
from cortex.serve.rehearsal import rehearse
from cortex.tools.check import loaded

Place = str | os.PathLike[str]

_YES = ("1", "true", "t", "yes", "y", "on")


def options_for(
    target: Place | None, api: str | None, allow_pickle: bool, *, is_server: bool
) -> RunOptions:
    """What is not given comes from the variables that `cortex serve` reads. Raises SpecError."""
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


# Lends the process to a project, and takes it back.
#
# A predictor expects its project to be the working directory, its modules to be importable and its
# `.env` to be exported. A test or a notebook expects none of that to outlast a call, and two
# projects may each have a `utils.py`.

_lock = threading.RLock()  # guards _stays, and every Lodging
_stays: list[
    "ProjectEnvironment"
] = []  # the last has the process. A predictor may call another project


class ProjectEnvironment:
    """One project's. It keeps whatever is changed during its first stay, which loads it."""

    def __init__(self) -> None:
        self._folder: str | None = None
        self._path: list[str] = []
        self._variables: dict[str, str] = {}
        self._modules: dict[str, ModuleType] = {}
        self._before = _Process()
        self._is_settled = False

    @contextmanager
    def stay(self) -> Iterator[None]:
        with _lock:
            _change(self, _stays[-1] if _stays else None)
            _stays.append(self)
        try:
            yield
        finally:
            with _lock:
                last = _stays[-1]
                del _stays[len(_stays) - 1 - _stays[::-1].index(self)]
                _change(_stays[-1] if _stays else None, last)

    def move_in(self) -> None:
        self._before = _Process()
        sys.dont_write_bytecode = True  # it would hide a second edit within one second
        sys.path += self._path
        os.environ.update(self._variables)
        sys.modules.update(self._modules)
        if self._folder:
            with suppress(OSError):
                os.chdir(self._folder)

    def move_out(self) -> None:
        before, now = self._before, _Process()
        if not self._is_settled:
            self._is_settled = True
            self._folder = now.folder if now.folder != before.folder else None
            self._path = [entry for entry in now.path if entry not in before.path]
            self._variables = dict(now.variables.items() - before.variables.items())
        for name in now.modules.keys() - before.modules.keys():
            if self._is_own(name, now.modules[name]):
                self._modules[name] = now.modules[name]
        self._modules |= {x: now.modules[x] for x in self._replaced(before, now)}
        _restore(sys.modules, before.modules, self._modules)
        _restore(os.environ, before.variables, self._variables)
        sys.path[:] = [x for x in now.path if x in before.path or x not in self._path]
        sys.dont_write_bytecode = before.writes_no_bytecode
        if self._folder and before.folder:
            with suppress(OSError):
                os.chdir(before.folder)

    def _replaced(self, before: "_Process", now: "_Process") -> list[str]:
        """The predictor's file is run anew, even if the caller has imported it too."""
        names = (name for name, x in before.modules.items() if now.modules.get(name, x) is not x)
        return [name for name in names if self._is_own(name, now.modules[name])]

    def _is_own(self, name: str, module: ModuleType) -> bool:
        """Not a package of a virtual environment that lies in the project."""
        if name == "cortex_predictor":
            return True
        facts = getattr(module, "__dict__", {})
        place = facts.get("__file__") or next(iter(facts.get("__path__") or ()), None)
        top = name.partition(".")[0]
        roots = (Path(x) for x in (*self._path, self._folder) if x and not x.endswith("-packages"))
        return (
            top != "cortex"
            and isinstance(place, str)
            and any(
                Path(place).is_relative_to(root / top) or Path(place) == root / f"{top}.py"
                for root in roots
            )
        )


class _Process:
    def __init__(self) -> None:
        try:
            self.folder: str | None = os.getcwd()
        except OSError:
            self.folder = None
        self.path = list(sys.path)
        self.variables = dict(os.environ)
        self.modules = dict(sys.modules)
        self.writes_no_bytecode = sys.dont_write_bytecode


def _change(coming: ProjectEnvironment | None, going: ProjectEnvironment | None) -> None:
    if coming is not going:
        if going:
            going.move_out()
        if coming:
            coming.move_in()


def _restore(
    now: MutableMapping[str, Any], before: Mapping[str, Any], own: Mapping[str, Any]
) -> None:
    for name in own:
        if name in before:
            now[name] = before[name]
        else:
            now.pop(name, None)


# `cortex.create_app`: the Flask app, for a WSGI server that is not ours.

if TYPE_CHECKING:
    import flask


def create_app(
    target: Place | None = None, *, api: str | None = None, allow_pickle: bool = False
) -> "flask.Flask":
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
    from cortex.serve.assembly import add_jobs_and_capture
    from cortex.serve.wsgi import WsgiMiddleware  # only now may NumPy be imported

    add_jobs_and_capture(served, options, stores)
    if served.supply:
        served.supply.follow()
    host = WsgiMiddleware(served, recorder, public, local, options.state_dir)
    atexit.register(host.close)
    return host.app


# `cortex.load`.

if TYPE_CHECKING:
    from cortex.core.api import Api


def load(
    target: Place | None = None, *, api: str | None = None, allow_pickle: bool = False
) -> "LoadedApi":
    """Loads what `cortex serve TARGET` would, in this process. Raises StartError.

    It opens no port, sends no metrics and does not look for new versions.
    """
    options = options_for(target, api, allow_pickle, is_server=False)
    cache, lodging = DownloadCache(options.cache_dir, Stores()), ProjectEnvironment()
    spec = load_spec(options.target, cache, options.variables, options.api)
    if spec.runs_only_in_jobs:
        raise SpecError(f"{spec.name} runs jobs, and answers no requests; see `cortex job submit`")
    importlib.invalidate_caches()
    with lodging.stay(), ExitStack() as stack:
        opened = stack.enter_context(loaded(spec, cache, options, state_dir=options.state_dir))
        stack.callback(opened.close)
        stack.callback(opened.executor.close)
        return LoadedApi(opened, lodging, stack.pop_all())


class LoadedApi:
    """What `cortex.load` gives. It is closed by `close`, by `with`, or once it is dropped."""

    def __init__(self, api: "Api", lodging: ProjectEnvironment, stack: ExitStack) -> None:
        self.name = api.spec.name
        self._api = api
        self._lodging = lodging
        self._close = weakref.finalize(self, stack.close)

    @property
    def example(self) -> Any:
        """A payload that works, as `GET /predict` offers it, or None."""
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
        """What a caller of `POST /predict` would get. A stream is the list of its chunks.

        Bytes are sent as they are, an image as a PNG, and anything else as JSON.
        Raises HTTPError, from the predictor's own exception if there is one.
        """
        if not self._close.alive:
            raise ValueError(f"{self.name} has been closed")
        body, content_type = _body_of(payload)
        named = {"content-type": content_type} | {k.lower(): x for k, x in (headers or {}).items()}
        chosen = {"model": model, "version": version, **(query_params or {})}
        query = [(key, str(value)) for key, value in chosen.items() if value is not None]
        with self._lodging.stay():
            try:
                return self._post(body, named, query)
            finally:
                self._api.executor.background.wait()

    def close(self) -> None:
        self._close()

    def __enter__(self) -> "LoadedApi":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<cortex.LoadedApi {self.name}>"

    def _post(self, body: bytes, headers: dict[str, str], query: list[tuple[str, str]]) -> Any:
        """With no time limit, so that a debugger may stop in the predictor."""
        from cortex.core.dry_run import cause_of, content_of, predict_request

        api, id = self._api, request_id(headers.get("x-request-id"))
        http, protocol = predict_request(api.spec, id, body, headers, query)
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
    if isinstance(payload, bytes | bytearray | memoryview):
        return bytes(payload), "application/octet-stream"
    if hasattr(payload, "getexif"):
        from PIL import ImageOps

        upright = ImageOps.exif_transpose(payload)
        upright = upright.convert("RGB") if upright.mode in ("CMYK", "YCbCr") else upright
        upright.save(file := io.BytesIO(), "PNG", compress_level=1)
        return file.getvalue(), "image/png"
    try:
        return json.dumps(payload, default=_simpler).encode(), JSON  # which keeps NaN
    except (TypeError, ValueError) as error:
        raise InputError(f"the payload has no JSON form: {error}") from None


def _simpler(value: Any) -> Any:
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
