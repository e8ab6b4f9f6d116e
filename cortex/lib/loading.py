"""From a spec to an `Api`: model, client, predictor."""

import copy
from pathlib import Path

from cortex.lib.api import Api
from cortex.lib.call import PREDICT
from cortex.lib.errors import ModelError
from cortex.lib.log import logger
from cortex.lib.metrics.recorder import Recorder
from cortex.lib.model.catalogue import Catalogue, ModelVersion
from cortex.lib.model.examples import first_example
from cortex.lib.model.files import fetch_version
from cortex.lib.model.layout import onnx_file
from cortex.lib.predictor.base import Predictor
from cortex.lib.predictor.cortex_class import adapt_class
from cortex.lib.predictor.importing import import_predictor
from cortex.lib.predictor.passthrough import passthrough
from cortex.lib.slots import Slots
from cortex.lib.spec.api_spec import ApiSpec, CodeSpec, ModelSpec, PredictorType
from cortex.lib.storage.archive import is_archive
from cortex.lib.storage.cache import DownloadCache
from cortex.lib.wording import listing


def load_api(spec: ApiSpec, cache: DownloadCache, recorder: Recorder, compute_threads: int) -> Api:
    code, model = spec.predictor.code, spec.predictor.model
    project = _fetch_project(code, cache) if code else None
    version = _load_model(spec, model, cache, compute_threads) if model else None
    catalogue = Catalogue([version] if version else [])
    if code and project:
        predictor = _load_class(spec, code, project, catalogue, version)
    else:
        predictor = passthrough(catalogue, spec.name, spec.tracker.key if spec.tracker else None)
    return Api(spec, {spec.name: predictor}, catalogue, recorder)


def _fetch_project(code: CodeSpec, cache: DownloadCache) -> Path:
    if not is_archive(code.project) or Path(code.project).is_dir():
        return cache.fetch_folder(code.project)
    folder = cache.fetch_archive(code.project)
    # Zipping a folder, and not its content, wraps the project in it.
    wrappers = [child for child in folder.iterdir() if (child / code.path).is_file()]
    return wrappers[0] if len(wrappers) == 1 and not (folder / code.path).exists() else folder


def _load_model(
    spec: ApiSpec, model: ModelSpec, cache: DownloadCache, threads: int
) -> ModelVersion:
    files = fetch_version(model.path, cache)
    kind = spec.predictor.type
    graph = None if kind == "python" else onnx_file(files.names, model.file, model.path)
    if graph is None:
        if kind == "onnx" or spec.predictor.code is None:
            raise ModelError(
                f"{model.path}: version {files.version} has no .onnx file, only "
                f"{listing(files.names)}; export the model to ONNX, or load it in a PythonPredictor"
            )
        return ModelVersion(spec.name, files.version, files.folder, None)

    from cortex.lib.client.onnx.model import OnnxModel  # a Python predictor does without it

    loaded = OnnxModel(files.folder / graph, model.path, spec, threads)
    logger.info(
        "loaded %s, version %s, on %s", graph, files.version, loaded.session.get_providers()[0]
    )
    return ModelVersion(spec.name, files.version, files.folder, loaded)


def _load_class(
    spec: ApiSpec, code: CodeSpec, project: Path, catalogue: Catalogue, version: ModelVersion | None
) -> Predictor:
    kind: PredictorType = "python"
    offered: dict[str, object] = {"config": copy.deepcopy(dict(spec.predictor.config))}
    signature = None
    if version:
        offered["model_path"] = str(version.folder)
    if version and version.model:
        from cortex.lib.client.onnx.client import OnnxClient

        kind, signature = "onnx", version.model.signature
        offered["onnx_client"] = OnnxClient(catalogue, spec.name)

    module = import_predictor(code, project, before_packages=spec.dialect.project_before_packages)
    slots = Slots(spec.predictor.threads)
    hook = adapt_class(module, code, kind, offered, slots)
    logger.info("loaded %s; calls at a time: %d", code.path, slots.count)
    model = version.name if version else None
    return Predictor({PREDICT: hook}, slots, model, signature, first_example(project))
