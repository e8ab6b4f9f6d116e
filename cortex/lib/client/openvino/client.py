"""The `openvino_client` that a predictor is given."""

from typing import Any, cast

from cortex.lib.client.clients import ModelClient
from cortex.lib.client.openvino.model import OpenVinoModel
from cortex.lib.tensor.signature import describe
from cortex.models.version import LATEST, Runnable


class OpenVinoClient(ModelClient):
    """`predict` gives the outputs by name."""

    def get_model(self, model_name: str | None = None, model_version: str = LATEST) -> Any:
        """The `openvino.CompiledModel`, in the shapes that it was loaded with."""
        return cast(OpenVinoModel, self._use(model_name, model_version).model).first.compiled

    def handler_signatures(self) -> tuple[object, object]:
        signature = self._model().signature
        return describe(signature.inputs), describe(signature.outputs)

    def _result(self, model: Runnable, outputs: list[Any]) -> dict[str, Any]:
        return {x.name: each for x, each in zip(model.signature.outputs, outputs, strict=True)}

    def _describe(self, model: Runnable) -> dict[str, dict[str, object]]:
        return describe(model.signature.inputs)
