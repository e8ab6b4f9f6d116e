"""From a spec to an `Api`: models, client, predictor."""

import copy
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from cortex.lib.api import Api
from cortex.lib.call import PREDICT
from cortex.lib.client.base import Client, RunningClient
from cortex.lib.client.loading import ModelLoader
from cortex.lib.errors import SpecError
from cortex.lib.log import logger
from cortex.lib.metrics.recorder import Recorder
from cortex.lib.model.catalogue import Catalogue
from cortex.lib.model.examples import first_example
from cortex.lib.model.inventory import Inventory, fetch_whole, take_inventory, usable
from cortex.lib.model.layout import SAVED_MODEL, is_onnx
from cortex.lib.predictor.base import Hook, Predictor
from cortex.lib.predictor.cortex_class import adapt_class
from cortex.lib.predictor.functions import adapt_handlers, adapt_module
from cortex.lib.predictor.importing import import_predictor
from cortex.lib.predictor.passthrough import passthrough
from cortex.lib.project.preparation import Project
from cortex.lib.slots import Slots
from cortex.lib.spec.api_spec import CLASS_NAMES, ApiSpec, ModelsSpec, PredictorType
from cortex.lib.storage.cache import DownloadCache


def load_api(
    spec: ApiSpec,
    cache: DownloadCache,
    recorder: Recorder,
    compute_threads: int,
    project: Project | None = None,
    model_dir: Path | None = None,
) -> Api:
    loader = _Loader(spec, cache, recorder, compute_threads, project, model_dir)
    predictor = loader.predictor()
    return Api(spec, {spec.name: predictor}, loader.catalogue, recorder)


class _Loader:
    def __init__(
        self,
        spec: ApiSpec,
        cache: DownloadCache,
        recorder: Recorder,
        threads: int,
        project: Project | None,
        model_dir: Path | None,
    ) -> None:
        self._spec = spec
        self._cache = cache
        self._recorder = recorder
        self._threads = threads
        self._project = project
        self._model_dir = model_dir
        self._config = copy.deepcopy(dict(spec.predictor.config))
        self._client: Client | None = None
        self.catalogue = Catalogue({})

    def predictor(self) -> Predictor:
        spec, code, models = self._spec, self._spec.predictor.code, self._spec.predictor.models
        is_module = self._is_module()
        kind = self._load_models(models) if models and not is_module else "python"
        if self._client and code is None and not spec.predictor.has_handlers:
            tracked = spec.tracker.key if spec.tracker else None
            return passthrough(self.catalogue, self._client, tracked)

        slots = Slots(spec.predictor.threads)
        lone = self.catalogue.names[0] if self._client and models and models.lone else None
        if spec.predictor.has_handlers:
            hook = self._handlers()
        elif is_module:
            hook = self._module(slots)
        else:
            hook = adapt_class(self._names, spec, kind, self._offered(kind, lone), slots)
        if code:
            logger.info("loaded %s; calls at a time: %d", code.path, slots.count)
        self._announce_batching(hook, slots)
        example = self._project and first_example(self._project.folder)
        return Predictor({PREDICT: hook}, slots, lone, self._client, lambda: example)

    def _announce_batching(self, hook: Hook, slots: Slots) -> None:
        if (batching := self._spec.batching) is None:
            return
        if hook.run_batch:
            logger.info("the predictor takes batches of up to %d requests", batching.max_batch_size)
        elif batching.through_predict:
            raise SpecError("predictor.server_side_batching: it needs a predictor class")
        elif slots.count == 1 and isinstance(self._client, RunningClient):
            logger.info(
                "no batching: it needs several calls at a time (--threads), or predict_batch"
            )
        elif not batching.is_auto and not isinstance(self._client, RunningClient):
            logger.info("no batching: a Python predictor needs predict_batch")

    @cached_property
    def _names(self) -> Mapping[str, Any]:
        """What the user's file defines. It is imported late, so that it cannot upset a download."""
        code = self._spec.predictor.code
        if code is None or self._project is None:
            return {}
        return import_predictor(code, self._project, self._spec)

    def _is_module(self) -> bool:
        predictor = self._spec.predictor
        if not self._spec.dialect.module_functions or predictor.type not in (None, "python"):
            return False
        return "predict" in self._names and self._names.keys().isdisjoint(CLASS_NAMES.values())

    def _load_models(self, models: ModelsSpec) -> PredictorType:
        spec = self._spec
        inventory = take_inventory(spec, models, self._cache, self._model_dir)
        kind = spec.predictor.type or self._kind_of(inventory)
        inventory = usable(inventory, kind, models)
        if kind == "tensorflow" and spec.predictor.tf_serving is None:
            from cortex.lib.client.tensorflow.saved_model import require_tensorflow

            require_tensorflow()
            _ = self._names  # its imports may register operations that the graph needs
        loader = ModelLoader(spec, inventory, self._threads, self._cache.root, self._model_dir)
        self.catalogue, self._client = loader.load(kind)
        return kind

    def _kind_of(self, inventory: Inventory) -> PredictorType:
        is_bare = self._spec.predictor.code is None
        names = {name for versions in inventory.values() for x in versions for name in x.names}
        if any(map(is_onnx, names)) or any(model.file for model in inventory):
            return "onnx"
        if SAVED_MODEL in names and (is_bare or CLASS_NAMES["tensorflow"] in self._names):
            return "tensorflow"
        return "onnx" if is_bare else "python"

    def _offered(self, kind: PredictorType, lone: str | None) -> dict[str, object]:
        offered = {"config": self._config, "metrics_client": self._recorder.metrics_client}
        if self._client:
            offered[f"{kind}_client"] = self._client
        if lone and (folder := self.catalogue.find(lone).folder):
            offered["model_path"] = str(folder)
        return offered

    def _handlers(self) -> Hook:
        code, label = self._spec.predictor.code, self._spec.dialect.payload_label
        assert isinstance(self._client, RunningClient)
        return adapt_handlers(
            self._names, code.path if code else "", self._client, self._config, label
        )

    def _module(self, slots: Slots) -> Hook:
        spec, code, models = self._spec, self._spec.predictor.code, self._spec.predictor.models
        assert code is not None
        model = next(iter(models.named), None) if models else None
        path = str(fetch_whole(spec, model, self._cache, self._model_dir)) if model else None
        label = spec.dialect.payload_label
        return adapt_module(self._names, code.path, path, self._config, label, slots)
