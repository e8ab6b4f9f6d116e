"""The folder's models as a `Directory`: which are loaded, which answers, and swapping them."""

import gc
import threading
import weakref
from collections.abc import Callable
from contextlib import closing, suppress
from functools import cmp_to_key, partial
from time import monotonic
from typing import Any, NoReturn

from mlserver.errors import MLServerError
from mlserver.settings import ModelSettings
from msgspec import Struct
from msgspec.structs import replace

from cortex.compat.mlserver.model import Calls, Hosted, signature_of, status_of
from cortex.compat.mlserver.repository import Repository, label
from cortex.compat.mlserver.settings import IMPLEMENTATION, MODEL_SETTINGS
from cortex.config.spec import ApiSpec
from cortex.core.predictor.async_code import TaskRunner
from cortex.core.predictor.base import Predictor, guarded, user_code
from cortex.lib.errors import (
    HTTPError,
    InputError,
    ModelNotReady,
    ServerFault,
    SpecError,
    StartError,
    UnknownModel,
)
from cortex.lib.log import logger
from cortex.lib.wording import listing, quote, redact, suggest
from cortex.models.registry import IndexEntry, IndexState, ModelDescription
from cortex.models.version import LATEST

DRAIN_SECONDS = 30.0  # that a replaced model's requests get, before it is unloaded under them


class _Loaded(Struct, frozen=True):
    hosted: Hosted
    predictor: Predictor
    is_idle: threading.Event  # set once nothing refers to the predictor


