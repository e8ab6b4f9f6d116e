"""The `onnx_client` that a predictor is given."""

from typing import Any, cast

from cortex.lib.client.clients import ModelClient
from cortex.lib.client.onnx.model import OnnxModel
from cortex.lib.tensor.signature import describe
from cortex.models.version import LATEST, Runnable


class OnnxClient(ModelClient):
    """`predict` gives a list of the outputs, in order."""

    @property
    def session(self) -> Any:
        """The `onnxruntime.InferenceSession`."""
        return cast(OnnxModel, self._use().model).session

    @property
    def sessions(self) -> dict[str, Any]:
        return {name: self.get_model(name)["session"] for name in self._catalogue.names}

    def get_model(
        self, model_name: str | None = None, model_version: str = LATEST
    ) -> dict[str, Any]:
        model = cast(OnnxModel, self._use(model_name, model_version).model)
        return {
            "session": model.session,
            "signatures": model.session.get_inputs(),
            "input_signatures": self._describe(model),
        }

    def handler_signatures(self) -> tuple[object, object]:
        session = cast(OnnxModel, self._model()).session
        return session.get_inputs(), session.get_outputs()

    def _result(self, model: Runnable, outputs: list[Any]) -> list[Any]:
        return outputs

    def _describe(self, model: Runnable) -> dict[str, dict[str, object]]:
        return describe(model.signature.inputs)
