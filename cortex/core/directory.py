"""An API's models as callers know them: by name and version, each with its state and signature."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, Protocol

from msgspec import Struct

from cortex.config.spec import ApiSpec
from cortex.core.open_inference import tensor_metadata
from cortex.lib.client.model import Model
from cortex.lib.errors import HTTPError, UnknownModel, UnknownOperation
from cortex.lib.tensor.signature import Signature
from cortex.lib.wording import quote, suggest
from cortex.models.context import ModelContext
from cortex.models.version import LATEST, Catalogue

if TYPE_CHECKING:
    from cortex.core.predictor.base import Predictor
    from cortex.models.registry import Supply

IndexState = Literal["ready", "loading", "unavailable"]

_STATES: dict[str, IndexState] = {
    "serving": "ready",
    "failed": "unavailable",
    "rejected": "unavailable",
}


class IndexEntry(Struct, frozen=True):
    name: str
    version: str | None  # None: it has no versions
    state: IndexState
    reason: str = ""  # why it failed


class ModelDescription(Struct, frozen=True):
    name: str
    version: str | None  # that is described
    versions: list[str]  # that serve
    platform: str
    signature: Signature
    model: Model | None = None  # if no code stands before it
    message: dict[str, Any] | None = None  # its V2 metadata, if it writes its own

    def metadata(self) -> dict[str, Any]:
        """Return the model's metadata as Open Inference has it."""
        return self.message or {
            "name": self.name,
            "versions": self.versions,
            "platform": self.platform,
            "inputs": tensor_metadata(self.signature.inputs, outputs=False),
            "outputs": tensor_metadata(self.signature.outputs, outputs=True),
        }


class ModelRepository(Protocol):
    """For any thread. Each method raises HTTPError. A version of None is the default one."""

    def predictor(self, name: str | None, version: str | None) -> "Predictor":
        """No name means the API's only model."""

    def entries(self, name: str | None = None) -> list[IndexEntry]:
        """Of one model or of all, each one's lowest version first."""

    def resolve(self, name: str, version: str | None) -> str | None:
        """The version that would answer. It loads nothing."""

    def describe(self, name: str, version: str | None) -> ModelDescription: ...

    def is_ready(self) -> bool:
        """Whether every model that has been loaded is. It must not wait."""

    def load(self, name: str, anew: bool) -> None:
        """This worker's part. With `anew`, storage is read again even if the model serves."""

    def unload(self, name: str) -> None: ...


class Admin(Protocol):
    """Changes what all of a server's workers serve. Each returns once that is done."""

    def switch(self, name: str, is_on: bool) -> None:
        """Loads or unloads a model. Raises HTTPError."""

    def reconfigure(self, model_list: bytes) -> None:
        """Replaces the models with those of a ModelServerConfig. Raises HTTPError."""


class Alone:
    """The `Admin` of a process with no supervisor."""

    def __init__(self, directory: ModelRepository) -> None:
        self._directory = directory

    def switch(self, name: str, is_on: bool) -> None:
        if is_on:
            self._directory.load(name, True)
        else:
            self._directory.unload(name)

    def reconfigure(self, model_list: bytes) -> None:
        raise UnknownOperation("only `cortex serve` can replace its list of models")


class OwnDirectory:
    """Of one predictor. It answers to the API's name, and to those of its models if several."""

    def __init__(
        self, spec: ApiSpec, own: "Predictor", catalogue: Catalogue, supply: "Supply | None"
    ) -> None:
        self._spec = spec
        self._own = own
        self._catalogue = catalogue
        self._supply = supply
        self._is_unloaded = False  # under the API's name

    def predictor(self, name: str | None, version: str | None) -> "Predictor":
        if name is None or name == self._spec.name:
            if self._is_unloaded:
                raise UnknownModel(f"{quote(self._spec.name)} has been unloaded")
        elif self._own.model or name not in self._catalogue.models:
            names = [self._spec.name, *(() if self._own.model else self._catalogue.names)]
            raise UnknownModel(f"no model named {quote(name)}; {suggest(name, names)}")
        return self._own

    def entries(self, name: str | None = None) -> list[IndexEntry]:
        listed: list[Any] = self._supply.status() if self._supply else []
        found = [
            IndexEntry(
                x["name"], each["version"], self._state(x["name"], each), each["error"] or ""
            )
            for x in listed
            for each in x["versions"]
        ]
        if self._own.has_code and all(each.name != self._spec.name for each in found):
            found.append(IndexEntry(self._spec.name, None, self._state(self._spec.name, {})))
        if name is None:
            return found
        if not (named := [each for each in found if each.name == name]):
            hint = suggest(name, {each.name for each in found})
            raise UnknownModel(f"no model named {quote(name)}; {hint}")
        return named

    def resolve(self, name: str, version: str | None) -> str | None:
        if (model := self._model(name, version)) is None:
            return None
        return self._catalogue.of(model).resolve(version or LATEST)

    def describe(self, name: str, version: str | None) -> ModelDescription:
        declared, number = self._own.declared.signature, self.resolve(name, version)
        if (model := self._model(name, version)) is None:
            return ModelDescription(name, None, [], "python", declared)
        versions = [each for each, _ in self._catalogue.of(model).listed()]
        if self._own.has_code:
            return ModelDescription(name, number, versions, "python", declared)
        assert self._supply is not None
        leased = ModelContext(is_live=False).lease(self._catalogue, model, number or LATEST)
        platform, loaded = leased.model.platform, leased.model
        return ModelDescription(name, leased.version, versions, platform, loaded.signature, loaded)

    def is_ready(self) -> bool:
        return True

    def load(self, name: str, anew: bool) -> None:
        model = self._own.model if name == self._spec.name else name
        if self._own.has_code and name == self._spec.name and not self._is_stored(model or name):
            self._is_unloaded = False
            return
        if self._supply is None or (self._own.model and name != self._spec.name):
            raise UnknownModel(f"no model named {quote(name)}; the API has only its own")
        self._supply.load(model or name, anew)
        self._is_unloaded &= name != self._spec.name

    def unload(self, name: str) -> None:
        self.entries(name)
        self._is_unloaded |= name == self._spec.name
        if self._supply:
            self._supply.unload(self._own.model or name)

    def _is_stored(self, model: str) -> bool:
        return bool(self._supply and self._supply.is_stored(model))

    def _state(self, name: str, version: dict[str, Any]) -> IndexState:
        with suppress(HTTPError):
            self.predictor(name, None)
            return _STATES.get(version.get("state", "serving"), "loading")
        return "unavailable"

    def _model(self, name: str, version: str | None) -> str | None:
        """Its name in the catalogue. None for a predictor that has no one model."""
        self.predictor(name, version)
        if model := self._own.model or (name if name in self._catalogue.models else None):
            return model
        if not self._own.has_code:
            raise UnknownModel(
                f"no model named {quote(name)}; {suggest(name, self._catalogue.names)}"
            )
        if version not in (None, LATEST):
            raise UnknownModel(f"{quote(name)} has no version {quote(version)}, nor any other")
        return None
