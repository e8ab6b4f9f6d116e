"""Opens versions for the shelf. Each runtime is imported only if it is used."""

from collections.abc import Callable
from pathlib import Path

from cortex.config.spec import ApiSpec, BatchingSpec, ModelSpec, ModelsSpec
from cortex.lib.errors import HTTPError, ModelError
from cortex.lib.log import logger
from cortex.lib.model.contents import find_graph, find_network, find_saved_model
from cortex.lib.model.layout import MAPPING, MLMODEL, mapping_file, networks
from cortex.lib.storage import urls
from cortex.models.inference import decide_batching
from cortex.models.version import ModelVersion, Revision, Runnable

OPENVINO_EXTRA = "the [openvino] extra: install cortex-serve[openvino]"


class Runtime:
    """As it stands, that of a Python predictor: the server itself loads nothing."""

    def check(self, edition: Revision, folder: Path, model: ModelSpec) -> None:
        """Whether the files' names are those of a model. Raises ModelError."""

    def load(self, edition: Revision, folder: Path, model: ModelSpec) -> Runnable | None:
        return None

    def unload(self, loaded: Runnable) -> None:
        """Beyond dropping it."""

    def is_available(self, version: ModelVersion) -> bool:
        return True

    def recover(self, version: ModelVersion, error: HTTPError) -> bool:
        return False


class OnnxRuntime(Runtime):
    def __init__(self, spec: ApiSpec, threads: int, *, is_worker: bool) -> None:
        """Set up the models' threads. `is_worker` is false inside someone else's program."""
        from cortex.lib.client.onnx.threads import ThreadPools

        self._spec = spec
        self._pools = ThreadPools(threads, may_share=is_worker and spec.predictor.code is None)

    def check(self, edition: Revision, folder: Path, model: ModelSpec) -> None:
        find_graph(edition, folder, model)

    def load(self, edition: Revision, folder: Path, model: ModelSpec) -> Runnable:
        from cortex.lib.client.onnx.model import OnnxModel

        graph, source = find_graph(edition, folder, model), urls.shown(str(model.path))
        loaded = OnnxModel(folder / graph, source, self._spec, self._pools)
        _log_load(self._spec, edition, graph, loaded.provider)
        return loaded


class OpenVinoRuntime(Runtime):
    def __init__(self, spec: ApiSpec, threads: int) -> None:
        self._spec, self._threads = spec, threads

    def check(self, edition: Revision, folder: Path, model: ModelSpec) -> None:
        find_network(edition, model)

    def load(self, edition: Revision, folder: Path, model: ModelSpec) -> Runnable:
        from cortex.lib.client.openvino.model import OpenVinoModel

        graph, mapping = find_network(edition, model), mapping_file(edition.names)
        files, settings = (folder / graph, folder / mapping if mapping else None), model.openvino
        try:
            loaded = OpenVinoModel(*files, settings, self._spec, self._threads)
        except ModelError as error:
            raise ModelError(f"{urls.shown(str(model.path))}: {error}") from None
        _log_load(self._spec, edition, graph, loaded.provider)
        return loaded


class OpenVinoStandIn(OnnxRuntime):
    """Where OpenVINO is not installed, for the models of an OVMS config that can do without it."""

    def check(self, edition: Revision, folder: Path, model: ModelSpec) -> None:
        settings = model.openvino
        needs = {
            "an IR": networks(edition.names),
            MAPPING: mapping_file(edition.names),
            "batch_size": settings.batch_size,
            "shape": settings.shape,
            "layout": settings.layout,
            "target_device": settings.target_device != "CPU",
        }
        if need := next((name for name, is_needed in needs.items() if is_needed), None):
            raise ModelError(f"{urls.shown(str(model.path))}: {need} needs {OPENVINO_EXTRA}")
        super().check(edition, folder, model)

    def load(self, edition: Revision, folder: Path, model: ModelSpec) -> Runnable:
        self.check(edition, folder, model)  # an archive has had no check
        return super().load(edition, folder, model)


class TensorFlowRuntime(Runtime):
    def __init__(self, spec: ApiSpec, threads: int) -> None:
        self._spec, self._threads = spec, threads

    def check(self, edition: Revision, folder: Path, model: ModelSpec) -> None:
        find_saved_model(edition, folder)

    def load(self, edition: Revision, folder: Path, model: ModelSpec) -> Runnable:
        from cortex.lib.client.tensorflow.saved_model import SavedModel

        prefix, key = find_saved_model(edition, folder)
        source, key = urls.shown(str(model.path)), model.signature_key or key
        loaded = SavedModel(folder / prefix, source, key, self._spec, self._threads)
        logger.info("loaded version %s in TensorFlow; signature: %s", edition.version, loaded.key)
        return loaded


def _log_load(spec: ApiSpec, edition: Revision, graph: str, provider: str) -> None:
    name = spec.shown(edition.model)
    logger.info("loaded %s, version %s, on %s, for %s", graph, edition.version, provider, name)


class VersionOpener:
    """The shelf's `Opener`."""

    def __init__(self, runtime: Runtime, models: ModelsSpec, batching: BatchingSpec | None) -> None:
        self.has_signatures = type(runtime) is not Runtime
        self.is_available, self.recover = runtime.is_available, runtime.recover
        # The predictor's part in loading a version. It raises StartError.
        self.finish: Callable[[ModelVersion], None] = lambda version: None
        self._runtime = runtime
        self._models = models
        self._batching = batching

    def check(self, edition: Revision) -> None:
        """Before it is fetched, where the names of its files say enough."""
        if MLMODEL not in edition.names and not edition.bundle.is_archive:
            self._runtime.check(edition, Path(), self._models.of(edition.model))

    def open(self, edition: Revision, folder: Path) -> ModelVersion:
        loaded = self._runtime.load(edition, folder, self._models.of(edition.model))
        version = ModelVersion(edition.model, edition.version, folder, loaded, edition)
        try:
            self.finish(version)
        except BaseException:
            self.close(version)
            raise
        decide_batching(version, self._batching)
        return version

    def close(self, version: ModelVersion) -> None:
        if version.predictor is not None and version.predictor.thread is not None:
            version.predictor.thread.close()
        if version.loaded is not None:
            self._runtime.unload(version.loaded)
