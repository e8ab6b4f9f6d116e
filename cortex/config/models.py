"""Turns each way to write `predictor.models` into one `ModelsSpec`.

That includes each model's versions, labels and settings for OpenVINO, and where its files are.
"""

import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from cortex.config.keys import MAX_RANK, BadKey
from cortex.config.predictor_spec import (
    DEFAULT_MODEL,
    Choice,
    ModelKeys,
    ModelSpec,
    ModelsSpec,
    NamedModelKeys,
    OpenVinoKeys,
    PredictorSpec,
)
from cortex.config.selection import Selection
from cortex.config.spec import ApiSpec, may_be_tensorflow
from cortex.lib.client.settings import AUTO, Extent, Extents, OpenVinoSpec
from cortex.lib.document import Document
from cortex.lib.errors import SpecError
from cortex.lib.storage import urls
from cortex.lib.wording import quote

MAX_LISTED_VERSIONS = 1000
MIN_POLL_SECONDS = 0.01
_HUB_POLL_SECONDS = 300.0  # without a token, Hugging Face allows 500 calls in this time

_NEWEST = re.compile(r"latest(?:[\s:]+([1-9][0-9]{0,5}))?")
_LABEL = re.compile(r"[a-z][a-z0-9_.-]{0,63}")


def resolve_models(selection: Selection, has_tf_serving: bool) -> ModelsSpec | None:
    """Return the API's models, or None if it has none. Raises SpecError.

    With `has_tf_serving`, a model needs no path, as TF Serving may already have loaded it.
    """
    section = selection.older_names.get("predictor.models", "predictor.models")
    try:
        keys = _merged_keys(selection)
        _check_keys(keys, selection.entry.predictor)
        models = _build_models(selection, keys, section, has_tf_serving)
    except BadKey as error:
        key = f"{section}.{error.key}" if error.key else section
        raise selection.error(key, error.problem) from None
    if models is None and selection.entry.predictor.models:
        raise selection.error(section, 'one of "path", "paths" and "dir" is required')
    return models


def has_openvino_keys(predictor: PredictorSpec) -> bool:
    """Return whether a predictor, as its file wrote it, gives any model a setting for OpenVINO."""
    keys = _written_keys(predictor)
    return bool(_openvino_keys(keys, *keys.paths))


def resolve_url(selection: Selection, key: str, path: str) -> str:
    """Return the URL, or else the absolute path, that a key gives. Raises SpecError."""
    if problem := urls.problem(path):
        raise selection.error(key, problem)
    return urls.resolve(selection.folder, path)


def _written_keys(predictor: PredictorSpec) -> ModelKeys:
    written: Any = predictor.models  # not yet a ModelsSpec
    return ModelKeys(paths=written) if isinstance(written, list) else written or ModelKeys()


def _merged_keys(selection: Selection) -> ModelKeys:
    """Return the keys under `models`, filled in from their shorter forms and their defaults."""
    predictor = selection.entry.predictor
    keys = _written_keys(predictor)
    items, path = keys.paths, predictor.model or keys.path
    signature_key = keys.signature_key or predictor.signature_key
    if len(items) == 1 and items[0].name == DEFAULT_MODEL:  # a stored spec's way to give one model
        path = path or items[0].path or items[0].model_path
        signature_key, items = items[0].signature_key or signature_key, []
    if sum(map(bool, (path, items, keys.dir))) > 1 or (predictor.model and keys.path):
        raise BadKey("", 'give one of "model", "path", "paths" and "dir"')
    versions = selection.entry.defaults.versions if keys.versions is None else keys.versions
    return replace(keys, path=path, paths=items, signature_key=signature_key, versions=versions)


def _check_keys(keys: ModelKeys, predictor: PredictorSpec) -> None:
    memory, disk = keys.cache_size, keys.disk_cache_size
    if (memory is None) != (disk is None) or (memory or 0) > (disk or 0):
        raise BadKey("", 'give "cache_size" with a "disk_cache_size" that is at least as large')
    if keys.sha256 and not keys.path:
        raise BadKey("sha256", 'give it beside the "path" of one file')
    may_be_openvino = predictor.type in (None, "openvino") and not predictor.tf_serving
    if (settings := _openvino_keys(keys, *keys.paths)) and not may_be_openvino:
        raise BadKey(next(iter(settings)), 'it needs "type: openvino"')


