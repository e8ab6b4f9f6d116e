"""Reads the models of an MLServer folder, and loads, looks up and replaces them."""

import gc
import importlib
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import closing, suppress
from functools import cmp_to_key, partial
from pathlib import Path
from time import monotonic
from typing import Any

from mlserver import MLModel, ModelSettings
from mlserver.errors import MLServerError
from mlserver.settings import ModelParameters
from msgspec import Struct
from msgspec.structs import replace

from cortex.compat.mlserver.messages import first_problem, signature_of
from cortex.compat.mlserver.model import HostedModel, ModelHandlers, http_status, model_label
from cortex.compat.mlserver.modules import ModelModules, forget_shared, modules_of
from cortex.compat.mlserver.settings import (
    IMPLEMENTATION,
    MODEL_SETTINGS,
    model_files,
    read_json_object,
)
from cortex.config.spec import ApiSpec
from cortex.config.validation import normal_key, normal_keys
from cortex.core.predictor.async_code import TaskRunner, before_the_loop, running_loop
from cortex.core.predictor.base import Predictor, guarded, user_code
from cortex.lib.client.settings import LATEST
from cortex.lib.document import Document
from cortex.lib.errors import (
    HTTPError,
    InputError,
    ModelNotReady,
    ServerFault,
    SpecError,
    StartError,
    UnknownModel,
    UserCodeError,
)
from cortex.lib.log import logger
from cortex.lib.wording import listing, quote, redact, suggest
from cortex.models.registry import IndexEntry, ModelDescription

DRAIN_SECONDS = 30.0  # how long a replaced model's requests may run before it is unloaded


class _LoadedModel(Struct, frozen=True):
    """Holds a model that serves, and the predictor through which requests reach it."""

    model: HostedModel
    predictor: Predictor
    is_idle: threading.Event  # set once nothing refers to the predictor


