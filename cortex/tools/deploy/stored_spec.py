"""Writes the spec that a container reads: every API as validated, with its paths moved."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from msgspec import Struct

from cortex.config.document import Document
from cortex.config.keys import Duration, Section, Size, given_keys
from cortex.config.predictor_spec import ModelKeys, NamedModelKeys, PredictorSpec
from cortex.config.selection import Keys, api_names, traffic_splitters
from cortex.config.spec import SPEC_VERSION, ApiSpec, HandlerBlock
from cortex.config.validation import normal_keys
from cortex.lib.storage import urls
from cortex.tools.deploy.apis import WrittenApi, model_sources
from cortex.tools.deploy.cluster_keys import SECTIONS
from cortex.tools.deploy.shipment import Shipment, digest_of

_MODEL_KEYS: dict[type[Section], tuple[str, ...]] = {
    ApiSpec: ("model",),
    HandlerBlock: ("model",),
    PredictorSpec: ("model", "model_path"),
    ModelKeys: ("path", "dir"),
    NamedModelKeys: ("path", "model_path"),
}


class Places(Struct, frozen=True):
    """Where the container finds things. None: beside the spec, and in its state folder."""

    models: str
    project_key: str | None = None
    apis: str | None = None  # for what each one records


LAID_OUT = Places("../models")


class StoredSpec(Struct, frozen=True):
    data: bytes
    suffix: str
    notes: tuple[str, ...]  # what will differ from a run on this machine

    def write_in(self, folder: Path) -> Path:
        """That of `lay_out`. No file of a project's starts with a dot."""
        path = folder / "project" / f".spec{self.suffix}"
        path.write_bytes(self.data)
        return path


def stored_spec(shipment: Shipment, places: Places) -> StoredSpec:
    """Raises SpecError."""
    writers = [_Writer(shipment, api, places) for api in shipment.apis]
    entries = [each.entry() for each in writers]
    if app := shipment.apis[0].spec.app_name:
        entries.insert(0, {"kind": "deployment", "name": app})
    if len(shipment.apis) == len(api_names(shipment.target.document)):
        entries += traffic_splitters(shipment.target.document).values()
    data, suffix = _encoded(entries if len(entries) > 1 else entries[0])
    Document.parse(f"the stored spec{suffix}", data)  # it may have grown past a limit
    return StoredSpec(data, suffix, tuple(note for each in writers for note in each.notes))


def _encoded(value: object) -> tuple[bytes, str]:
    """JSON would turn the keys of `labels: {0: cat}` into text."""
    with suppress(TypeError):
        if ascii(json.loads(text := json.dumps(value, indent=2))) == ascii(value):
            return f"{text}\n".encode(), ".json"
    return yaml.safe_dump(value, default_style='"', sort_keys=False).encode(), ".yaml"


class _Writer:
    def __init__(self, shipment: Shipment, api: WrittenApi, places: Places) -> None:
        self._shipment, self._places = shipment, places
        self._selection, self._spec = api.selection, api.spec
        self.notes: list[str] = []

    def entry(self) -> Keys:
        spec, places = self._spec, self._places
        keys: Keys = {"spec_version": SPEC_VERSION, "name": spec.name}
        keys |= self._written(self._selection.entry)
        if spec.compat:
            keys["compat"] = spec.compat
        self._add_cluster_keys(keys)
        if predictor := keys.get("predictor") or keys.get("definition"):
            self._complete(predictor)
        self._move_outputs(keys)
        if spec.predictor.code and places.project_key:
            keys["project_key"] = places.project_key
        content = self._shipment.project.digest if spec.predictor.code else None
        keys.setdefault("id", digest_of(ascii((keys, content)).encode())[:16])
        return keys

    def _written(self, value: Any) -> Any:
        if isinstance(value, Section):
            keys = {name: self._written(item) for name, item in given_keys(value).items()}
            paths = _MODEL_KEYS.get(type(value), ())
            return keys | {key: self._model_path(keys[key]) for key in paths if key in keys}
        if isinstance(value, list):
            return list(map(self._written, value))
        if isinstance(value, Duration):
            return value.written()
        return int(value) if isinstance(value, Size) else value

    def _model_path(self, path: str) -> str:
        url = urls.resolve(self._shipment.target.folder, path)
        if (parcel := self._shipment.models.get(url)) is None:
            return url
        return f"{self._places.models}/{parcel.digest}/{parcel.inner}"

    def _add_cluster_keys(self, keys: Keys) -> None:
        """So that `cortex manifests` can be given the stored spec."""
        given = self._selection.given
        keys |= {x: given[x] for x in SECTIONS if x in given}
        for section in {"predictor", "definition"} & keys.keys():
            inner = normal_keys(given[section])
            keys[section] |= {x: inner[x] for x in inner if x in PredictorSpec.CLUSTER_KEYS}

    def _complete(self, predictor: Keys) -> None:
        """With what this machine knows from the command line, or from the project's files."""
        spec, target = self._spec, self._shipment.target
        if target.class_name:
            predictor["class_name"] = target.class_name
        if convention := spec.predictor.convention:
            keys = convention.deployment_keys(spec.predictor)
            if variables := keys.pop("env", None):
                predictor["env"] = predictor.get("env", {}) | variables
            predictor |= keys
        tls = predictor.get("tf_serving", {}).get("tls")
        if isinstance(tls, dict) and any(map(_is_relative, tls.values())):
            problem = "mount the files in the container, and give their absolute paths there"
            raise self._selection.error("predictor.tf_serving.tls", problem)
        if self._never_change(spec):
            key = "multi_model_reloading" if "multi_model_reloading" in predictor else "models"
            models = predictor.get(key, {})
            models = {"paths": models} if isinstance(models, list) else models
            predictor[key] = models | {"poll_interval": "0s"}

    def _never_change(self, spec: ApiSpec) -> bool:
        """A poll of its models would be a request to storage for nothing."""
        sources, models = model_sources(spec), spec.predictor.models
        is_polled = models is not None and models.poll_interval and not spec.rollout
        return bool(is_polled and sources) and all(x in self._shipment.models for x, _ in sources)

    def _move_outputs(self, keys: Keys) -> None:
        """A relative path means a folder of the project's, and a container cannot write there."""
        name, jobs = self._spec.name, keys.get("jobs", {})
        home = f"{self._places.apis}/{name}" if self._places.apis else None
        if _is_relative(keys.get("metadata_root", ".")):
            keys.pop("metadata_root", None)
            keys |= {"metadata_root": f"{home}/metadata"} if home else {}
        if "capture" in keys and _is_relative(keys["capture"]["to"]):
            keys["capture"]["to"] = to = f"{home or '/tmp'}/captures"
            self.notes.append(f"{name}: capture.to is a local folder, so captures will go to {to}")
        if _is_relative(jobs.get("state", "/")):
            del jobs["state"]
            self.notes.append(f"{name}: jobs.state is a local folder, so the default will be used")
        if any(map(_is_relative, prefixes := jobs.get("allowed_prefixes", ()))):
            jobs["allowed_prefixes"] = [each for each in prefixes if not _is_relative(each)]
            self.notes.append(f"{name}: the relative paths in jobs.allowed_prefixes are left out")


def _is_relative(path: str) -> bool:
    return not (urls.is_remote(path) or os.path.isabs(path))