def _build_models(
    selection: Selection, keys: ModelKeys, section: str, has_tf_serving: bool
) -> ModelsSpec | None:
    """Return the models that the keys describe. `section` is the keys' place, for errors."""
    entry, predictor, defaults = (
        selection.entry,
        selection.entry.predictor,
        selection.entry.defaults,
    )
    choice = read_choice(keys.versions, keys.labels)
    openvino = read_openvino_keys(_openvino_keys(keys))
    tf_name = predictor.tf_serving and predictor.tf_serving.model_name
    is_single = bool(keys.path) or not (keys.paths or keys.dir or selection.document.is_model_list)

    def listed_model(item: NamedModelKeys) -> ModelSpec:
        path = item.path or item.model_path
        if path is None and not has_tf_serving:
            raise BadKey("", f'{quote(item.name)} needs a "path"')
        versions = keys.versions if item.versions is None else item.versions
        return ModelSpec(
            name=item.name,
            path=path and resolve_url(selection, section, path),
            file=keys.file,
            signature_key=item.signature_key or keys.signature_key,
            served_as=item.name,
            choice=read_choice(versions, keys.labels | item.labels),
            sha256=item.sha256,
            openvino=read_openvino_keys(_openvino_keys(keys, item)),
        )

    if not is_single:
        if tf_name:
            problem = "several models go by their own names; remove it"
            raise selection.error("predictor.tf_serving.model_name", problem)
        _check_names(keys.paths)
        models = tuple(map(listed_model, keys.paths))
    elif keys.path or has_tf_serving:
        path_key = "predictor.model" if predictor.model else f"{section}.path"
        model = ModelSpec(
            name=defaults.model_name.format(name=entry.name),
            path=keys.path and resolve_url(selection, path_key, keys.path),
            file=keys.file,
            signature_key=keys.signature_key,
            served_as=tf_name or defaults.tf_model_name.format(name=entry.name),
            choice=choice,
            sha256=keys.sha256,
            openvino=openvino,
        )
        models = (model,)
    else:
        return None

    folder = keys.dir and resolve_url(selection, f"{section}.dir", keys.dir)
    paths = [path for path in (folder, *(model.path for model in models)) if path]
    return ModelsSpec(
        named=models,
        is_single=is_single,
        folder=folder,
        file=keys.file,
        signature_key=keys.signature_key,
        choice=choice,
        poll_interval=_poll_interval(keys.poll_interval, defaults.poll_interval, paths),
        cache_size=keys.cache_size,
        disk_cache_size=keys.disk_cache_size,
        allow_signature_change=keys.allow_signature_change,
        openvino=openvino,
    )


def _check_names(items: list[NamedModelKeys]) -> None:
    seen = set()
    for item in items:
        if item.name in seen or item.name == DEFAULT_MODEL:
            problem = "is given twice" if item.name in seen else "is reserved"
            raise BadKey("", f"the name {quote(item.name)} {problem}")
        seen.add(item.name)


def _openvino_keys(*sections: OpenVinoKeys) -> dict[str, object]:
    """Return the keys for OpenVINO that are set. A later section overrides an earlier one."""
    return {
        key: value
        for section in sections
        for key in OpenVinoKeys.__struct_fields__
        if (value := getattr(section, key)) is not None
    }


def _poll_interval(given: float | None, default: float | None, paths: list[str]) -> float | None:
    if given is None:
        return _HUB_POLL_SECONDS if default and "hf" in map(urls.scheme, paths) else default
    if 0 < given < MIN_POLL_SECONDS:
        raise BadKey("poll_interval", "expected 10ms or more, or 0 for never")
    return float(given) or None


# Versions and labels


def read_choice(versions: object, labels: Mapping[str, str]) -> Choice:
    """Read the keys `versions` and `labels`. Raises BadKey."""
    named = _read_labels(labels)
    text = versions
    if isinstance(versions, dict) and len(versions) == 1:  # {latest: 2}
        text = " ".join(map(str, *versions.items()))
    if isinstance(text, str):
        if (text := text.strip().lower()) == "all":
            return Choice(None, (), named)
        if match := _NEWEST.fullmatch(text):
            return Choice(int(match[1] or 1), (), named)
    numbers = list(map(_version_number, versions if isinstance(versions, list) else [versions]))
    if not numbers or None in numbers:
        expected = 'expected "latest", "latest 2", "all", or a list of numbers such as [3, 4]'
        raise BadKey("versions", f"{expected}, got {quote(versions)}")
    if len(numbers) > MAX_LISTED_VERSIONS:
        raise BadKey("versions", f'a list has at most {MAX_LISTED_VERSIONS:,}; use "all"')
    for name, version in named:
        if version not in numbers:
            raise BadKey("labels", f'{quote(name)} is {version}, which "versions" leaves out')
    return Choice(None, tuple(filter(None, numbers)), named)