class MlServerRepository:
    """Implements `ModelRepository` for a folder, or for one `model-settings.json`."""

    def __init__(self, target: Path, spec: ApiSpec, base: Predictor, server_name: str) -> None:
        self.root = target.parent if target.is_file() else target
        self._target = target
        self._spec = spec
        self._base = base
        self._server_name = server_name
        # Writers hold the lock and replace `_models` and `_loading` whole, so readers need no lock.
        self._lock = threading.Lock()
        self._models: dict[str, list[_LoadedModel]] = {}  # each name's default version is last
        self._loading: list[IndexEntry] = []

    def predictor(self, name: str | None, version: str | None) -> Predictor:
        found = self._find(name, version)
        if not found.model.is_ready:
            raise ModelNotReady(f"{model_label(found.model.settings)} is not ready")
        return found.predictor

    def entries(self, name: str | None = None) -> list[IndexEntry]:
        """List the versions. As in MLServer, unloaded ones appear only if no name is given."""
        known = {(x.name, x.version): x for x in self._loading}
        for model in (x.model for versions in self._models.values() for x in versions):
            key = model.settings.name, model.version
            if model.is_ready:
                known[key] = IndexEntry(*key, "ready")
            else:
                reason = "it is loaded, and has not said that it is ready"
                known[key] = IndexEntry(*key, "unavailable", reason)
        if name is None:
            with suppress(StartError):
                for stored in self._read_settings()[0]:
                    key = stored.name, stored.version or None
                    known.setdefault(key, IndexEntry(*key, "unavailable"))
        elif not (known := {key: x for key, x in known.items() if x.name == name}):
            raise self._unknown(name)
        return sorted(known.values(), key=lambda each: (each.name, _version_order(each.version)))

    def resolve(self, name: str, version: str | None) -> str | None:
        return self.predictor(name, version).version

    def describe(self, name: str, version: str | None) -> ModelDescription:
        model = self._find(name, version).model
        metadata = guarded(model.metadata, "metadata")()
        versions = [x.model.version for x in self._models.get(name, ()) if x.model.version]
        platform, signature = metadata.get("platform", ""), signature_of(metadata)
        return ModelDescription(name, model.version, versions, platform, signature, None, metadata)

    def is_ready(self) -> bool:
        return all(x.model.is_ready for versions in self._models.values() for x in versions)

    def load_all(self) -> None:
        """Load every model, as the server starts. Raises StartError."""
        stored, faults = self._read_settings()
        if faults:
            raise next(iter(faults.values()))
        if not stored:
            raise SpecError(f"{self.root} has no {MODEL_SETTINGS}, and {IMPLEMENTATION} is not set")
        for name in dict.fromkeys(each.name for each in stored):
            self._load_versions(name, [each for each in stored if each.name == name], refresh=False)

    def load(self, name: str, refresh: bool) -> None:
        with self._lock:
            if name in self._models and not refresh:
                return
            try:
                self._load_versions(name, self._settings_of(name), refresh=refresh)
            except StartError as error:
                logger.error("%s", error)
                if isinstance(cause := error.__context__, MLServerError):
                    raise HTTPError(http_status(cause), redact(str(cause))) from None
                problem = f"{quote(name)} could not be loaded; the server's log has the cause"
                raise ServerFault(problem) from None

    def unload(self, name: str) -> None:
        with self._lock:
            if name not in self._models:
                raise self._unknown(name)
            self._swap(name, [])

    def _find(self, name: str | None, version: str | None) -> _LoadedModel:
        models = self._models
        if name is None:
            if len(models) > 1:
                raise InputError(
                    f"the API has the models {listing(models)}; choose one with ?model="
                )
            if not models:
                raise UnknownModel("no model is loaded")
            (name,) = models
        if name not in models:
            if any(each.name == name for each in self._loading):
                raise ModelNotReady(f"the model {quote(name)} is loading")
            raise self._unknown(name)
        versions = {each.model.version: each for each in models[name]}
        if version and version in versions:
            return versions[version]
        if not version or version == LATEST:
            return models[name][-1]
        hint = suggest(version, list(filter(None, versions)))
        raise UnknownModel(f"{quote(name)} has no version {quote(version)}; {hint}")

    def _unknown(self, name: str) -> UnknownModel:
        return UnknownModel(f"no model named {quote(name)}; {suggest(name, self._models)}")

    def _read_settings(self) -> tuple[list[ModelSettings], dict[str, StartError]]:
        """Return the settings that are on disk now, and the fault of each file that has one."""
        files = model_files(self._target)
        if not files and any(name.upper() == IMPLEMENTATION for name in os.environ):
            return [_parse_settings(Document("the MLSERVER_MODEL_ variables", {}), self.root)], {}
        found: dict[tuple[str, str | None], ModelSettings] = {}
        faults = {}
        for file in files:
            try:
                settings = _parse_settings(read_json_object(file), file.parent)
                settings._source = str(file)  # private, but get_model_uri resolves paths from it
                first = found.setdefault((settings.name, settings.version or None), settings)
                if first is not settings:
                    raise SpecError(
                        f"{first._source} and {file} both describe {model_label(settings)}; "
                        'give one another "name" or "parameters.version"'
                    )
            except StartError as error:
                faults[str(file)] = error
        return list(found.values()), faults

    def _settings_of(self, name: str) -> list[ModelSettings]:
        """Return one model's settings. A fault in another model's file is only logged."""
        stored, faults = self._read_settings()
        for file, fault in faults.items():
            if any(each.model.settings._source == file for each in self._models.get(name, ())):
                raise fault
            logger.warning("passed over: %s", fault)
        if versions := [each for each in stored if each.name == name]:
            return versions
        raise UnknownModel(f"the folder has no model named {quote(name)}")

    def _load_versions(self, name: str, stored: list[ModelSettings], *, refresh: bool) -> None:
        """Replace all of a model's versions, or none of them. Raises StartError."""
        models: list[HostedModel] = []
        self._loading = [IndexEntry(name, each.version or None, "loading") for each in stored]
        try:
            for settings in sorted(stored, key=lambda each: _version_order(each.version)):
                cls, modules = _import_class(settings, self.root, refresh=refresh)
                models.append(model := HostedModel(settings, modules, self._server_name))
                _run(partial(model.load, cls, self._spec.batching), "loading", model)
        except StartError:
            for model in models:
                _unload(model)
            raise
        else:
            self._swap(name, models)
        finally:
            self._loading = []

    def _swap(self, name: str, models: list[HostedModel]) -> None:
        """Serve these versions, then unload the old ones once their requests have ended."""
        old = [(each.model, each.is_idle) for each in self._models.get(name, ())]
        serving = self._models | {name: list(map(self._with_predictor, models))}
        self._models = {key: versions for key, versions in serving.items() if versions}
        deadline = monotonic() + DRAIN_SECONDS
        for model, is_idle in old:
            while not is_idle.wait(0.5) and monotonic() < deadline:
                gc.collect()  # a failed request's traceback may be all that refers to it
            _unload(model)

    def _with_predictor(self, model: HostedModel) -> _LoadedModel:
        handlers, is_idle = ModelHandlers(model, self._spec), threading.Event()
        weakref.finalize(handlers, is_idle.set)
        predictor = replace(self._base, handlers=handlers.by_operation(), version=model.version)
        return _LoadedModel(model, predictor, is_idle)


