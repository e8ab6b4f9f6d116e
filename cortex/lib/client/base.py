"""What the clients that predictors are given have in common."""

from abc import ABC, abstractmethod
from typing import Any

from cortex.lib.client.run import run_model, using_model
from cortex.lib.context import current_context
from cortex.lib.errors import UnknownModel
from cortex.lib.model.catalogue import LATEST, Catalogue, ModelVersion, Runnable
from cortex.lib.spec.api_spec import ApiSpec
from cortex.lib.storage import urls
from cortex.lib.wording import listing, quote, suggest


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
            versions = self._catalogue.all(name)
            metadata[name] = {
                "versions": [each.version for each in versions],
                "timestamps": [each.timestamp for each in versions],
            }
            if self.caching:
                in_s3 = urls.is_remote(paths.get(name) or self._models.folder or "")
                metadata[name]["provider"] = "s3" if in_s3 else "local"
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
        return leased

    def _name(self, name: str | None) -> str:
        """A lone model answers to any."""
        names = self._catalogue.names
        if self._models.lone:
            return names[0]
        if name is None:
            raise UnknownModel(f"the API has the models {listing(names)}; give a model_name")
        if name not in self._catalogue:
            raise UnknownModel(f"no model named {quote(name)}; {suggest(name, names)}")
        return name


class RunningClient(Client, ABC):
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
        latest = {name: self._catalogue.find(name).loaded for name in self._catalogue.names}
        signatures = {name: self._describe(model) for name, model in latest.items() if model}
        lone = {"model_signature": self.input_signature} if self._models.lone else {}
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
