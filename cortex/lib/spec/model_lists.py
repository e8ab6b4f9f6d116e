"""TF Serving's models.config and OVMS's config.json as targets, and a new list while serving."""

import json
import os
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from cortex.lib.errors import SpecError
from cortex.lib.model.layout import holds_a_model
from cortex.lib.spec.api_spec import ApiSpec, ModelSpec, ModelsSpec
from cortex.lib.spec.choice import read_choice
from cortex.lib.spec.document import MAX_BYTES, Document
from cortex.lib.spec.listed_models import ModelList, read_models, repeated
from cortex.lib.spec.text_format import first_word, read_text_format
from cortex.lib.spec.validation import normal_keys
from cortex.lib.storage import urls
from cortex.lib.storage.local import explained
from cortex.lib.wording import listing, quote

MAX_CANDIDATES = 100  # files in a folder that are looked into

_LIST = "model_config_list"
_USUAL_NAME = re.compile(r"(?i)[^.].*\.(config|conf|cfg|pbtxt|txtpb)|([^.].*)?config.*\.(json|txt)")


def find(folder: Path) -> Path | None:
    """The list at a folder's top, unless the folder is itself one model."""
    with explained(folder):
        names = sorted(filter(_USUAL_NAME.fullmatch, os.listdir(folder)))
        found = [x for x in islice(names, MAX_CANDIDATES) if _text_of_a_list(folder / x)]
        if not found or _is_a_model(folder):
            return None
    if len(found) > 1:
        raise SpecError(f"{folder} holds several lists of models: {listing(found)}; name one")
    return folder / found[0]


def read(source: str, path: Path) -> ModelList | None:
    """None if the file is no such list."""
    if (text := _text_of_a_list(path)) is None:
        if path.name.lower() == "models.config":
            raise SpecError(f"{source}: expected it to start with {_LIST} {{")
        return None
    if first_word(text):
        return _of_tf_serving(source, text)
    return _of_ovms(Document.read(source, path))


def with_model_list(spec: ApiSpec, config: bytes) -> ApiSpec:
    """With the models of a serialized ModelServerConfig in place of its own. Raises SpecError."""
    old = _replaceable(spec)
    items, _ = read_models(_configs(config), lambda at, key, message: SpecError(message))
    known = {spec.shown(model.name): model for model in old.named}
    named = tuple(_model(x, known.get(x["name"]) or old.of(x["name"])) for x in items)
    predictor = replace(spec.predictor, models=replace(old, named=named, lone=False, folder=None))
    protocols = spec.protocols if predictor.code else replace(spec.protocols, any_signature=True)
    return replace(spec, predictor=predictor, protocols=protocols)


def _text_of_a_list(path: Path) -> str | None:
    """A file that cannot be read is left to whatever takes the target next."""
    with suppress(OSError):
        if path.is_file() and path.stat().st_size <= MAX_BYTES:
            data = path.read_bytes()
            text = data.decode(json.detect_encoding(data), errors="replace")
            is_json = text.lstrip().startswith("{") and f'"{_LIST}"' in text.lower()
            return text if is_json or first_word(text) == _LIST else None
    return None


def _is_a_model(folder: Path) -> bool:
    places = [folder, *(x for x in folder.iterdir() if x.name.isdecimal())]
    return any(holds_a_model(place, depth=0) for place in places)


def _of_tf_serving(source: str, text: str) -> ModelList:
    top = read_text_format(source, text)
    if not isinstance(listed := top.pop(_LIST), dict):
        raise SpecError(f"{source}: expected one {_LIST} {{ ... }}, with a config for each model")
    configs = repeated(listed.pop("config", []))
    if listed:
        raise SpecError(f'{source}: expected "config" in {_LIST}, got {listing(listed)}')

    def error(at: int, key: str, message: str) -> SpecError:
        return SpecError(f"{source}:{getattr(configs[at], 'line', 1)}: {message}")

    items, ignored = read_models(configs, error)
    entry = {"predictor": {"models": {"paths": items}}, "protocols": {"any_signature": True}}
    return ModelList(source, entry, ignored_keys=(*ignored, *top))


def _of_ovms(document: Document) -> ModelList | None:
    top = normal_keys(document.value)
    if (listed := top.pop(_LIST, None)) is None:
        return None
    wrappers = [normal_keys(each) for each in repeated(listed)]
    for at, wrapper in enumerate(wrappers):
        if not isinstance(wrapper.get("config"), dict):
            form = '[{"config": {"name": ..., "base_path": ...}}]'
            raise document.error((_LIST, at), f"{_LIST}: expected {form}")

    def error(at: int, key: str, message: str) -> SpecError:
        return document.error((_LIST, at, "config", key), message)

    items, ignored = read_models([x.pop("config") for x in wrappers], error, is_ovms=True)
    ignored += {key: None for others in (*wrappers, top) for key in others if others[key]}
    predictor = {"type": "openvino", "models": {"paths": items}}
    entry = {"predictor": predictor, "protocols": {"ovms": True}}
    return ModelList(document.source, entry, ignored_keys=tuple(ignored))


def _replaceable(spec: ApiSpec) -> ModelsSpec:
    predictor = spec.predictor
    if predictor.models is None:
        reason = "its predictor loads its own"
    elif predictor.tf_serving:
        reason = "a TF Serving runs them"
    elif predictor.models.lone and (predictor.code or not spec.dialect.query_chooses_model):
        reason = "its predictor is written for one model"
    else:
        return predictor.models
    raise SpecError(f"the models of {quote(spec.name)} cannot be replaced by a list: {reason}")


def _configs(config: bytes) -> list[dict[str, Any]]:
    from google.protobuf.json_format import MessageToDict
    from google.protobuf.message import DecodeError

    from cortex.lib.protos.messages import message

    if len(config) > MAX_BYTES:
        raise SpecError("a list of models is at most 1 MiB")
    try:
        given = message("tensorflow.serving.ModelServerConfig").FromString(config)
    except DecodeError:
        raise SpecError("the message is not a ModelServerConfig") from None
    if not given.HasField(_LIST):
        raise SpecError(f"config: {_LIST} is required; an empty one unloads every model")
    return [
        MessageToDict(each, preserving_proto_field_name=True)
        | {
            "version_labels": [
                {"key": k, "value": v} for k, v in sorted(each.version_labels.items())
            ]
        }
        for each in given.model_config_list.config
    ]


def _model(item: dict[str, Any], before: ModelSpec) -> ModelSpec:
    """It keeps what the message has no field for, such as its shape."""
    name, path = item["name"], item["path"]
    if not (urls.is_remote(path) or os.path.isabs(path)):
        problem = f"expected an absolute path or a URL, got {quote(path)}"
        raise SpecError(f"model {quote(name)}: base_path: {problem}")
    choice = read_choice(item["versions"], item["labels"])
    path = urls.resolve("/", path)
    return replace(before, name=name, served_as=name, path=path, choice=choice)
