"""The `onnx_client` that a predictor is given."""

from typing import Any, cast

from cortex.lib.client.onnx.model import OnnxModel
from cortex.lib.client.run import run_model
from cortex.lib.context import CallContext, current_context
from cortex.lib.model.catalogue import LATEST, Catalogue
from cortex.lib.tensor.signature import describe


class OnnxClient:
    def __init__(self, catalogue: Catalogue, name: str) -> None:
        self._catalogue = catalogue
        self._name = name

    def predict(
        self,
        model_input: Any = None,
        model_name: str | None = None,
        model_version: str = LATEST,
        *,
        payload: Any = None,
    ) -> list[Any]:
        """The model's outputs, in order.

        A lone model answers to any `model_name`. `payload` is Cortex 0.13's name for the input.
        """
        context = current_context()
        model = self._model(context, str(model_version))
        feed = model.binder.bind(payload if model_input is None else model_input)
        return run_model(model, feed, context)

    @property
    def session(self) -> Any:
        """The `onnxruntime.InferenceSession`."""
        return self._model(current_context()).session

    @property
    def input_signature(self) -> dict[str, dict[str, object]]:
        return describe(self._model(current_context()).signature.inputs)

    def _model(self, context: CallContext, version: str = LATEST) -> OnnxModel:
        return cast(OnnxModel, context.lease(self._catalogue, self._name, version).model)
