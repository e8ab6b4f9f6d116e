"""From model files to a catalogue and its client. Each runtime is imported only if it is used."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec import Struct

from cortex.lib.client.base import Client
from cortex.lib.client.python import PythonClient
from cortex.lib.log import logger
from cortex.lib.model.catalogue import Catalogue, FixedVersions, ModelVersion, Runnable
from cortex.lib.model.files import VersionFiles
from cortex.lib.model.inventory import Inventory
from cortex.lib.model.layout import onnx_file
from cortex.lib.spec.api_spec import ApiSpec, ModelSpec, PredictorType, TfServingSpec


class ModelLoader(Struct, frozen=True):
    spec: ApiSpec
    inventory: Inventory
    threads: int
    cache_dir: Path
    model_dir: Path | None

    def load(self, kind: PredictorType) -> tuple[Catalogue, Client]:
        spec = self.spec
        if kind == "python":
            catalogue = self._catalogue(None)
            return catalogue, PythonClient(catalogue, spec)
        if kind == "onnx":
            from cortex.lib.client.onnx.client import OnnxClient

            catalogue = self._catalogue(self._onnx)
            return catalogue, OnnxClient(catalogue, spec)

        from cortex.lib.client.tensorflow.client import TensorFlowClient

        server = spec.predictor.tf_serving
        catalogue = self._in_tf_serving(server) if server else self._catalogue(self._saved_model)
        return catalogue, TensorFlowClient(catalogue, spec)

    def _catalogue(self, load: Callable[[ModelSpec, VersionFiles], Runnable] | None) -> Catalogue:
        models = {}
        for model, versions in self.inventory.items():
            models[model.name] = FixedVersions(
                ModelVersion(
                    model.name,
                    files.version,
                    files.folder,
                    load(model, files) if load and self._loads_at_start(model, files) else None,
                    load=load and partial(load, model, files),
                    timestamp=files.timestamp,
                )
                for files in versions
            )
        return Catalogue(models)

    def _loads_at_start(self, model: ModelSpec, files: VersionFiles) -> bool:
        """The newest version of each model that the spec names does. Others load on first use."""
        models = self.spec.predictor.models
        return bool(models and not models.folder) and files is self.inventory[model][-1]

    def _onnx(self, model: ModelSpec, files: VersionFiles) -> Runnable:
        from cortex.lib.client.onnx.model import OnnxModel

        graph = str(onnx_file(files.names, model.file, str(model.path)))
        loaded = OnnxModel(files.folder / graph, str(model.path), self.spec, self.threads)
        provider = loaded.session.get_providers()[0]
        logger.info("loaded %s, version %s, on %s", graph, files.version, provider)
        return loaded

    def _saved_model(self, model: ModelSpec, files: VersionFiles) -> Runnable:
        from cortex.lib.client.tensorflow.saved_model import SavedModel

        loaded = SavedModel(files.folder, model, self.spec, self.threads)
        if self._loads_at_start(model, files):
            loaded.open()
            logger.info("loaded version %s in TensorFlow; signature: %s", files.version, loaded.key)
        return loaded

    def _in_tf_serving(self, server: TfServingSpec) -> Catalogue:
        from cortex.lib.client.tensorflow.connection import Connection
        from cortex.lib.client.tensorflow.registration import Registration
        from cortex.lib.client.tensorflow.served import ServedModel
        from cortex.lib.client.tensorflow.waiting import Patience

        connection, registration = Connection(server), None
        if ours := {model.served_as: files for model, files in self.inventory.items() if files}:
            registration = Registration(connection, ours, self.cache_dir, self.model_dir)
        patience = Patience(server)
        if registration:
            registration.register(patience)
        models = {
            model.name: ServedModel(connection, model, self.spec, versions, registration)
            for model, versions in self.inventory.items()
        }
        for served in models.values():
            served.wait(patience)
        return Catalogue(models)
