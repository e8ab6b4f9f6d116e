"""Recognises an MLServer folder, and reads its `settings.json` and variables into a spec."""

import json
import os
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, ClassVar

from msgspec import to_builtins
from msgspec.structs import replace

from cortex.config.keys import Endpoint, Port, Section, Size, Text, given_keys, whole_number
from cortex.config.predictor_spec import Convention, PredictorSpec
from cortex.config.resolution import plain_name, resolve_capacity
from cortex.config.selection import Selection
from cortex.config.spec import ApiSpec, Listeners, SidePort
from cortex.config.validation import KeyValidator, normal_key, normal_keys
from cortex.core.project import export_dotenv
from cortex.lib.client.layout import holds_a_model
from cortex.lib.cpu import MAX_THREADS
from cortex.lib.document import Document
from cortex.lib.errors import SpecError, StartError
from cortex.lib.log import logger
from cortex.lib.storage import urls
from cortex.lib.wording import quote

SETTINGS, MODEL_SETTINGS = "settings.json", "model-settings.json"
IMPLEMENTATION = "MLSERVER_MODEL_IMPLEMENTATION"
MAX_DEPTH, MAX_ENTRIES, MAX_MODELS = 16, 100_000, 1000  # bound the search for models

_PREFIX = "MLSERVER_"
_HTTP_PORT, _GRPC_PORT, _METRICS_PORT = 8080, 8081, 8082
_MIN_THREADS = 64  # an async model overlaps its calls, and each holds a thread while it waits
_SKIPPED_FOLDERS = ("__pycache__", "node_modules", "site-packages")


class MlServerSettings(Convention, frozen=True):
    """Holds the MLServer settings that have no counterpart in the spec."""

    loads_at_start: bool = True
    server_name: str = "mlserver"  # in CloudEvents headers

    extra: ClassVar[str] = "mlserver"

    def deployment_keys(self, predictor: PredictorSpec) -> dict[str, Any]:
        assert predictor.code is not None
        keys, _ = _server_keys(Path(predictor.code.project, predictor.code.path), {})
        variables = {}
        for key in given_keys(keys):
            value = to_builtins(getattr(keys, key))
            text = (value or "") if isinstance(value, str | None) else json.dumps(value)
            variables[_PREFIX + key.upper()] = text
        return {"env": variables, "threads_per_process": predictor.threads}


class _CorsKeys(Section, frozen=True):
    """Gives the schema of `cors_settings`."""

    allow_origins: list[str] = []


class _ServerKeys(Section, frozen=True):
    """Gives the schema of the keys in `settings.json` that are acted on."""

    host: Text | None = None
    http_port: Port = _HTTP_PORT
    grpc_port: Port | None = None
    metrics_port: Port | None = None
    metrics_endpoint: Endpoint | None = "/metrics"
    grpc_max_message_length: int = 0
    server_name: Text | None = None
    server_version: Text | None = None
    extensions: list[Text] = []
    load_models_at_startup: bool = True
    gzip_enabled: bool = True
    cors_settings: _CorsKeys | None = None
    parallel_workers: Annotated[int, whole_number(0, 100)] = 1


def find(
    url: str, class_name: str | None, environ: Mapping[str, str]
) -> tuple[str, Document] | None:
    """Return the folder and the spec that it implies, if a target is MLServer's."""
    if urls.is_remote(url):
        return None
    target = Path(url)
    if target.name.lower() == SETTINGS and os.path.isfile(target):
        target = target.parent
    is_file = target.name.lower() == MODEL_SETTINGS and os.path.isfile(target)
    if not (is_file or os.path.isdir(target)):
        return None
    folder = target.parent if is_file else target
    if not (is_file or _has_model_file(folder) or _variables(folder, environ).get(IMPLEMENTATION)):
        return None
    if os.path.isdir(Path(url)) and not find_spec("mlserver") and holds_a_model(folder):
        logger.warning(
            "serving the model with no code; its MLServer settings need the [mlserver] extra"
        )
        return None
    names = {str(keys.get("name") or file.parent.name) for file, keys in _model_keys(target)}
    name = plain_name(names.pop() if len(names) == 1 else folder.name)
    predictor = {"type": "mlserver", "path": target.name if is_file else "."}
    return str(folder), Document(url, {"name": name, "predictor": predictor})


