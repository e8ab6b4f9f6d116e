"""Writes the spec that a container reads: every API as validated, with the container's paths."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from msgspec import Struct

from cortex.config.keys import Duration, Section, Size, given_keys
from cortex.config.predictor_spec import ModelKeys, NamedModelKeys, PredictorSpec
from cortex.config.selection import Keys, api_names, traffic_splitters
from cortex.config.spec import SPEC_VERSION, ApiSpec, HandlerBlock
from cortex.config.validation import normal_keys
from cortex.lib.document import Document
from cortex.lib.storage import urls
from cortex.tools.deploy.apis import TargetApi, model_sources
from cortex.tools.deploy.cluster_keys import CLUSTER_SECTIONS
from cortex.tools.deploy.package import Package, digest_of

# The keys that hold a model's path.
_MODEL_KEYS: dict[type[Section], tuple[str, ...]] = {
    ApiSpec: ("model",),
    HandlerBlock: ("model",),
    PredictorSpec: ("model", "model_path"),
    ModelKeys: ("path", "dir"),
    NamedModelKeys: ("path", "model_path"),
}


class StoredSpec(Struct, frozen=True):
    """Holds the content of a stored spec's file."""

    data: bytes
    suffix: str
    warnings: list[str]  # about what will differ from a run on this machine

    def write_into(self, project: Path) -> Path:
        """Write the spec into a packaged project, under a dot name that no file there can have."""
        path = project / f".spec{self.suffix}"
        path.write_bytes(self.data)
        return path


def stored_spec(package: Package, root: str | None = None) -> StoredSpec:
    """Return the spec for a package that is pushed below `root`. Raises SpecError.

    With no root, it is for the folders that `Package.write` makes. The bytes are a stored format:
    the spec's URL and each API's id are digests of them, so even the order of keys must stay.
    """
    warnings: list[str] = []
    entries = [_entry(package, api, root, warnings) for api in package.apis]
    if app := package.apis[0].spec.app_name:
        entries.insert(0, {"kind": "deployment", "name": app})
    if len(package.apis) == len(api_names(package.target.document)):
        entries += traffic_splitters(package.target.document).values()
    several = entries if package.apis[0].selection.is_written_for_cortex else {"apis": entries}
    data, suffix = _encode(several if len(entries) > 1 else entries[0])
    Document.parse(f"the stored spec{suffix}", data)  # It may have grown past a limit.
    return StoredSpec(data, suffix, warnings)


def project_url(root: str, package: Package) -> str:
    """Return where a package's project is pushed."""
    return f"{root}/projects/{package.project.digest}.zip"


def _encode(value: object) -> tuple[bytes, str]:
    """Return JSON and its suffix, or YAML if JSON would change it, as with `labels: {0: cat}`."""
    with suppress(TypeError):
        if ascii(json.loads(text := json.dumps(value, indent=2))) == ascii(value):
            return f"{text}\n".encode(), ".json"
    return yaml.safe_dump(value, default_style='"', sort_keys=False).encode(), ".yaml"


def _entry(package: Package, api: TargetApi, root: str | None, warnings: list[str]) -> Keys:
    """Return one API's keys as the stored spec has them, and add to `warnings`."""

    def model_path(path: str) -> str:
        url = urls.resolve(package.target.folder, path)
        files = package.models.get(url)
        return f"{root or '..'}/models/{files.digest}/{files.main_file}" if files else url

    def written(value: Any) -> Any:
        """Return a validated value as plain data, with each model's new path."""
        if isinstance(value, Section):
            keys = {name: written(item) for name, item in given_keys(value).items()}
            paths = _MODEL_KEYS.get(type(value), ())
            return keys | {key: model_path(keys[key]) for key in paths if key in keys}
        if isinstance(value, list):
            return list(map(written, value))
        if isinstance(value, Duration):
            return value.written()
        return int(value) if isinstance(value, Size) else value

    spec, given = api.spec, api.selection.raw_keys
    keys: Keys = {"spec_version": SPEC_VERSION, "name": spec.name} | written(api.selection.entry)
    if spec.compat:
        keys["compat"] = spec.compat
    if spec.examples is None and api.selection.path:  # The reason may be an API that is left out.
        keys["examples"] = False
    # The cluster's keys are kept, so that `cortex manifests` can be given the stored spec.
    keys |= {section: given[section] for section in CLUSTER_SECTIONS if section in given}
    for section in {"predictor", "definition"} & keys.keys():
        inner = normal_keys(given[section])
        keys[section] |= {key: inner[key] for key in inner if key in PredictorSpec.CLUSTER_KEYS}
    if predictor := keys.get("predictor") or keys.get("definition"):
        _complete_predictor(predictor, package, api)
    warnings += _move_outputs(keys, spec.name, root)
    if spec.predictor.code and root:
        keys["project_key"] = urls.split(project_url(root, package))[1]
    content = package.project.digest if spec.predictor.code else None
    keys.setdefault("id", digest_of(ascii((keys, content)).encode())[:16])
    return keys


def _complete_predictor(predictor: Keys, package: Package, api: TargetApi) -> None:
    """Add what only this machine knows, from the command line or from the project's files."""
    spec = api.spec
    if package.target.class_name:
        predictor["class_name"] = package.target.class_name
    if convention := spec.predictor.convention:
        keys = convention.deployment_keys(spec.predictor)
        if variables := keys.pop("env", None):
            predictor["env"] = predictor.get("env", {}) | variables
        predictor |= keys
    tls = predictor.get("tf_serving", {}).get("tls")
    if isinstance(tls, dict) and any(map(_is_relative, tls.values())):
        problem = "mount the files in the container, and give their absolute paths there"
        raise api.selection.error("predictor.tf_serving.tls", problem)

    # Models that go with the package never change, so polling them would be wasted requests.
    sources, models = model_sources(spec), spec.predictor.models
    is_polled = models and models.poll_interval and not spec.rollout
    if is_polled and sources and all(url in package.models for url, _ in sources):
        key = "multi_model_reloading" if "multi_model_reloading" in predictor else "models"
        section = predictor.get(key, {})
        section = {"paths": section} if isinstance(section, list) else section
        predictor[key] = section | {"poll_interval": "0s"}


def _move_outputs(keys: Keys, name: str, root: str | None) -> list[str]:
    """Replace relative paths, as a container cannot write in the project. Return the warnings."""
    home, jobs, warnings = root and f"{root}/apis/{name}", keys.get("jobs", {}), []
    if _is_relative(keys.get("metadata_root", ".")):
        keys.pop("metadata_root", None)
        keys |= {"metadata_root": f"{home}/metadata"} if home else {}
    if "capture" in keys and _is_relative(keys["capture"]["to"]):
        keys["capture"]["to"] = to = f"{home or '/tmp'}/captures"
        warnings.append(f"{name}: capture.to is a local folder, so captures will go to {to}")
    if _is_relative(jobs.get("state", "/")):
        del jobs["state"]
        warnings.append(f"{name}: jobs.state is a local folder, so the default will be used")
    if any(map(_is_relative, prefixes := jobs.get("allowed_prefixes", ()))):
        jobs["allowed_prefixes"] = [prefix for prefix in prefixes if not _is_relative(prefix)]
        warnings.append(f"{name}: the relative paths in jobs.allowed_prefixes are left out")
    return warnings


def _is_relative(path: str) -> bool:
    return not (urls.is_remote(path) or os.path.isabs(path))