def _read_labels(labels: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    named: dict[str, str] = {}
    for given, version in labels.items():
        name, number = given.strip().lower(), _version_number(version)
        if name == "latest" or name in named:
            problem = "is given twice" if name in named else "is reserved"
            raise BadKey("labels", f"{quote(given)} {problem}")
        if not _LABEL.fullmatch(name):
            form = 'up to 64 letters, digits, "-", "_" and ".", the first a letter'
            raise BadKey("labels", f"expected a name of {form}, got {quote(given)}")
        if number is None:
            raise BadKey("labels", f"{quote(given)}: expected a number, got {quote(version)}")
        named[name] = number
    return tuple(named.items())


def _version_number(value: object) -> str | None:
    text = str(value).strip()
    return str(int(text)) if re.fullmatch(r"[0-9]{1,19}", text) else None


# A model's settings for OpenVINO, which are spelt as OVMS spells them.

T = TypeVar("T")

MAX_NIREQ = 100_000

_EXTENT = re.compile(r"(-1|\?)|([1-9][0-9]{0,8})(?::([1-9][0-9]{0,8}))?")
_LAYOUT = re.compile(r"([A-Z?.]{1,32})(?::([A-Z?.]{1,32}))?")
_DEVICE = re.compile(r"[A-Z][A-Z0-9_.,:() -]{0,199}")
# Properties that OpenVINO has dropped, and that OVMS still translates.
_RENAMED_PROPERTIES = {
    "CPU_THROUGHPUT_STREAMS": "NUM_STREAMS",
    "GPU_THROUGHPUT_STREAMS": "NUM_STREAMS",
    "CPU_THREADS_NUM": "INFERENCE_NUM_THREADS",
    "CPU_BIND_THREAD": "ENABLE_CPU_PINNING",
}
_AUTO_STREAMS = ("CPU_THROUGHPUT_AUTO", "GPU_THROUGHPUT_AUTO")


def read_openvino_keys(given: Mapping[str, object]) -> OpenVinoSpec:
    """Read the keys of `OpenVinoKeys`, and ignore any other. Raises BadKey."""
    settings: dict[str, Any] = {}
    for key, read in _OPENVINO_READERS.items():
        try:
            if given.get(key) not in (None, ""):
                settings[key] = read(given[key])
        except ValueError as error:
            raise BadKey(key, str(error)) from None
    return OpenVinoSpec(**settings)


def _batch_size(value: object) -> Extent | str | None:
    if (text := str(value).strip().lower()) in (AUTO, "0"):
        return AUTO if text == AUTO else None
    if (extent := _extent(text)) is None:
        raise ValueError(f'expected a number, -1, "1:8" or "auto", got {quote(value)}')
    return extent


def _shape(value: object) -> Extents | str:
    if isinstance(value, str) and value.strip().lower() == AUTO:
        return AUTO
    parts = value if isinstance(value, list) else str(value).strip().strip("()[]").split(",")
    extents = tuple(filter(None, map(_extent, parts)))
    if not 0 < len(extents) == len(parts) <= MAX_RANK:
        form = f'"auto", or up to {MAX_RANK} sizes such as "(1,3,-1,200:400)"'
        raise ValueError(f"expected {form}, got {quote(value)}")
    return extents


def _extent(value: object) -> Extent | None:
    """Read an axis's size, such as 3, -1 or 1:8, as its bounds. Return None if it is invalid."""
    if (match := _EXTENT.fullmatch("".join(str(value).split()))) is None:
        return None
    if match[1]:
        return -1, -1
    least, most = int(match[2]), int(match[3] or match[2])
    return (least, most) if least <= most else None


def _layout(value: object) -> tuple[str, str]:
    """Read "NHWC:NCHW" as the caller's axes and the model's. One layout stands for both."""
    text = value if isinstance(value, str) else ""
    if not (match := _LAYOUT.fullmatch("".join(text.upper().split()))):
        raise ValueError(f'expected the axes, such as "NCHW" or "NHWC:NCHW", got {quote(value)}')
    return match[1], match[2] or match[1]


def _by_name(read: Callable[[object], T]) -> Callable[[object], tuple[tuple[str, T], ...]]:
    """Extend a reader of one tensor's value to a mapping of them by the tensors' names."""

    def by_name(value: object) -> tuple[tuple[str, T], ...]:
        if (given := as_mapping(value)) is None:
            return (("", read(value)),)
        return tuple((str(name), read(each)) for name, each in given.items())

    return by_name


def _nireq(value: object) -> int | None:
    if not re.fullmatch("[0-9]{1,6}", text := str(value).strip()) or int(text) > MAX_NIREQ:
        raise ValueError(f"expected a whole number from 0 to {MAX_NIREQ}, got {quote(value)}")
    return int(text) or None


def _target_device(value: object) -> str:
    if not (isinstance(value, str) and _DEVICE.fullmatch(device := value.strip().upper())):
        raise ValueError(f'expected a device such as "CPU" or "AUTO:GPU,CPU", got {quote(value)}')
    return device


def _plugin_config(value: object) -> str:
    if (given := as_mapping(value)) is None:
        raise ValueError(f"expected a mapping of OpenVINO's properties, got {quote(value)}")
    return json.dumps(_properties(given), sort_keys=True)


def _properties(given: Mapping[object, object]) -> dict[str, object]:
    """Return OpenVINO's properties under their current names, with text for values."""
    properties: dict[str, object] = {}
    for key, value in given.items():
        name = str(key).strip().upper()
        if isinstance(value, dict):
            properties[name] = _properties(value)
        elif value in _AUTO_STREAMS:
            properties["PERFORMANCE_HINT"] = "THROUGHPUT"
        elif isinstance(value, str | int | float):
            text = ("YES" if value else "NO") if isinstance(value, bool) else str(value).strip()
            properties[_RENAMED_PROPERTIES.get(name, name)] = text
        elif value is not None:
            raise ValueError(f"{quote(key)}: expected text or a number, got {quote(value)}")
    return properties


def as_mapping(value: object) -> Mapping[object, object] | None:
    """Return a mapping, or the one in a string of JSON, as OVMS allows. Otherwise return None."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with suppress(SpecError):
            value = Document.parse("value.json", value.encode(errors="replace")).value
    return value if isinstance(value, dict) else None


_OPENVINO_READERS: dict[str, Callable[[object], object]] = {
    "batch_size": _batch_size,
    "shape": _by_name(_shape),
    "layout": _by_name(_layout),
    "nireq": _nireq,
    "target_device": _target_device,
    "plugin_config": _plugin_config,
}


# Models that are already on this machine


def with_model_dir(spec: ApiSpec, models: ModelsSpec, model_dir: Path | None) -> ModelsSpec:
    """Return the models, with the paths of those that an init container has put in `model_dir`.

    Such a model gets no path if TF Serving reads that folder itself.
    """
    if model_dir is None or spec.loading.use_model_dir == "never":
        return models
    is_in_tf_serving = (
        spec.predictor.tf_serving
        and spec.loading.tf_serving_reads_model_dir
        and may_be_tensorflow(spec)
    )
    named = []
    for model in models.named:
        if path := _path_in(model_dir, spec, model):
            model = replace(model, path=None if is_in_tf_serving else path)
        named.append(model)
    return replace(models, named=tuple(named))


def _path_in(model_dir: Path, spec: ApiSpec, model: ModelSpec) -> str | None:
    """Return where `model_dir` has a copy of the model, if it has one that is to be used."""
    if model.path is None:
        return None
    is_missing = not urls.is_remote(model.path) and not os.path.exists(model.path)
    if spec.loading.use_model_dir == "if_path_is_missing" and not is_missing:
        return None
    last = urls.basename(model.path)
    places = [f"{model.name}/{last}", model.name]
    if spec.predictor.models and spec.predictor.models.is_single:
        places += [last, "1"]
    return next((str(model_dir / x) for x in places if os.path.exists(model_dir / x)), None)