@cmp_to_key
def _version_order(one: str | None, other: str | None) -> int:
    """Order versions as numbers if both are, or else as text. Having no version ranks highest."""
    if not (one and other):
        return (not one) - (not other)
    with suppress(ValueError):
        return int(one) - int(other)
    return (one > other) - (one < other)


def _run(work: Callable[[], Any], doing: str, model: HostedModel) -> None:
    """Run a model's coroutine on the event loop, and wait for it. Raises StartError."""
    with user_code(f"{doing} {model_label(model.settings)}"), closing(TaskRunner()) as runner:
        runner.wait_for(work)


def _unload(model: HostedModel) -> None:
    try:
        _run(model.unload, "unloading", model)
    except StartError as error:  # it is out of service already
        logger.error("%s", error)


def _parse_settings(document: Document, folder: Path) -> ModelSettings:
    """Read a model's settings. MLServer's own reader refuses a byte order mark or another case."""
    keys = normal_keys(document.value)
    if isinstance(given := keys.get("parameters"), dict):
        known = ModelParameters.model_fields
        parameters = {normal_key(k) if normal_key(k) in known else k: x for k, x in given.items()}
        if type(version := parameters.get("version")) is int:
            parameters["version"] = str(version)
        keys["parameters"] = parameters
    try:
        settings = ModelSettings(**{key: x for key, x in keys.items() if not key.startswith("_")})
        settings.parameters = settings.parameters or ModelParameters()
    except (ValueError, TypeError) as error:
        raise document.error(*first_problem(error)) from None
    settings.name = settings.name or folder.name
    settings.parameters.uri = settings.parameters.uri or str(folder)
    return settings


def _import_class(
    settings: ModelSettings, root: Path, *, refresh: bool
) -> tuple[Any, ModelModules]:
    """Import a model's class, and return it with the model's modules. Raises UserCodeError.

    The modules in a model's own folder are always run again. With `refresh`, so is a shared one.
    """
    path, source = settings.implementation_, settings._source or IMPLEMENTATION
    module_name, _, name = path.strip().replace(":", ".").rpartition(".")
    if not module_name:
        raise UserCodeError(f'{source}: expected "module.Class", got {quote(path)}')
    importlib.invalidate_caches()
    modules = modules_of(Path(source).parent if settings._source else root, module_name)
    if refresh and not modules.has(module_name.partition(".")[0]):
        forget_shared(module_name)

    def import_module() -> Any:
        with user_code(f"importing {quote(module_name)} for {source}"), modules.running():
            return modules.import_module(module_name)

    running_loop()  # with the loop started, the import runs on this thread and can see the loop
    module = before_the_loop(import_module)
    if not isinstance(found := getattr(module, name, None), type):
        classes = [
            key
            for key, x in vars(module).items()
            if isinstance(x, type) and issubclass(x, MLModel) and x is not MLModel
        ]
        problem = f"{quote(module_name)} has no class {quote(name)}; {suggest(name, classes)}"
        raise UserCodeError(f"{source}: {problem}")
    return found, modules
