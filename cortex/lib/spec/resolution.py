"""Turns a valid entry into an `ApiSpec`: defaults filled, paths resolved, keys cross-checked."""

import os
import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from types import MappingProxyType

from msgspec.structs import asdict, replace

from cortex.lib.errors import SpecError
from cortex.lib.spec import schema
from cortex.lib.spec.api_spec import (
    ApiSpec,
    CaptureSpec,
    CodeSpec,
    Convention,
    Dependencies,
    ModelsSpec,
    PredictorSpec,
    ProtocolsSpec,
    Provider,
    RolloutSpec,
    SignatureSpec,
    StatsdSpec,
    TrackerSpec,
)
from cortex.lib.spec.batching import read_batching
from cortex.lib.spec.capacity import CapacityKeys
from cortex.lib.spec.document import Document
from cortex.lib.spec.fingerprint import fingerprint
from cortex.lib.spec.jobs import kind_of, read_jobs
from cortex.lib.spec.listed_models import ModelList
from cortex.lib.spec.models import ModelKeys
from cortex.lib.spec.selection import select_api
from cortex.lib.spec.signature import read_signature
from cortex.lib.spec.spellings import modernised
from cortex.lib.storage import urls
from cortex.lib.wording import listing, quote

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+")
_PLACEHOLDER = re.compile(r"\{(\w*)\}")
_OWN_ROUTES = ("/healthz", "/readyz")
_LOG_LEVELS = ("debug", "info", "warning", "error")


