"""Turns a valid entry into an `ApiSpec`: defaults filled, paths resolved, keys cross-checked."""

import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from types import MappingProxyType

from msgspec.structs import asdict

from cortex.lib.errors import SpecError
from cortex.lib.spec.api_spec import (
    ApiSpec,
    CodeSpec,
    Limits,
    ModelSpec,
    PredictorSpec,
    Provider,
    TrackerSpec,
)
from cortex.lib.spec.document import Document
from cortex.lib.spec.selection import select_api
from cortex.lib.storage import urls
from cortex.lib.wording import quote

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+")
_OWN_ROUTES = ("/healthz", "/readyz")


class Resolver:
    """`folder` is where the document lies, on disk or in S3."""

    def __init__(
        self, document: Document, folder: str, api: str | None, environ: Mapping[str, str]
    ) -> None:
        self._document = document
        self._folder = folder
        self._environ = environ
        self._selection = select_api(document, api, environ)
        self._entry = self._selection.entry
        self._dialect = self._selection.dialect

    def spec(self, class_name: str | None = None) -> ApiSpec:
        entry, dialect = self._entry, self._dialect
        name = entry.name or plain_name(urls.basename(self._folder))
        timeout = dialect.timeout if entry.limits.timeout is None else entry.limits.timeout
        return ApiSpec(
            name=name,
            id=entry.id or hashlib.sha256(ascii(entry).encode()).hexdigest()[:16],
            app_name=self._selection.app_name,
            dialect=dialect,
            predictor=self._predictor(class_name),
            tracker=TrackerSpec(**asdict(entry.tracker)) if entry.tracker else None,
            metadata_root=entry.metadata_root and self._stored(entry.metadata_root),
            endpoint=self._endpoint(name),
            port=entry.networking.local_port,
            limits=Limits(int(entry.limits.max_body_size), timeout or None),
            cors_origins=self._origins(),
            debug=entry.debug,
            log_level=entry.predictor.log_level,
            ignored_keys=self._selection.ignored_keys,
        )

    def _predictor(self, class_name: str | None) -> PredictorSpec:
        given = self._entry.predictor
        code, model = self._code(class_name), self._model()
        if code is None and (model is None or given.type == "python"):
            raise self._error("predictor", '"path" (the Python file) or an ONNX model is required')
        if given.type == "onnx" and model is None:
            raise self._error("predictor", 'an onnx predictor needs "models: {path: ...}"')
        for name, value in given.env.items():
            if name.startswith("CORTEX_"):
                raise self._error("predictor.env", f"{quote(name)}: the prefix CORTEX_ is reserved")
            if not name or "=" in name or "\0" in name + value:
                raise self._error("predictor.env", f"{quote(name)} cannot be set as a variable")
        missing = given.missing_values
        return PredictorSpec(
            type=given.type,
            code=code,
            model=model,
            config=MappingProxyType(given.config),
            env=MappingProxyType(given.env),
            threads=given.threads_per_process or self._default_threads(),
            compute_threads=given.compute_threads,
            providers=self._providers(),
            missing_values=(
                MappingProxyType(missing)
                if isinstance(missing, dict)
                else missing or self._dialect.missing_values
            ),
        )

    def _default_threads(self) -> int:
        """Waitress's threads were the predictor's in Cortex, and projects set them to 1."""
        threads = self._entry.predictor.config.get("waitress_threads", self._dialect.threads)
        if not re.fullmatch(r"[1-9][0-9]{0,2}", str(threads)):
            raise self._error(
                "predictor.config.waitress_threads", f"expected 1 to 999, got {quote(threads)}"
            )
        return int(threads)

    def _code(self, class_name: str | None) -> CodeSpec | None:
        given = self._entry.predictor
        if given.path is None:
            return None
        if self._entry.project_key:
            project = self._stored(self._entry.project_key)
        elif urls.is_remote(self._folder):
            raise self._error("predictor.path", 'a spec in S3 needs "project_key" to find its code')
        else:
            project = self._folder
        python_path = given.python_path and self._inside("predictor.python_path", given.python_path)
        return CodeSpec(
            project, self._inside("predictor.path", given.path), python_path, class_name
        )

    def _inside(self, key: str, path: str) -> str:
        relative = PurePosixPath(os.path.normpath(path.replace("\\", "/")))
        if relative.is_absolute() or ".." in relative.parts:
            raise self._error(key, f"expected a path inside the project, got {quote(path)}")
        return str(relative)

    def _model(self) -> ModelSpec | None:
        given = self._entry.predictor
        if given.model and given.models:
            raise self._error("predictor.model", 'give "model" or "models", not both')
        if given.models:
            key, path, file = "predictor.models.path", given.models.path, given.models.file
        elif given.model:
            key, path, file = "predictor.model", given.model, None
        else:
            return None
        if problem := urls.problem(path):
            raise self._error(key, problem)
        return ModelSpec(urls.resolve(self._folder, path), file)

    def _providers(self) -> tuple[Provider, ...]:
        return tuple(
            (name, MappingProxyType(options or {}))
            for item in self._entry.predictor.providers
            for name, options in (item.items() if isinstance(item, dict) else [(item, None)])
        )

    def _stored(self, key: str) -> str:
        """Keys count from the top of the spec's bucket, or of a local copy of that bucket."""
        if urls.is_remote(self._folder):
            root = urls.bucket_root(self._folder)
        elif bucket := self._environ.get("CORTEX_BUCKET"):
            root = f"s3://{bucket}"
        else:
            root = self._folder.removesuffix("/" + os.path.dirname(self._entry.key or ""))
        return urls.resolve(root, key)

    def _endpoint(self, name: str) -> str | None:
        endpoint = self._entry.networking.endpoint or self._entry.endpoint
        default = self._dialect.default_endpoint
        if endpoint is None and default is None:
            return None
        app = plain_name(self._selection.app_name or name)
        route = endpoint or str(default).format(app=app, name=name)
        route = "/" + "/".join(filter(None, route.split("/")))
        if route in _OWN_ROUTES:
            raise self._error("endpoint", f"{route} is a route of the server's; choose another")
        return route

    def _origins(self) -> tuple[str, ...]:
        if self._entry.cors is None:
            return self._dialect.cors_origins
        origins = tuple(each.strip().lower().rstrip("/") for each in self._entry.cors.origins)
        for origin in origins:
            if not _ORIGIN.fullmatch(origin):
                expected = 'expected "*" or an origin such as "https://app.example"'
                raise self._error("cors.origins", f"{expected}, got {quote(origin)}")
        return origins

    def _error(self, key: str, problem: str) -> SpecError:
        return self._document.error((*self._selection.path, *key.split(".")), f"{key}: {problem}")


def plain_name(text: str) -> str:
    """A file's or folder's name, made fit to name an API."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", text).lstrip("_.-")[:128] or "model"
