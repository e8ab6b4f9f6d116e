"""A target's APIs, each as it was written and as a container will read it."""

import re
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path

from msgspec import Struct

from cortex.compat.cortex.handover import may_be_tensorflow
from cortex.config import plugins
from cortex.config.resolution import WORKERS_VARIABLE
from cortex.config.selection import Selection, api_names, select_api
from cortex.config.spec import CLASS_NAMES, ApiSpec, ModelSpec, PredictorType
from cortex.config.target import Target
from cortex.lib.errors import StorageError
from cortex.lib.log import logger
from cortex.lib.model.layout import MLMODEL, SAVED_MODEL, is_onnx, is_pickle, networks
from cortex.lib.storage import urls
from cortex.lib.storage.archive import is_archive
from cortex.lib.storage.cache import DownloadCache
from cortex.models.discovery import Listing, ModelSource
from cortex.models.version import Revision

# Any other variable describes this machine, and not the API.
_PART_OF_THE_API = ("CORTEX_VERSION", *plugins.API_VARIABLES)


class WrittenApi(Struct, frozen=True):
    selection: Selection
    spec: ApiSpec


def read_apis(
    target: Target, only: str | None, environ: Mapping[str, str], given: Mapping[str, str] = {}
) -> list[WrittenApi]:
    """`given` are variables that the container will have. Raises SpecError."""
    variables = {name: environ[name] for name in _PART_OF_THE_API if name in environ} | dict(given)
    if workers := given.get("CORTEX_WORKERS"):  # as `cortex serve` passes it on
        variables[WORKERS_VARIABLE] = workers
    names = api_names(target.document)
    wanted: list[str | None] = [only] if only or len(names) < 2 else [*names]
    return [
        WrittenApi(select_api(target.document, name, variables), target.spec(variables, name))
        for name in wanted
    ]


def model_sources(spec: ApiSpec) -> list[tuple[str, ModelSpec | None]]:
    """Each path in the spec, and its model. A folder of models has none."""
    if (models := spec.predictor.models) is None:
        return []
    named: list[tuple[str, ModelSpec | None]] = [(x.path, x) for x in models.named if x.path]
    return [*named, (models.folder, None)] if models.folder else named


def list_versions(
    spec: ApiSpec, url: str, model: ModelSpec | None, cache: DownloadCache
) -> Listing:
    """As a server would find them. Raises StorageError or ModelError."""
    name, sha256 = (model.name, model.sha256) if model else (None, None)
    has_graphs = may_be_tensorflow(spec) or spec.predictor.type == "openvino"
    with closing(ModelSource(name, url, sha256, has_graphs, False, cache.stores, cache)) as source:
        return source.look()


def runtime_of(spec: ApiSpec, cache: DownloadCache) -> PredictorType:
    """Without running the project's code. In doubt it is onnx, as the core install has that."""
    code = spec.predictor.code
    if spec.predictor.type or not (sources := model_sources(spec)):
        return spec.predictor.type or "python"
    if code:
        is_pushed = urls.is_remote(code.project) and is_archive(code.project)
        project = cache.fetch_archive(code.project) if is_pushed else code.project
        with suppress(OSError):
            text = Path(project, code.path).read_text(errors="replace")
            return next((k for k, x in CLASS_NAMES.items() if re.search(rf"\b{x}\b", text)), "onnx")
    if is_onnx(sources[0][0]):
        return "onnx"
    try:
        return _shown_by(next(iter(list_versions(spec, *sources[0], cache).values()))[-1])
    except StorageError as error:
        logger.warning(
            "%s is taken for ONNX; if it is not, set predictor.type: %s", spec.name, error
        )
        return "onnx"


def _shown_by(edition: Revision) -> PredictorType:
    if any(map(is_onnx, edition.names)):
        return "onnx"
    if any(name.endswith(SAVED_MODEL) for name in edition.names):
        return "tensorflow"
    if MLMODEL in edition.names or any(map(is_pickle, edition.names)):
        return "python"
    return "openvino" if networks(edition.names) else "onnx"
