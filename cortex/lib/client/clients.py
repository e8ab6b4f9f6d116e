"""The clients that predictors are given, such as `python_client`, and what they have in common.

A runtime whose client has more members subclasses `ModelClient` in its own file.
"""

from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any, Protocol

from cortex.lib.client.model import Model
from cortex.lib.client.settings import LATEST, RuntimeSettings
from cortex.lib.tensor.signature import describe

Described = dict[str, dict[str, object]]  # the shape and type of each input, by name
Shaper = Callable[[Model, list[Any]], Any]  # from a model and its outputs to a client's result


class VersionSource(Protocol):
    """Gives a client the versions of an API's models, on behalf of the request that is running.

    A name of None means the model that the request has chosen. An API's only model answers to any
    name. A version that has been returned stays loaded until the request ends.
    """

    is_single: bool  # the API has one model
    caching: bool  # models are loaded on demand, into a cache

    def names(self) -> tuple[str, ...]:
        """Return the names of the models that have a version."""

    def metadata(self) -> dict[str, dict[str, Any]]:
        """Return each model's version numbers and timestamps, by name."""

    def loaded(self) -> dict[str, Model]:
        """Return the latest version of each model, of those that are loaded already."""

    def all_versions(self) -> Iterator[tuple[str, str, Path | None, Model]]:
        """Load each version of each model, and yield its name, number, folder and model."""

    def inspect(self, name: str | None) -> Model:
        """Return a model's latest version, for reading its signature and not for running."""

    def acquire(self, name: str | None, version: str) -> Any:
        """Return a version for user code to run: a `Model`, or what `load_model` returned."""

    def predict(self, name: str | None, version: str, value: Any, shape: Shaper) -> Any:
        """Run a version on a value, perhaps in a batch, and return `shape(model, outputs)`."""

    def registered_name(self, served_as: str) -> str | None:
        """Return our name for a model that we have loaded into TF Serving, given its name there."""


class Client:
    """Tells a predictor which models and versions its API has."""

    outputs_by_position = False  # true if `predict` returns a list, so that their order matters

    def __init__(self, source: VersionSource, settings: RuntimeSettings) -> None:
        self._source = source
        self._settings = settings
        self.caching = source.caching

    @property
    def metadata(self) -> dict[str, dict[str, Any]]:
        return self._source.metadata()

    def summary(self) -> dict[str, object]:
        """Return what callers may know about the models, which excludes the server's paths."""
        shown = {
            name: {key: value for key, value in facts.items() if key != "disk_path"}
            for name, facts in self.metadata.items()
        }
        return {"model_metadata": shown}


class PythonClient(Client):
    """The `python_client` of a predictor that loads its models itself, in `load_model`."""

    load: Callable[[str], Any] | None = None

    def set_load_method(self, load: Callable[[str], Any]) -> None:
        """Set the function that loads a version from the path of its folder."""
        self.load = load

    def get_model(self, model_name: str | None = None, model_version: str = LATEST) -> Any:
        """Return what `load_model` returned for a version."""
        if self.load is None:
            raise too_early_error()
        return self._source.acquire(model_name, model_version)


def too_early_error() -> RuntimeError:
    """Return the error for a call of `get_model` before `load_model` can have run."""
    return RuntimeError("get_model cannot load in __init__; call it in predict")


class ModelClient(Client):
    """The client of models that the server runs. `predict` returns their outputs by name."""

    def predict(
        self,
        model_input: Any = None,
        model_name: str | None = None,
        model_version: str = LATEST,
        *,
        payload: Any = None,
    ) -> Any:
        """Check and cast the input, and run the model. `payload` is another name for the input."""
        value = payload if model_input is None else model_input
        return self._source.predict(model_name, model_version, value, self._result)

    @property
    def input_signature(self) -> Described:
        return self._source.inspect(None).describe_inputs()

    @property
    def input_signatures(self) -> dict[str, Described]:
        return {name: self._source.inspect(name).describe_inputs() for name in self._source.names()}

    def summary(self) -> dict[str, object]:
        signatures = {name: x.describe_inputs() for name, x in self._source.loaded().items()}
        summary = {"model_signatures": signatures, **super().summary()}
        if self._source.is_single:
            return {"model_signature": next(iter(signatures.values()), {}), **summary}
        return summary

    def handler_signatures(self) -> tuple[object, object]:
        """Return the signatures that `pre_inference` and `post_inference` are given."""
        signature = self._source.inspect(None).signature
        return describe(signature.inputs), describe(signature.outputs)

    def _result(self, model: Model, outputs: list[Any]) -> Any:
        return {x.name: each for x, each in zip(model.signature.outputs, outputs, strict=True)}


class HuggingFaceClient(ModelClient):
    """The `huggingface_client` of a predictor. `predict` returns what /predict would."""

    def stream(
        self, payload: Any, model_name: str | None = None, model_version: str = LATEST
    ) -> Generator[str]:
        """Yield the text that a model generates for a payload, piece by piece."""
        model: Model = self._source.acquire(model_name, model_version)
        return model.stream(model.binder.bind(payload).values)
