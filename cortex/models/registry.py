"""Holds an API's models in one worker, and keeps them as the controller's plans say."""

import os
import threading
import weakref
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Literal, Protocol

from msgspec import Struct
from msgspec.structs import replace

from cortex.config.models import with_model_dir
from cortex.config.predictor_spec import ModelsSpec
from cortex.config.spec import ApiSpec
from cortex.lib.client.model import Model
from cortex.lib.client.settings import LATEST
from cortex.lib.errors import SpecError, StartError, StorageError, UnknownModel
from cortex.lib.metrics.prometheus import Snapshot
from cortex.lib.storage import urls
from cortex.lib.storage.cache import DownloadCache, has_changed
from cortex.lib.tensor.signature import Signature
from cortex.lib.wording import quote, suggest
from cortex.models.cache import ModelCache
from cortex.models.context import ModelContext, Versions
from cortex.models.controller import ControllerConfig
from cortex.models.controller_pool import ControllerClient, ControllerPool
from cortex.models.discovery import search_options
from cortex.models.gate import Gate
from cortex.models.loader import ModelLoader, ModelOptions
from cortex.models.policy import Plan
from cortex.models.project_digest import ProjectDigest
from cortex.models.rollout import ShadowRunner
from cortex.models.routing import VersionTable
from cortex.models.validation import Validator
from cortex.models.version import ModelVersion, Revision

IndexState = Literal["ready", "loading", "unavailable"]

_INDEX_STATES: dict[str, IndexState] = {
    "serving": "ready",
    "failed": "unavailable",
    "rejected": "unavailable",
    "held": "unavailable",
}
# The names of the environment variables that storage libraries read.
_STORAGE_PREFIXES = (
    *("AWS_", "AZURE_", "FSSPEC_", "GCS", "GOOGLE_", "HF_"),
    *("SSL_CERT_", "STORAGE_EMULATOR"),
)
_STORAGE_SUFFIXES = ("_PROXY", "_CA_BUNDLE")


class IndexEntry(Struct, frozen=True):
    """Describes one version in a list of a server's models."""

    name: str
    version: str | None  # None if the model has no versions
    state: IndexState
    reason: str = ""  # why it failed


class ModelDescription(Struct, frozen=True):
    """Holds what a protocol needs to give a model's metadata."""

    name: str
    version: str | None  # the version that is described
    versions: list[str]  # all that serve
    platform: str
    signature: Signature
    model: Model | None = None  # for a model with no code
    message: dict[str, Any] | None = None  # its Open Inference metadata, if it writes its own


class ModelRepository(Protocol):
    """Lists, describes, loads and unloads an API's models for the protocols.

    Any thread may call it, and its methods raise HTTPError. A version of None means the default.
    """

    def entries(self, name: str | None = None) -> list[IndexEntry]:
        """Return the versions of one model or of all, with each model's lowest first."""

    def resolve(self, name: str, version: str | None) -> str | None:
        """Return the version that would answer, without loading it."""

    def describe(self, name: str, version: str | None) -> ModelDescription:
        """Return a version's description, loading it if need be."""

    def is_ready(self) -> bool:
        """Return, without blocking, whether every model that has been loaded is ready."""

    def load(self, name: str, refresh: bool) -> None:
        """Load a model in this worker. With `refresh`, look in storage for a new version first."""

    def unload(self, name: str) -> None:
        """Stop serving a model in this worker, and try no new version of it, until `load`."""