class Models:
    def __init__(
        self, spec: ApiSpec, plain: Predictor, repository: Repository, server_name: str
    ) -> None:
        self._spec = spec
        self._plain = plain
        self._repository = repository
        self._server_name = server_name
        self._changing = threading.Lock()  # one change at a time. It replaces the two below whole
        self._models: dict[str, list[_Loaded]] = {}  # each one's default version last
        self._loading: list[IndexEntry] = []

    def predictor(self, name: str | None, version: str | None) -> Predictor:
        found = self._find(name, version)
        if not found.hosted.is_ready:
            raise ModelNotReady(f"{label(found.hosted.settings)} is not ready")
        return found.predictor

    def entries(self, name: str | None = None) -> list[IndexEntry]:
        """As in MLServer, only the whole list has the models that are not loaded."""
        known = {(x.name, x.version): x for x in self._loading}
        for each in (x.hosted for versions in self._models.values() for x in versions):
            state: IndexState = "ready" if each.is_ready else "unavailable"
            reason = "" if each.is_ready else "it is loaded, and has not said that it is ready"
            known[each.name, each.version] = IndexEntry(each.name, each.version, state, reason)
        if name is None:
            with suppress(StartError):
                for stored in self._repository.read(lambda file, fault: None):
                    key = stored.name, stored.version or None
                    known.setdefault(key, IndexEntry(*key, "unavailable"))
        elif not (known := {key: x for key, x in known.items() if x.name == name}):
            raise self._unknown(name)
        return sorted(known.values(), key=lambda each: (each.name, _rank(each.version)))

    def resolve(self, name: str, version: str | None) -> str | None:
        return self.predictor(name, version).version

    def describe(self, name: str, version: str | None) -> ModelDescription:
        found = self._find(name, version)
        message = guarded(found.hosted.metadata, "metadata")()
        versions = [x.hosted.version for x in self._models.get(name, ()) if x.hosted.version]
        signature = signature_of(message)
        platform = message.get("platform", "")
        return ModelDescription(
            name, found.hosted.version, versions, platform, signature, None, message
        )

    def is_ready(self) -> bool:
        return all(x.hosted.is_ready for versions in self._models.values() for x in versions)

    def load_all(self) -> None:
        """At the start. Raises StartError."""
        if not (stored := self._repository.read(_refuse)):
            raise SpecError(
                f"{self._repository.root} has no {MODEL_SETTINGS}, and {IMPLEMENTATION} is not set"
            )
        for name in dict.fromkeys(each.name for each in stored):
            self._replace(name, [each for each in stored if each.name == name], anew=False)

    def load(self, name: str, anew: bool) -> None:
        with self._changing:
            if name in self._models and not anew:
                return
            try:
                self._replace(name, self._stored(name), anew=anew)
            except StartError as error:
                logger.error("%s", error)
                if isinstance(cause := error.__context__, MLServerError):
                    raise HTTPError(status_of(cause), redact(str(cause))) from None
                problem = f"{quote(name)} could not be loaded; the server's log has the cause"
                raise ServerFault(problem) from None

    def unload(self, name: str) -> None:
        with self._changing:
            if name not in self._models:
                raise self._unknown(name)
            self._swap(name, [])

    def _find(self, name: str | None, version: str | None) -> _Loaded:
        models = self._models
        if name is None and len(models) > 1:
            raise InputError(f"the API has the models {listing(models)}; choose one with ?model=")
        if (name := next(iter(models), None) if name is None else name) is None:
            raise UnknownModel("no model is loaded")
        if name not in models:
            if any(each.name == name for each in self._loading):
                raise ModelNotReady(f"the model {quote(name)} is loading")
            raise self._unknown(name)
        versions = {each.hosted.version: each for each in models[name]}
        if version and version in versions:
            return versions[version]
        if not version or version == LATEST:
            return models[name][-1]
        hint = suggest(version, list(filter(None, versions)))
        raise UnknownModel(f"{quote(name)} has no version {quote(version)}; {hint}")

    def _unknown(self, name: str) -> UnknownModel:
        return UnknownModel(f"no model named {quote(name)}; {suggest(name, self._models)}")

    def _stored(self, name: str) -> list[ModelSettings]:
        """Another model's faulty file does not stand in the way. Raises StartError too."""
        serving = {each.hosted.settings._source for each in self._models.get(name, ())}

        def on_fault(file: str, fault: StartError) -> None:
            if file in serving:
                raise fault
            logger.warning("passed over: %s", fault)

        if stored := [each for each in self._repository.read(on_fault) if each.name == name]:
            return stored
        raise UnknownModel(f"the folder has no model named {quote(name)}")

    def _replace(self, name: str, stored: list[ModelSettings], *, anew: bool) -> None:
        """All of its versions, or none. Raises StartError."""
        fresh: list[Hosted] = []
        self._loading = [IndexEntry(name, each.version or None, "loading") for each in stored]
        try:
            for settings in sorted(stored, key=lambda each: _rank(each.version)):
                implementation, modules = self._repository.implementation(settings, anew=anew)
                fresh.append(hosted := Hosted(settings, modules, self._server_name))
                load = partial(hosted.load, implementation, self._spec.batching)
                _wait_for(load, f"loading {label(settings)}")
        except StartError:
            for each in fresh:
                _unload(each)
            raise
        else:
            self._swap(name, fresh)
        finally:
            self._loading = []

    def _swap(self, name: str, fresh: list[Hosted]) -> None:
        old = [(each.hosted, each.is_idle) for each in self._models.get(name, ())]
        models = self._models | {name: list(map(self._serving, fresh))}
        self._models = {key: versions for key, versions in models.items() if versions}
        deadline = monotonic() + DRAIN_SECONDS
        for hosted, is_idle in old:
            while not is_idle.wait(0.5) and monotonic() < deadline:
                gc.collect()  # a failed request's traceback may be all that holds it
            _unload(hosted)

    def _serving(self, hosted: Hosted) -> _Loaded:
        calls, is_idle = Calls(hosted, self._spec), threading.Event()
        weakref.finalize(calls, is_idle.set)
        predictor = replace(self._plain, handlers=calls.handlers(), version=hosted.version)
        return _Loaded(hosted, predictor, is_idle)


@cmp_to_key
def _rank(one: str | None, other: str | None) -> int:
    """The default is the highest: no version, or else the last as numbers if both are, or text."""
    if not (one and other):
        return (not one) - (not other)
    with suppress(ValueError):
        return int(one) - int(other)
    return (one > other) - (one < other)


def _refuse(file: str, fault: StartError) -> NoReturn:
    raise fault


def _wait_for(work: Callable[[], Any], doing: str) -> None:
    with user_code(doing), closing(TaskRunner()) as runner:
        runner.wait_for(work)


def _unload(hosted: Hosted) -> None:
    """It is out of service already, so a failure is only for the log."""
    try:
        _wait_for(hosted.unload, f"unloading {label(hosted.settings)}")
    except StartError as error:
        logger.error("%s", error)
