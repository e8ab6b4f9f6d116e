"""Finds the models that Cortex's downloader has fetched already, or its local mode has mounted."""

import os
from pathlib import Path

from msgspec.structs import replace

from cortex.config.spec import ApiSpec, ModelSpec, ModelsSpec
from cortex.lib.storage import urls


def may_be_tensorflow(spec: ApiSpec) -> bool:
    return spec.predictor.type == "tensorflow" or spec.predictor.code is None


def handed_over(spec: ApiSpec, models: ModelsSpec, model_dir: Path | None) -> ModelsSpec:
    """With their paths on this machine; and with none, if TF Serving reads them there itself."""
    is_theirs = spec.predictor.tf_serving and spec.loading.tf_serving_reads_model_dir
    named = []
    for model in models.named:
        if place := _place(spec, model, model_dir):
            model = replace(model, path=None if is_theirs and may_be_tensorflow(spec) else place)
        named.append(model)
    return replace(models, named=tuple(named))


def _place(spec: ApiSpec, model: ModelSpec, model_dir: Path | None) -> str | None:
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
