"""Finds the files of every model that a spec names."""

import os
from pathlib import Path

from cortex.lib.errors import ModelError
from cortex.lib.log import logger
from cortex.lib.model.files import Fetcher, VersionFiles, file_or_folder
from cortex.lib.model.layout import SAVED_MODEL, onnx_file
from cortex.lib.spec.api_spec import ApiSpec, ModelSpec, ModelsSpec, PredictorType
from cortex.lib.storage import urls
from cortex.lib.storage.cache import DownloadCache
from cortex.lib.wording import listing

# The oldest version first. A model that TF Serving has already has none.
Inventory = dict[ModelSpec, list[VersionFiles]]


def take_inventory(
    spec: ApiSpec, models: ModelsSpec, cache: DownloadCache, model_dir: Path | None
) -> Inventory:
    predictor = spec.predictor
    tensorflow = predictor.type == "tensorflow" or predictor.code is None
    fetcher = Fetcher(cache, spec.dialect.all_versions, tensorflow)
    inventory: Inventory = {}
    for model in models.named:
        ready = _handed_over(spec, model, model_dir)
        tf_serving_has_it = predictor.tf_serving and spec.dialect.tf_serving_reads_model_dir
        if model.path is None or (ready and tensorflow and tf_serving_has_it):
            inventory[model] = []
        else:
            inventory[model] = fetcher.versions(ready or model.path)
    if models.folder:
        for name, versions in fetcher.models(models.folder).items():
            url = urls.join(models.folder, name)
            inventory[ModelSpec(name, url, models.file, models.signature_key, name)] = versions
    return inventory


def fetch_whole(
    spec: ApiSpec, model: ModelSpec, cache: DownloadCache, model_dir: Path | None
) -> Path:
    """The file or folder as it is, with no look for versions."""
    url = _handed_over(spec, model, model_dir) or str(model.path)
    return file_or_folder(url, cache.fetch_file, cache.fetch_folder)


def usable(inventory: Inventory, kind: PredictorType, models: ModelsSpec) -> Inventory:
    """Without what is no model of this kind. A named model's newest version has to be one."""
    kept: Inventory = {}
    for model, versions in inventory.items():
        if not versions:
            kept[model] = []
        for files in versions:
            try:
                _check(files, model, kind)
                kept.setdefault(model, []).append(files)
            except ModelError as error:
                if files is versions[-1] and not models.folder:
                    raise
                logger.warning("passed over: %s", error)
    if not kept:
        raise ModelError(f"{models.folder} holds no {kind} model; put each in a folder of its own")
    return kept


def _check(files: VersionFiles, model: ModelSpec, kind: PredictorType) -> None:
    if kind == "onnx" and onnx_file(files.names, model.file, str(model.path)) is None:
        wanted, advice = ".onnx file", "export the model to ONNX"
    elif kind == "tensorflow" and SAVED_MODEL not in files.names:
        wanted, advice = SAVED_MODEL, "export the model as a SavedModel"
    else:
        return
    if any(name.lower().endswith((".keras", ".h5")) for name in files.names):
        advice = 'write a SavedModel with Keras\'s model.export("folder")'
    elif any(name.endswith("/" + SAVED_MODEL) for name in files.names):
        advice = "name the folder of one SavedModel, give several with predictor.models.dir"
    raise ModelError(
        f"{model.path}: version {files.version} has no {wanted}, only {listing(files.names)}; "
        f"{advice}, or load it in a PythonPredictor"
    )


def _handed_over(spec: ApiSpec, model: ModelSpec, model_dir: Path | None) -> str | None:
    """Where Cortex's downloader has put the model, or its local mode has mounted it."""
    if model_dir is None or model.path is None or spec.dialect.release is None:
        return None
    is_elsewhere = not urls.is_remote(model.path) and not os.path.exists(model.path)
    if not spec.dialect.downloader_fills_model_dir and not is_elsewhere:
        return None
    last = urls.basename(model.path)
    places = [f"{model.name}/{last}", model.name]
    if spec.predictor.models and spec.predictor.models.lone:
        places += [last, "1"]
    return next((str(model_dir / x) for x in places if os.path.exists(model_dir / x)), None)