class Resolver:
    """`folder` is where the document lies, on disk or in S3. Variables beat its keys."""

    def __init__(
        self, document: Document, folder: str, api: str | None, environ: Mapping[str, str]
    ) -> None:
        self._folder = folder
        self._environ = {name: value for name, value in environ.items() if value}
        as_written = select_api(document, api, self._environ)
        self._id = as_written.entry.id or fingerprint(as_written.entry)
        self._has_handlers = not (as_written.entry.predictor or as_written.entry.definition)
        self._selection = modernised(as_written)
        self.entry = self._entry = self._selection.entry
        self._dialect = self._selection.dialect
        self._error = self._selection.error
        assert self._entry.predictor is not None
        self._given = self._entry.predictor
        self._capacity = CapacityKeys(self._selection, self._environ)
        self._batching = read_batching(self._selection, self._environ)
        self._name = self._entry.name or plain_name(urls.basename(folder))

    def spec(self, class_name: str | None = None, *, is_written: bool = True) -> ApiSpec:
        entry, dialect = self._entry, self._dialect
        predictor = self._predictor(class_name)
        return ApiSpec(
            name=self._name,
            id=self._id,
            app_name=self._selection.app_name,
            dialect=dialect,
            predictor=predictor,
            tracker=TrackerSpec(**asdict(entry.tracker)) if entry.tracker else None,
            statsd=self._statsd(),
            metadata_root=entry.metadata_root and self._stored(entry.metadata_root),
            endpoint=self._endpoint(),
            port=entry.networking.local_port,
            limits=self._capacity.limits(),
            batching=self._batching,
            cors_origins=self._origins(),
            has_listed_origins=self._entry.cors is not None,
            debug=entry.debug,
            log_level=self._log_level(),
            ignored_keys=self._ignored(),
            rollout=self._rollout(predictor),
            capture=self._capture(),
            home=self._folder if is_written and not urls.is_remote(self._folder) else None,
            kind=kind_of(entry),
            jobs=read_jobs(self._selection, self._folder, self._environ),
            protocols=self._protocols(),
            console=entry.console,
        )

    def _protocols(self) -> ProtocolsSpec:
        given, kind = self._entry.protocols, self._given.type
        return ProtocolsSpec(
            predict=given.predict or ("seldon" if kind == "seldon" else "cortex"),
            tensor_content=given.tensor_content,
            stream_replies=given.stream_replies or ("bare" if kind == "mlserver" else "wrapped"),
            ovms=given.ovms,
            any_signature=given.any_signature,
        )

    def _signature(self) -> SignatureSpec | None:
        if (given := self._given.signature) is None:
            return None
        if self._given.path is None:
            raise self._error("predictor.signature", 'a bare model has its own; this needs "path"')
        try:
            return read_signature(given)
        except ValueError as error:
            raise self._error("predictor.signature", str(error)) from None

    def _rollout(self, predictor: PredictorSpec) -> RolloutSpec | None:
        if (given := self._entry.rollout) is None:
            return None
        models = predictor.models
        if not models or not (models.folder or any(model.path for model in models.named)):
            raise self._error("rollout", "it needs predictor.models, with a path to new versions")
        if models.poll_interval is None:
            raise self._error("rollout", "it needs predictor.models.poll_interval above zero")
        return RolloutSpec(**asdict(given))

    def _capture(self) -> CaptureSpec | None:
        if (given := self._entry.capture) is None:
            return None
        to = urls.resolve(self._folder, given.to)
        if urls.problem(given.to) or (urls.is_remote(to) and not urls.is_s3(to)):
            problem = f"expected a local folder or s3://bucket/prefix, got {quote(given.to)}"
            raise self._error("capture.to", problem)
        if not given.max_age:
            raise self._error("capture.max_age", "expected a duration above zero")
        return CaptureSpec(to, given.share, tuple(given.mask), given.max_size, given.max_age)

    def _predictor(self, class_name: str | None) -> PredictorSpec:
        given = self._given
        keys = ModelKeys(self._selection, self._name, self._folder, self._environ)
        code, models = self._code(class_name), keys.models()
        self._check_parts(code, models)
        for name, value in given.env.items():
            if name.startswith("CORTEX_"):
                raise self._error("predictor.env", f"{quote(name)}: the prefix CORTEX_ is reserved")
            if not name or "=" in name or "\0" in name + value:
                raise self._error("predictor.env", f"{quote(name)} cannot be set as a variable")
        missing = given.missing_values
        kind, convention = "openvino" if keys.are_for_openvino else given.type, None
        if kind == "seldon" or kind == "mlserver":
            if models:
                raise self._error("predictor.models", f"type {kind} loads its own; remove it")
            convention, kind = Convention(kind), "python"
        return PredictorSpec(
            type=kind or ("tensorflow" if given.tf_serving else None),
            code=code,
            has_handlers=self._has_handlers,
            models=models,
            tf_serving=keys.tf_serving(),
            config=MappingProxyType(given.config),
            env=MappingProxyType(given.env),
            workers=self._capacity.workers,
            threads=1 if self._batches_in_predict() else self._capacity.threads,
            compute_threads=given.compute_threads,
            providers=self._providers(),
            missing_values=(
                MappingProxyType(missing)
                if isinstance(missing, dict)
                else missing or self._dialect.missing_values
            ),
            signature=self._signature(),
            convention=convention,
        )

    def _batches_in_predict(self) -> bool:
        """Cortex's threads then only waited, and one other made every call."""
        return self._batching is not None and self._batching.through_predict

    def _check_parts(self, code: CodeSpec | None, models: ModelsSpec | None) -> None:
        kind = self._given.type
        if kind_of(self._entry) == "task" and (code is None or models):
            raise self._error("predictor", 'a task has "path" (the Python file), and no models')
        if kind_of(self._entry) != "realtime" and self._batches_in_predict():
            raise self._error("predictor.server_side_batching", "it is for a realtime API")
        if models is None and kind in ("onnx", "openvino"):
            raise self._error("predictor", f'an {kind} predictor needs "models: {{path: ...}}"')
        if models is None and kind == "tensorflow":
            raise self._error(
                "predictor",
                'type tensorflow needs "models: {path: ...}" or "tf_serving: {address: ...}"',
            )
        if code is None and (models is None or kind == "python"):
            raise self._error("predictor", '"path" (the Python file) or a model is required')
        if code is None and models and not models.lone and not self._dialect.query_chooses_model:
            raise self._error("predictor", 'several models need "path": code that chooses one')
        protocol = self._environ.get("CORTEX_SERVING_PROTOCOL", "http").strip().lower()
        if protocol != "http" and not (protocol == "grpc" and code and code.protobuf_path):
            raise SpecError(
                'CORTEX_SERVING_PROTOCOL: expected "http", or "grpc" with predictor.protobuf_path'
            )
        if self._given.protobuf_path and (code is None or self._batches_in_predict()):
            problem = 'it needs "path", and cannot go with server_side_batching'
            raise self._error("predictor.protobuf_path", problem)

    def _ignored(self) -> tuple[str, ...]:
        ignored = list(self._selection.ignored_keys)
        if isinstance(document := self._selection.document, ModelList):
            ignored += document.ignored_keys
        if self._given.server_side_batching and not self._batches_in_predict():
            ignored.append("predictor.server_side_batching")
        return tuple(ignored)

    def _code(self, class_name: str | None) -> CodeSpec | None:
        given, environ = self._given, self._environ
        if given.path is None:
            return None
        if self._entry.project_key:
            project = self._stored(self._entry.project_key)
        elif not urls.is_remote(self._folder):
            project = self._folder
        elif not (project := environ.get("CORTEX_PROJECT_DIR", "")):
            raise self._error("predictor.path", 'a spec in S3 needs "project_key" to find its code')
        python_path = given.python_path and self._inside("predictor.python_path", given.python_path)
        if self._dialect.release:
            python_path = environ.get("PYTHON_PATH", python_path)
        files = {
            kind: environ.get(f"CORTEX_DEPENDENCIES_{kind.upper()}")
            or self._inside(f"predictor.dependencies.{kind}", file)
            for kind, file in asdict(given.dependencies).items()
        }
        proto = given.protobuf_path and self._inside("predictor.protobuf_path", given.protobuf_path)
        return CodeSpec(
            project,
            self._inside("predictor.path", given.path),
            environ.get("CORTEX_PYTHON_PATH", python_path),
            class_name or given.class_name,
            Dependencies(**files),
            proto and environ.get("CORTEX_PROTOBUF_FILE", proto),
        )

    def _inside(self, key: str, path: str) -> str:
        relative = PurePosixPath(os.path.normpath(path.replace("\\", "/")))
        if relative.is_absolute() or ".." in relative.parts:
            raise self._error(key, f"expected a path inside the project, got {quote(path)}")
        return str(relative)

    def _providers(self) -> tuple[Provider, ...]:
        return tuple(
            (name, MappingProxyType(options or {}))
            for item in self._given.providers
            for name, options in (item.items() if isinstance(item, dict) else [(item, None)])
        )

    def _stored(self, key: str) -> str:
        """Keys count from the top of the spec's bucket, or of a local copy of that bucket."""
        if urls.is_s3(self._folder):
            root = urls.bucket_root(self._folder)
        elif bucket := self._environ.get("CORTEX_BUCKET"):
            root = f"s3://{bucket}"
        else:
            root = self._folder.removesuffix("/" + os.path.dirname(self._entry.key or ""))
        return urls.resolve(root, key)

    def _endpoint(self) -> str | None:
        endpoint, default = self._entry.networking.endpoint, self._dialect.default_endpoint
        if endpoint is None and default is None:
            return None
        app = plain_name(self._selection.app_name or self._name)
        route = endpoint or str(default).format(app=app, name=self._name)
        route = "/" + "/".join(filter(None, route.split("/")))
        if route in _OWN_ROUTES:
            raise self._error("endpoint", f"{route} is a route of the server's; choose another")
        return route

    def _origins(self) -> tuple[str, ...]:
        if self._entry.cors is None:  # no page is to start a job unless it is listed
            return () if kind_of(self._entry) in ("batch", "task") else self._dialect.cors_origins
        origins = tuple(each.strip().lower().rstrip("/") for each in self._entry.cors.origins)
        for origin in origins:
            if not _ORIGIN.fullmatch(origin):
                expected = 'expected "*" or an origin such as "https://app.example"'
                raise self._error("cors.origins", f"{expected}, got {quote(origin)}")
        return origins

    def _log_level(self) -> str:
        level = self._environ.get("CORTEX_LOG_LEVEL", self._given.log_level).strip().lower()
        if level not in _LOG_LEVELS:
            raise SpecError(
                f"CORTEX_LOG_LEVEL: expected one of {listing(_LOG_LEVELS)}, got {quote(level)}"
            )
        return level

    def _statsd(self) -> StatsdSpec:
        given: schema.Statsd = self._entry.statsd
        values = {
            "app": self._selection.app_name or self._name,
            "name": self._name,
            "id": self._id,
            "predictor_id": self._entry.predictor_id or self._id,
            "deployment_id": self._entry.deployment_id or self._id,
        }

        def fill(match: re.Match[str]) -> str:
            if match[1] not in values:
                known = ", ".join(f"{{{name}}}" for name in values)
                raise self._error("statsd.tags", f"expected one of {known}, got {quote(match[0])}")
            return values[match[1]]

        tag_sets = [[f"{key}:{value}" for key, value in tags.items()] for tags in given.tags]
        names = {key: name for key, name in asdict(given).items() if isinstance(name, str)}
        return StatsdSpec(
            replace(self._dialect.metric_names, **names),
            tuple(
                tuple(_PLACEHOLDER.sub(fill, tag) for tag in tags)
                for tags in tag_sets or self._dialect.tag_sets
            ),
        )


def plain_name(text: str) -> str:
    """A file's or folder's name, made fit to name an API."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", text).lstrip("_.-")[:128] or "model"
