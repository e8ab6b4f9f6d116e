"""What the clients that predictors are given have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from cortex.config.spec import ApiSpec
from cortex.lib.errors import UnknownModel
from cortex.lib.storage import urls
from cortex.lib.wording import listing, quote
from cortex.models.context import current_context
from cortex.models.inference import run_model, using_model
from cortex.models.version import LATEST, NOT_LOADED, Catalogue, ModelVersion, Runnable


class Client:
    def __init__(self, catalogue: Catalogue, spec: ApiSpec) -> None:
        assert spec.predictor.models is not None
        self._catalogue = catalogue
        self._spec = spec
        self._models = spec.predictor.models
        self.caching = self._models.caching

    @property
    def metadata(self) -> dict[str, dict[str, Any]]:
        metadata: dict[str, dict[str, Any]] = {}
        paths = {model.name: model.path for model in self._models.named}
        for name in self._catalogue.names:
            listed = self._catalogue.of(name).listed()
            metadata[name] = {
                "versions": [version for version, _ in listed],
                "timestamps": [timestamp for _, timestamp in listed],
            }
            if self.caching:
                path = paths.get(name) or self._models.folder or ""
                metadata[name]["provider"] = urls.scheme(path) if urls.is_remote(path) else "local"
        return metadata

    def summary(self) -> dict[str, object]:
        """What Cortex told callers about the models, less the server's paths."""
        shown = {
            name: {key: value for key, value in facts.items() if key != "disk_path"}
            for name, facts in self.metadata.items()
        }
        return {"model_metadata": shown}

    def _use(self, name: str | None = None, version: str = LATEST) -> ModelVersion:
        """Leases it for user code to run, so that it counts as the version that answered."""
        context = current_context()
        leased = context.lease(self._catalogue, self._name(name), str(version))
        context.used.add(leased)
        context.is_exposed = True
        return leased

    def _name(self, name: str | None) -> str:
        """A lone model answers to any. With none, it is the one that the request has chosen."""
        if self._models.lone:
            return self._models.named[0].name
        if name is None and (name := current_context().chosen_model) is None:
            names = listing(self._catalogue.names)
            raise UnknownModel(f"the API has the models {names}; give a model_name")
        return name if isinstance(name, str) else quote(name)


class ModelClient(Client, ABC):
    """Of models that the server runs."""

    def predict(
        self,
        model_input: Any = None,
        model_name: str | None = None,
        model_version: str = LATEST,
        *,
        payload: Any = None,
    ) -> Any:
        """`payload` is Cortex 0.13's name for the input."""
        context, value = current_context(), payload if model_input is None else model_input

        def use(version: ModelVersion, value: Any) -> Any:
            model = version.model
            return self._result(model, run_model(version, model.binder.bind(value), context))

        name, version = self._name(model_name), str(model_version)
        context.outputs = outputs = using_model(self._catalogue, name, version, context, use, value)
        return outputs

    @property
    def input_signature(self) -> dict[str, dict[str, object]]:
        return self._describe(self._model())

    @property
    def input_signatures(self) -> dict[str, dict[str, dict[str, object]]]:
        return {name: self._describe(self._model(name)) for name in self._catalogue.names}

    def summary(self) -> dict[str, object]:
        """It loads nothing that is not loaded yet."""
        signatures = {name: self._describe(x) for name, x in self._catalogue.loaded().items()}
        lone = {"model_signature": next(iter(signatures.values()), {})} if self._models.lone else {}
        return {**lone, "model_signatures": signatures, **super().summary()}

    @abstractmethod
    def handler_signatures(self) -> tuple[object, object]:
        """What `pre_inference` and `post_inference` are given."""

    @abstractmethod
    def _result(self, model: Runnable, outputs: list[Any]) -> Any: ...

    @abstractmethod
    def _describe(self, model: Runnable) -> dict[str, dict[str, object]]: ...

    def _model(self, name: str | None = None) -> Runnable:
        return current_context().lease(self._catalogue, self._name(name)).model


# The `python_client` that a predictor is given: its own `load_model` does the loading.


class PythonClient(Client):
    load: Callable[[str], Any] | None = None

    def set_load_method(self, load: Callable[[str], Any]) -> None:
        self.load = load

    def get_model(self, model_name: str | None = None, model_version: str = LATEST) -> Any:
        """What `load_model` returned for that version."""
        if self.load is None or (model := self._use(model_name, model_version).own) is NOT_LOADED:
            raise RuntimeError("get_model cannot load in __init__; call it in predict")
        return model