def apply_settings(spec: ApiSpec, entry: ApiSpec, environ: Mapping[str, str]) -> ApiSpec:
    """Return a spec with MLServer's settings wherever `entry`, the spec as written, has none."""
    code, given = spec.predictor.code, entry.predictor
    assert code is not None
    project = Path(code.project)  # a remote one has no files yet, so only the variables count
    target = project / code.path
    variables = _variables(project, {**environ, **given.env})
    settings, ignored = _server_keys(target, variables)

    limits, message_size = entry.limits, max(settings.grpc_max_message_length, 0)
    if "max_body_size" in given_keys(limits):
        message_size = 0
    elif message_size > limits.max_body_size:
        limits = replace(limits, max_body_size=Size(message_size))
    given = replace(
        given,
        workers=given.workers or settings.parallel_workers or 1,
        threads=given.threads or _threads(spec, target, variables),
    )
    # Several limits follow from the workers, threads and body size, so all are worked out again.
    filled = replace(entry, predictor=given, limits=limits)
    not_empty = {name: value for name, value in environ.items() if value}
    source = Selection(Document(str(target), {}), filled, not_empty)
    workers, threads, limits = resolve_capacity(source)

    convention = MlServerSettings(
        "mlserver",
        loads_at_start=settings.load_models_at_startup,
        server_name=settings.server_name or "mlserver",
    )
    origins = spec.cors_origins
    if entry.cors is None and (cors := settings.cors_settings):
        origins = tuple(each.strip().lower().rstrip("/") for each in cors.allow_origins)
    return replace(
        spec,
        predictor=replace(spec.predictor, workers=workers, threads=threads, convention=convention),
        limits=limits,
        port=spec.port if "local_port" in given_keys(entry.networking) else settings.http_port,
        listeners=_listeners(settings, message_size),
        protocols=replace(
            spec.protocols,
            stream_replies=entry.protocols.stream_replies or "bare",
            compresses=settings.gzip_enabled,
            server_name=settings.server_name or spec.protocols.server_name,
            server_version=settings.server_version,
            extensions=tuple(settings.extensions),
        ),
        cors_origins=origins,
        has_listed_origins=spec.has_listed_origins or settings.cors_settings is not None,
        ignored_keys=(*spec.ignored_keys, *ignored),
    )


def model_files(target: Path) -> list[Path]:
    """Return the `model-settings.json` files that a target stands for. Raises SpecError."""
    if os.path.isfile(target):
        return [target]
    if len(files := list(_search(target))) > MAX_MODELS:
        raise SpecError(f"{target} holds over {MAX_MODELS:,} {MODEL_SETTINGS} files")
    return sorted(files)


def read_json_object(file: Path) -> Document:
    """Return a file that holds one JSON object. Raises StartError."""
    document = Document.read(str(file), file)
    if not isinstance(document.value, dict):
        raise document.error((), f"expected a JSON object, got {quote(document.value)}")
    return document


def _has_model_file(folder: Path) -> bool:
    try:
        return any(_search(folder))
    except SpecError:  # a huge folder may be another kind of target
        return False


def _search(root: Path) -> Iterator[Path]:
    """Yield the `model-settings.json` files below a folder, nearest first. Raises SpecError."""
    pending, seen, entries = deque([(str(root), 0)]), set(), 0
    while pending:
        folder, depth = pending.popleft()
        if (real := os.path.realpath(folder)) in seen:
            continue
        seen.add(real)
        with suppress(OSError), os.scandir(folder) as children:  # lost+found cannot be read
            for child in children:
                if (entries := entries + 1) > MAX_ENTRIES:
                    raise SpecError(
                        f"{root} holds over {MAX_ENTRIES:,} files and folders, too many to search "
                        f"for {MODEL_SETTINGS}; move the rest out, or into a hidden folder"
                    )
                if child.name.lower() == MODEL_SETTINGS and os.path.isfile(child):
                    yield Path(child)
                elif depth < MAX_DEPTH and _may_hold_models(child):
                    pending.append((child.path, depth + 1))


