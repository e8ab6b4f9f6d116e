"""Finds, among a version's files, the one that is the model. Each raises ModelError."""

import posixpath
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from cortex.config.document import Document
from cortex.config.spec import ModelSpec
from cortex.lib.errors import ModelError, SpecError
from cortex.lib.model.layout import (
    MLMODEL,
    SAVED_MODEL,
    networks,
    onnx_file,
    openvino_file,
    pickle_file,
)
from cortex.lib.storage import urls
from cortex.lib.wording import listing, quote
from cortex.models.version import Revision

_SHARD = re.compile(r"variables/variables\.data-[0-9]{5}-of-([0-9]{5})")
_INDEX = "variables/variables.index"


def find_graph(edition: Revision, folder: Path, model: ModelSpec) -> str:
    flavour = None if model.file else _flavour(edition, folder, "onnx")
    if flavour is not None:
        return _named(edition, flavour.get("data", "model.onnx"))
    graph = onnx_file(edition.names, model.file, urls.shown(str(model.path)))
    if graph is None:
        raise _lacking(edition, ".onnx file", "export the model to ONNX")
    return graph


def find_network(edition: Revision, model: ModelSpec) -> str:
    graph = openvino_file(edition.names, model.file, urls.shown(str(model.path)))
    if graph is None:
        raise _lacking(edition, ".xml and .bin pair or .onnx file", "convert the model with ovc")
    return graph


def find_pickle(edition: Revision, model: ModelSpec) -> str:
    if MLMODEL in edition.names and not model.file:
        return MLMODEL
    if (name := pickle_file(edition.names, model.file, urls.shown(str(model.path)))) is None:
        raise _lacking(edition, f".joblib or .pkl file, or {MLMODEL}", "save it with joblib.dump")
    return name


def find_saved_model(edition: Revision, folder: Path) -> tuple[str, str | None]:
    """The prefix of its files, and the signature that MLflow would call."""
    prefix, key = "", None
    if (flavour := _flavour(edition, folder, "tensorflow")) is not None:
        inner = flavour.get("saved_model_dir") or f"{flavour.get('data', 'data')}/model"
        if any(name.lower().endswith((".keras", ".h5")) for name in edition.names):
            raise _lacking(edition, SAVED_MODEL, "")
        prefix = _named(edition, f"{inner}/{SAVED_MODEL}").removesuffix(SAVED_MODEL)
        key = flavour.get("signature_def_key")
    elif SAVED_MODEL not in edition.names:
        raise _lacking(edition, SAVED_MODEL, "export the model as a SavedModel")
    if not _has_all_variables([x.removeprefix(prefix) for x in edition.names]):
        raise ModelError(f"{_place(edition)} has only a part of its variables; upload the rest")
    return prefix, key if isinstance(key, str) else None


def _has_all_variables(names: Collection[str]) -> bool:
    counts = [int(match[1]) for match in map(_SHARD.fullmatch, names) if match]
    return (_INDEX in names) == bool(counts) and len(counts) >= min(counts, default=0)


def _flavour(edition: Revision, folder: Path, wanted: str) -> dict[str, Any] | None:
    """What an MLflow model says of that flavour. None if it is no MLflow model."""
    if MLMODEL not in edition.names:
        return None
    try:
        content = Document.read(f"{_place(edition)}: {MLMODEL}", folder / MLMODEL).value
    except SpecError as error:
        raise ModelError(str(error)) from None
    flavours = content.get("flavors") if isinstance(content, dict) else None
    flavours = flavours if isinstance(flavours, dict) else {}
    for name in (wanted, "keras") if wanted == "tensorflow" else (wanted,):
        if isinstance(flavours.get(name), dict):
            return dict(flavours[name])
    if SAVED_MODEL in edition.names or (wanted == "onnx" and _has_graph(edition)):
        return None
    raise ModelError(
        f"{_place(edition)} is an MLflow model with the flavours {listing(flavours)}; log it with "
        "mlflow.onnx or mlflow.tensorflow, or load it in a PythonPredictor with mlflow.pyfunc"
    )


def _has_graph(edition: Revision) -> bool:
    return any(name.lower().endswith(".onnx") for name in edition.names)


def _named(edition: Revision, given: object) -> str:
    if (name := posixpath.normpath(str(given))) not in edition.names:
        raise ModelError(f"{_place(edition)} has no file {quote(name)}, which its {MLMODEL} names")
    return name


def _lacking(edition: Revision, wanted: str, advice: str) -> ModelError:
    if any(name.lower().endswith((".keras", ".h5")) for name in edition.names):
        advice = 'write a SavedModel with Keras\'s model.export("folder")'
    elif networks(edition.names):
        advice = "serve an OpenVINO IR with the [openvino] extra and type: openvino"
    elif any(name.endswith("/" + SAVED_MODEL) for name in edition.names):
        advice = "name the folder of one SavedModel, give several with predictor.models.dir"
    return ModelError(
        f"{_place(edition)} has no {wanted}, only {listing(edition.names)}; "
        f"{advice}, or load it in a PythonPredictor"
    )


def _place(edition: Revision) -> str:
    return f"{urls.shown(edition.bundle.url)}: version {edition.version}"
