"""`cortex.load`."""

import importlib
import io
import json
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from types import TracebackType
from typing import TYPE_CHECKING, Any

from cortex.config.target import load_spec
from cortex.core.waiting import call
from cortex.lib.errors import HTTPError, InputError, PredictorError, SpecError
from cortex.lib.storage.cache import DownloadCache
from cortex.lib.storage.stores import Stores
from cortex.serve.embedded.arguments import Place, options_for
from cortex.serve.embedded.lodging import Lodging
from cortex.serve.offline import loaded
from cortex.serve.protocols.http import body_too_large, request_id
from cortex.serve.request import JSON

if TYPE_CHECKING:
    from cortex.core.api import Api


def load(
    target: Place | None = None, *, api: str | None = None, allow_pickle: bool = False
) -> "LoadedApi":
    """Loads what `cortex serve TARGET` would, in this process. Raises StartError.

    It opens no port, sends no metrics and does not look for new versions.
    """
    options = options_for(target, api, allow_pickle, is_server=False)
    cache, lodging = DownloadCache(options.cache_dir, Stores()), Lodging()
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

    def __init__(self, api: "Api", lodging: Lodging, stack: ExitStack) -> None:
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
        from cortex.serve.protocols.cortex.examples import cause_of, content_of, posted

        api, id = self._api, request_id(headers.get("x-request-id"))
        http, protocol = posted(api.spec, id, body, headers, query)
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