def _may_hold_models(child: os.DirEntry[str]) -> bool:
    if child.name.startswith(".") or child.name in _SKIPPED_FOLDERS:
        return False
    return os.path.isdir(child) if child.is_symlink() else child.is_dir()


def _model_keys(target: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield each model's file and keys. A faulty file is skipped, for the worker to report."""
    for file in model_files(target):
        with suppress(StartError):
            yield file, normal_keys(read_json_object(file).value)


def _variables(folder: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """Return MLServer's variables as a worker will have them, with names in upper case."""
    found = dict(environ)
    export_dotenv(folder / ".env", found)
    return {name.upper(): x for name, x in found.items() if name.upper().startswith(_PREFIX)}


def _server_keys(target: Path, variables: Mapping[str, str]) -> tuple[_ServerKeys, list[str]]:
    """Return the settings, and the keys that have no effect. The file beats the variables."""
    settings, ignored = _ServerKeys(), []
    for document in _server_documents(target.parent if target.is_file() else target, variables):
        checked = KeyValidator(document, lenient=True).section(_ServerKeys, document.value, ())
        for spelling, value in document.value.items():
            if (key := normal_key(spelling)) not in _ServerKeys.__struct_fields__:
                if value:
                    ignored.append(document.source if document.source in variables else key)
            elif value not in (None, ""):
                settings = replace(settings, **{key: getattr(checked, key)})
            elif key == "metrics_endpoint":  # for any other key, null means the default
                settings = replace(settings, metrics_endpoint=None)
            if key == "cors_settings":
                others = normal_keys(value).keys() - set(_CorsKeys.__struct_fields__)
                ignored += [f"{key}.{each}" for each in sorted(others)]
    return settings, ignored


def _server_documents(folder: Path, variables: Mapping[str, str]) -> list[Document]:
    """Return a document for each variable that is about the server, and then `settings.json`."""
    documents = []
    for name, text in sorted(variables.items()):
        key = name.removeprefix(_PREFIX).lower()
        if key in ("extensions", "cors_settings") and text.lstrip().startswith(("[", "{")):
            documents.append(Document(name, {key: Document.parse(name, os.fsencode(text)).value}))
        elif not key.startswith("model_") or key.startswith("model_repository_"):
            documents.append(Document(name, {key: text.strip()}))
    with suppress(OSError):
        documents += [read_json_object(x) for x in folder.iterdir() if x.name.lower() == SETTINGS]
    return documents


def _threads(spec: ApiSpec, target: Path, variables: Mapping[str, str]) -> int:
    """Return enough threads for one batch to fill while another runs."""
    sizes = [str(keys.get("max_batch_size")) for _, keys in _model_keys(target)]
    sizes.append(variables.get("MLSERVER_MODEL_MAX_BATCH_SIZE", ""))
    if spec.batching and not spec.batching.is_auto:
        sizes = [str(spec.batching.max_batch_size)]
    largest = max((int(x) for x in sizes if x.isdecimal() and len(x) < 20), default=0)
    return min(max(_MIN_THREADS, 2 * largest), MAX_THREADS)


def _listeners(settings: _ServerKeys, message_size: int) -> Listeners:
    def port(given: int | None, default: int) -> SidePort:
        return SidePort(default, is_optional=True) if given is None else SidePort(given)

    path = settings.metrics_endpoint
    return Listeners(
        host=settings.host,
        grpc=port(settings.grpc_port, _GRPC_PORT),
        metrics=port(settings.metrics_port, _METRICS_PORT) if path else None,
        metrics_path="/" + (path or "metrics").lstrip("/"),
        max_message_size=message_size or None,
    )