class ModelRegistry:
    """Holds an API's models by name and version, as a `ModelLookup` and a `ModelRepository`.

    A new registry is empty, and stays so for an API with no models. Otherwise a start calls `open`
    to fetch the models and `start` to validate them, and a server then calls `follow`.
    """

    loader: ModelLoader  # `open` sets these four
    validator: Validator
    _cache: ModelCache
    _controller: ControllerClient

    def __init__(self, spec: ApiSpec) -> None:
        self.is_open = False
        self.single: str | None = None  # the API's single model, which goes by the API's name
        self.code_signature: Signature | None = None  # the predictor's; None if there is no code
        self.is_caching = bool(spec.predictor.models and spec.predictor.models.caching)
        self._spec = spec
        self._own_controllers = ControllerPool()  # used only where there is no supervisor
        self._shadow: ShadowRunner | None = None
        self._is_unloaded = False  # The administrator has unloaded the API itself.
        # This guards changes to the three below. Requests read them without it.
        self._lock = threading.RLock()
        self.models: dict[str, Versions] = {}
        self._tables: dict[str, VersionTable] = {}  # the `models` that come from storage
        self._unloaded: dict[str, Plan | None] = {}  # the plans of models that are unloaded

    # Starting and stopping.

    def open(
        self,
        options: ModelOptions,
        code: Callable[[], Mapping[str, Any]],
        project: ProjectDigest | None = None,
    ) -> None:
        """List the models, choose their runtime and fetch their files. Raises StartError.

        `code` imports the predictor's file, and is called only if the runtime depends on it.
        """
        spec = self._spec
        assert spec.predictor.models is not None
        self._models_spec = models = with_model_dir(spec, spec.predictor.models, options.model_dir)
        self.single = models.named[0].name if models.is_single else None
        downloads = DownloadCache(options.cache.root, options.cache.stores)
        self._cache = cache = ModelCache(downloads, models.cache_size, models.disk_cache_size)
        # The copies of local models are removed on `close` or at exit. A server cancels that in
        # `follow`, since its next start may find the originals overwritten.
        self._drop_copies = weakref.finalize(self, cache.drop_local_copies)
        connect = options.connect or partial(ControllerClient, self._own_controllers)
        self._controller = controller = connect(self._apply_plans)
        self.validator = Validator(
            spec, models, cache, controller, is_thorough=options.is_thorough, is_job=options.is_job
        )
        self._shadow = ShadowRunner(spec.rollout, cache, controller) if spec.rollout else None
        self.is_open = True
        controller.join(_controller_config(spec, models, options, project))

        self.loader = ModelLoader(spec, models, options, self, controller, self.serving(), code)
        cache.loader = self.loader
        self.models.update(self.loader.external)
        if spec.rollout and spec.rollout.mode == "shadow" and not self.loader.has_signatures:
            raise SpecError(
                "rollout.mode: a shadow repeats the inputs that a client gave a model, "
                'and this predictor runs its models itself; use "canary"'
            )
        self.validator.fetch_all(self.serving)

    def on_load(self, finish: Callable[[ModelVersion], None]) -> None:
        """Set the predictor's part in loading each version. It may raise StartError."""
        self.loader.finish = finish
        for name in self.loader.external:
            if latest := self.models[name].latest():
                finish(latest)

    def start(self, build: Callable[[], Gate | None], *, is_lazy: bool) -> None:
        """Load and validate the first versions, up to `Validator.confirm_start`. Raises StartError.

        `build` builds the predictor, and is called again if a version fails. `is_lazy` says that
        the predictor loads the versions, so none can be loaded before it is built.
        """
        loads_latest = self._spec.predictor.code is None or not self._models_spec.folder

        def is_eager(revision: Revision) -> bool:
            if is_lazy:
                return False
            is_latest = revision == self._plan(revision.model).latest
            return (is_latest and loads_latest) or self.loader.loads_all_at_start

        self.validator.validate_all(self.serving, is_eager, build)

    def follow(self, is_spare: Callable[[], bool]) -> None:
        """Start trying new versions. `is_spare` says whether there is capacity for a shadow."""
        if self.is_open:
            self._drop_copies.detach()
            if self._shadow:
                self._shadow.start(is_spare)
            threading.Thread(target=self._follow, name="cortex-trials", daemon=True).start()

    def close(self) -> None:
        """Stop polls, downloads and shadow runs, and remove copies that no later start needs."""
        if self.is_open:
            self._own_controllers.close()
            self._cache.close()
            self._drop_copies()
            if self._shadow:
                self._shadow.stop()

    def _follow(self) -> None:
        """Remove the copies that earlier runs left on disk, and then run trials for ever."""
        for revision in self.serving():
            with suppress(StartError):
                if has_changed(revision.artifact):  # Only its copy is left, so lock that first.
                    self._cache.fetch(revision)
        paths = [self._models_spec.folder, *(each.path for each in self._models_spec.named)]
        for path in filter(None, paths):
            with suppress(StorageError):
                self._cache.downloads.sweep(path)
        self._cache.downloads.sweep_orphans()
        self.validator.run_trials()

    def _apply_plans(self, plans: Mapping[str, Plan | None]) -> None:
        """Apply the controller's new plans, and queue their trials. None removes a model."""
        with self._lock:
            for name, plan in plans.items():
                if name in self._unloaded:
                    self._unloaded[name] = plan
                    continue
                table = self._tables.get(name) or self._add_table(name)
                trial = table.plan.trial
                table.apply(plan or Plan())
                if plan is None:
                    del self._tables[name], self.models[name]
                elif plan.trial and plan.trial != trial:
                    self.validator.trials.put((table, plan.trial))

    def _add_table(self, name: str) -> VersionTable:
        self._tables[name] = self.models[name] = table = VersionTable(
            self._models_spec.of(name),
            self._spec.public_name(name),
            self._cache,
            self._controller,
            self._shadow,
            self.validator.check_first_use,
        )
        return table

    def _plan(self, name: str) -> Plan:
        table = self._tables.get(name)
        return table.plan if table else Plan()

    # Lookup, by a model's name in the spec or in storage. `ModelLookup` describes the first three.

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name, versions in self.models.copy().items() if versions.listed())

    def of(self, name: str) -> Versions:
        if (versions := self.models.get(name)) is None:
            raise _unknown(name, self.names)
        return versions

    def loaded(self) -> dict[str, Model]:
        latest = {name: versions.latest() for name, versions in self.models.copy().items()}
        return {name: each.loaded for name, each in latest.items() if each and each.loaded}

    def serving(self) -> list[Revision]:
        """Return the revisions that serve, with each model's latest first, and then its newest."""
        with self._lock:
            plans = [table.plan for table in self._tables.values()]
        ordered = ([plan.latest, *reversed(plan.serving)] for plan in plans)
        return [each for revisions in ordered for each in dict.fromkeys(revisions) if each]

    def has_revisions(self, name: str) -> bool:
        """Return whether a model has versions from storage, which the gate checks."""
        return bool(self._plan(name).revisions)

    def any_available(self) -> bool:
        """Return whether some model can answer now. This may wait for another server."""
        return any(versions.is_available() for versions in self.models.copy().values())

    # The `ModelRepository`, which goes by the names that callers use.

    def require(self, name: str | None) -> None:
        """Raise UnknownModel unless this names the API, or one of its several models."""
        if name is None or name == self._spec.name:
            if self._is_unloaded:
                raise UnknownModel(f"{quote(self._spec.name)} has been unloaded")
        elif self.single or name not in self.models:
            raise _unknown(name, [self._spec.name, *(() if self.single else self.names)])

    def entries(self, name: str | None = None) -> list[IndexEntry]:
        def entry(model: str, version: str | None, state: str, error: str | None) -> IndexEntry:
            try:
                self.require(model)
            except UnknownModel:  # The administrator has unloaded it.
                return IndexEntry(model, version, "unavailable", error or "")
            return IndexEntry(model, version, _INDEX_STATES.get(state, "loading"), error or "")

        found = [
            entry(model["name"], each["version"], each["state"], each["error"])
            for model in self.status()
            for each in model["versions"]
        ]
        names = {each.name for each in found}
        if self.code_signature and self._spec.name not in names:
            found.append(entry(self._spec.name, None, "serving", None))
            names.add(self._spec.name)
        if name is not None and name not in names:
            raise _unknown(name, names)
        return [each for each in found if name in (None, each.name)]

    def resolve(self, name: str, version: str | None) -> str | None:
        model = self._model_named(name, version)
        return model and self.of(model).resolve(version or LATEST)

    def describe(self, name: str, version: str | None) -> ModelDescription:
        model, number = self._model_named(name, version), self.resolve(name, version)
        numbers = [each for each, _ in self.of(model).listed()] if model else []
        if self.code_signature:
            return ModelDescription(name, number, numbers, "python", self.code_signature)
        assert model and number
        leased = ModelContext(is_live=False).acquire(self, model, number)
        loaded, number = leased.model, leased.version
        return ModelDescription(name, number, numbers, loaded.platform, loaded.signature, loaded)

    def is_ready(self) -> bool:
        return True

    def load(self, name: str, refresh: bool) -> None:
        is_api = name == self._spec.name
        model = (self.single if is_api else None) or name
        is_stored = model in self._tables or model in self._unloaded
        if is_api and self.code_signature and not is_stored:  # The name means the predictor.
            self._is_unloaded = False
            return
        if not self.is_open or (self.single and not is_api):
            raise UnknownModel(f"no model named {quote(name)}; the API has only its own")
        with self._lock:
            if model in self._unloaded:
                self._apply_plans({model: self._unloaded.pop(model)})
        if refresh:
            self._controller.refresh()
            if table := self._tables.get(model):
                table.wait_for_trial()
        ModelContext(is_live=False).acquire(self, model)
        if is_api:
            self._is_unloaded = False

    def unload(self, name: str) -> None:
        self.entries(name)  # This raises UnknownModel if there is no such model.
        if name == self._spec.name:
            self._is_unloaded = True
        model = self.single or name
        with self._lock:
            if table := self._tables.get(model):
                plan = table.plan
                self._apply_plans({model: None})
                self._unloaded[model] = plan

    def _model_named(self, name: str, version: str | None) -> str | None:
        """Return the model that callers know by this name, or None if it means the predictor."""
        self.require(name)
        if self.single or name in self.models:
            return self.single or name
        if not self.code_signature:
            raise _unknown(name, self.names)
        if version not in (None, LATEST):
            raise UnknownModel(f"{quote(name)} has no version {quote(version)}, nor any other")
        return None

    # For operators.

    def status(self, *, for_callers: bool = True) -> list[dict[str, Any]]:
        """Return each model's entry in `GET /models`. Callers are not shown the server's paths."""
        if not self.is_open:
            return []
        models = self._controller.status(for_callers)
        providers = {  # Only this worker knows what its versions run on.
            (self._spec.public_name(each.name), each.version): each.loaded.provider
            for each in self._cache.loaded.copy().values()
            if each.loaded
        }
        for model in models:
            for each in model["versions"]:
                if provider := providers.get((model["name"], each["version"])):
                    each["provider"] = provider
        models += [
            {
                "name": self._spec.public_name(name),
                "versions": [
                    {"version": version, "state": "serving", "error": None}
                    for version, _ in self.models[name].listed()
                ],
                "labels": dict(self._models_spec.of(name).choice.labels),
                "rollout": None,
                "error": None,
            }
            for name in self.loader.external
        ]
        return sorted(models, key=lambda model: model["name"])

    def controller(self, name: str) -> ControllerClient:
        """Return what the administrator changes a model's versions through. Raises UnknownModel."""
        if not self.is_open:
            raise UnknownModel(f"{quote(name)} has no versions, as its API has no predictor.models")
        return self._controller

    def snapshot(self) -> Snapshot:
        """Return this worker's metrics of its models."""
        return self._cache.metrics() if self.is_open else {}


def _controller_config(
    spec: ApiSpec, models: ModelsSpec, options: ModelOptions, project: ProjectDigest | None
) -> ControllerConfig:
    cache_dir, state_dir = options.cache.root, options.state_dir
    records_dir = urls.join(spec.state_root(state_dir), "rollouts") if state_dir else None
    return ControllerConfig(
        models=models,
        single_name=spec.name if models.is_single else None,
        rollout=spec.rollout,
        cache_dir=cache_dir,
        search=replace(
            search_options(spec),
            has_code=spec.predictor.code is not None,
            is_lazy=models.caching,
            excluded=tuple(str(folder) for folder in (cache_dir, records_dir) if folder),
        ),
        records_dir=records_dir,
        backup_name=spec.name if spec.rollout and not spec.metadata_root else None,
        project=project,
        variables=tuple(
            (name, value)
            for name, value in sorted(os.environ.items())
            if name.upper().startswith(_STORAGE_PREFIXES)
            or name.upper().endswith(_STORAGE_SUFFIXES)
        ),
    )


def _unknown(name: str, known: Collection[str]) -> UnknownModel:
    return UnknownModel(f"no model named {quote(name)}; {suggest(name, known)}")
