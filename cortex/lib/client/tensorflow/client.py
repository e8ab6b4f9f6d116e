"""The `tensorflow_client` that a predictor is given."""

from contextlib import suppress
from typing import Any

from cortex.lib.client.clients import ModelClient
from cortex.lib.client.tensorflow.flat import flat_list
from cortex.lib.client.tensorflow.signature import TensorFlowModel
from cortex.lib.errors import UnknownModel
from cortex.lib.tensor.signature import TensorType
from cortex.models.context import ModelContext
from cortex.models.version import Runnable


class TensorFlowClient(ModelClient):
    """`predict` gives the outputs by name."""

    @property
    def stub(self) -> Any:
        """TF Serving's PredictionService. Its calls reach the same versions as `predict` does."""
        connection = getattr(self._model(self._catalogue.names[0]), "connection", None)
        if connection is None:
            raise AttributeError("there is no stub: the model runs here, and not in TF Serving")
        from cortex.lib.client.tensorflow.stub import VersionInterceptor  # it needs gRPC

        return connection.prediction_stub(VersionInterceptor(self._registered_number))

    def _registered_number(self, served_as: str, version: str) -> int | None:
        """Lease a version of a model that we have registered, and return TF Serving's number."""
        models = self._models
        model = models.named[0] if models.lone else models.of(served_as)
        if model.path and model.served_as == served_as and model.name in self._catalogue.models:
            return getattr(self._use(model.name, version).model, "asked", None)
        return None

    @property
    def metadata(self) -> dict[str, dict[str, Any]]:
        if self.caching:
            return super().metadata
        context, metadata = ModelContext(is_live=False), {}
        for name in self._catalogue.names:
            for number, _ in self._catalogue.of(name).listed():
                with suppress(UnknownModel):  # it has just been retired
                    version = context.lease(self._catalogue, name, number)
                    metadata[f"{name}-{number}"] = {
                        "disk_path": version.folder and str(version.folder),
                        "signature_def": _tensorflow(version.model).definitions_as_json,
                        "signature_key": _tensorflow(version.model).key,
                        "input_signatures": self._describe(version.model),
                    }
        return metadata

    def handler_signatures(self) -> tuple[object, object]:
        definitions = _tensorflow(self._model()).definitions_as_json
        return definitions, definitions

    def _result(self, model: Runnable, outputs: list[Any]) -> dict[str, Any]:
        values = map(flat_list, outputs) if self._spec.tensors.flat_tf_outputs else outputs
        return {
            field.name: value for field, value in zip(model.signature.outputs, values, strict=True)
        }

    def _describe(self, model: Runnable) -> dict[str, dict[str, object]]:
        described: dict[str, dict[str, object]] = {}
        for field in model.signature.inputs:
            assert isinstance(field.type, TensorType)
            sizes = [-1 if size is None else size for size in field.type.shape or ()]
            shape = sizes or ["unknown" if field.type.shape is None else "scalar"]
            described[field.name] = {"shape": shape, "type": field.type.name}
        return described


def _tensorflow(model: object) -> TensorFlowModel:
    assert isinstance(model, TensorFlowModel)
    return model
