"""Serves the lists of models that TF Serving (models.config) and OVMS (config.json) read.

A list becomes the `predictor.models.paths` of an implied cortex.yaml. A running server can also be
sent a new list.
"""

import json
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from cortex.config.keys import MAX_LABELS, MODEL_NAME, BadKey
from cortex.config.models import as_mapping, read_choice, read_openvino_keys
from cortex.config.predictor_spec import DEFAULT_MODEL, ModelSpec, ModelsSpec, OpenVinoKeys
from cortex.config.spec import ApiSpec
from cortex.config.validation import normal_keys
from cortex.lib.client.layout import holds_a_model
from cortex.lib.document import MAX_BYTES, Document
from cortex.lib.errors import SpecError
from cortex.lib.protos.text_format import first_word, read_text_format
from cortex.lib.storage import urls
from cortex.lib.storage.local import translate_os_errors
from cortex.lib.wording import listing, quote, suggest

MAX_MODELS = 1000
MAX_CANDIDATES = 100  # files in a folder that are looked into

_LIST_KEY = "model_config_list"
_LIST_NAME = re.compile(r"(?i)[^.].*\.(config|conf|cfg|pbtxt|txtpb)|([^.].*)?config.*\.(json|txt)")
_KEYS = ("name", "base_path", "model_version_policy", "version_labels")
# OVMS's keys that are refused: if they were ignored, the model would give different answers.
_PREPROCESSING = ("mean", "scale", "color_format", "precision")


def find_model_list(folder: Path) -> Path | None:
    """Return the list of models at a folder's top, unless the folder is itself one model."""
    with translate_os_errors(folder):
        names = sorted(filter(_LIST_NAME.fullmatch, os.listdir(folder)))
        found = [x for x in names[:MAX_CANDIDATES] if _text_if_model_list(folder / x)]
        if not found or _is_a_model(folder):
            return None
    if len(found) > 1:
        raise SpecError(f"{folder} holds several lists of models: {listing(found)}; name one")
    return folder / found[0]


def read_model_list(source: str, path: Path) -> Document | None:
    """Return the spec that a list of models implies, or None if the file is no such list."""
    if (text := _text_if_model_list(path)) is None:
        if path.name.lower() == "models.config":
            raise SpecError(f"{source}: expected it to start with {_LIST_KEY} {{")
        return None
    if first_word(text):  # JSON starts with a brace
        return _read_tf_serving_list(source, text)
    return _read_ovms_list(Document.read(source, path))


def _text_if_model_list(path: Path) -> str | None:
    """Return a file's text if it is a list. If it cannot be read, a later step reports that."""
    with suppress(OSError):
        if path.is_file() and path.stat().st_size <= MAX_BYTES:
            data = path.read_bytes()
            text = data.decode(json.detect_encoding(data), errors="replace")
            is_json = text.lstrip().startswith("{") and f'"{_LIST_KEY}"' in text.lower()
            return text if is_json or first_word(text) == _LIST_KEY else None
    return None


def _is_a_model(folder: Path) -> bool:
    places = [folder, *(x for x in folder.iterdir() if x.name.isdecimal())]
    return any(holds_a_model(place, depth=0) for place in places)


def _read_tf_serving_list(source: str, text: str) -> Document:
    top = read_text_format(source, text)
    if not isinstance(listed := top.pop(_LIST_KEY), dict):
        raise SpecError(
            f"{source}: expected one {_LIST_KEY} {{ ... }}, with a config for each model"
        )
    configs = _as_list(listed.pop("config", []))
    if listed:
        raise SpecError(f'{source}: expected "config" in {_LIST_KEY}, got {listing(listed)}')

    def error(at: int, key: str, message: str) -> SpecError:
        return SpecError(f"{source}:{getattr(configs[at], 'line', 1)}: {message}")

    items, ignored = _read_models(configs, error)
    entry = {"predictor": {"models": {"paths": items}}, "protocols": {"any_signature": True}}
    return Document(source, entry, is_model_list=True, ignored_keys=(*ignored, *top))


def _read_ovms_list(document: Document) -> Document | None:
    top = normal_keys(document.value)
    if (listed := top.pop(_LIST_KEY, None)) is None:
        return None
    wrappers = [normal_keys(each) for each in _as_list(listed)]
    for at, wrapper in enumerate(wrappers):
        if not isinstance(wrapper.get("config"), dict):
            form = '[{"config": {"name": ..., "base_path": ...}}]'
            raise document.error((_LIST_KEY, at), f"{_LIST_KEY}: expected {form}")

    def error(at: int, key: str, message: str) -> SpecError:
        return document.error((_LIST_KEY, at, "config", key), message)

    items, ignored = _read_models([x.pop("config") for x in wrappers], error, is_ovms=True)
    ignored += dict.fromkeys(key for rest in (*wrappers, top) for key in rest if rest[key])
    predictor = {"type": "openvino", "models": {"paths": items}}
    entry = {"predictor": predictor, "protocols": {"ovms": True}}
    return Document(document.source, entry, is_model_list=True, ignored_keys=tuple(ignored))


# The models in a list


def _read_models(
    configs: Sequence[object], error: Callable[[int, str, str], Exception], *, is_ovms: bool = False
) -> tuple[list[dict[str, Any]], list[str]]:
    """Return the items of `paths`, and the keys that are not acted on.

    `error` makes an exception from a model's place in the list, the key at fault and the message.
    """
    if len(configs) > MAX_MODELS:
        raise error(MAX_MODELS, "", f"a list has at most {MAX_MODELS:,} models")
    known = (*_KEYS, *(OpenVinoKeys.__struct_fields__ if is_ovms else ()))
    items: dict[str, dict[str, Any]] = {}
    ignored: dict[str, None] = {}
    for at, config in enumerate(map(normal_keys, configs)):
        try:
            item = _read_model(config, known, is_ovms)
            if item["name"] in items:
                raise BadKey("name", "it is given twice")
        except BadKey as fault:
            model = quote(config["name"]) if "name" in config else at + 1
            raise error(at, fault.key, f"model {model}: {fault.key}: {fault.problem}") from None
        items[item["name"]] = item
        ignored |= dict.fromkeys(key for key in config if key not in known)
    return list(items.values()), list(ignored)


def _read_model(config: dict[str, Any], known: Sequence[str], is_ovms: bool) -> dict[str, Any]:
    """Return one model as an item of `paths`. Raises BadKey."""
    name, path = _required_text(config, "name"), _required_text(config, "base_path")
    if not re.match(MODEL_NAME, name) or name == DEFAULT_MODEL:
        raise BadKey("name", 'expected up to 128 letters, digits, "-", "_" and "."')
    path = re.sub("(?i)^azure://", "az://", path)
    if problem := urls.problem(path):
        raise BadKey("base_path", problem)
    versions = _read_version_policy(config.get("model_version_policy"))
    labels = _read_labels(config)
    try:
        read_choice(versions, labels)
    except BadKey as error:
        key = "version_labels" if error.key == "labels" else "model_version_policy"
        raise BadKey(key, error.problem) from None
    for key in _PREPROCESSING if is_ovms else ():
        if key in config:
            raise BadKey(key, "it is not supported; build that step into the model")
    settings = {key: config[key] for key in known if key in config and key not in _KEYS}
    read_openvino_keys(settings)  # only to check them while an error can still name the line
    return {"name": name, "path": path, "versions": versions, "labels": labels, **settings}


def _required_text(config: dict[str, Any], key: str) -> str:
    if key not in config:
        near = (x for x in config if suggest(x, [key]).endswith("?"))
        raise BadKey(key, "it is required" + "".join(f"; is {quote(x)} meant?" for x in near))
    value = config[key]
    text = str(value).strip() if type(value) in (str, int) else ""
    if not re.fullmatch("[^\0]{1,4096}", text):
        raise BadKey(key, f"expected one text of 1 to 4,096 characters, got {quote(value)}")
    return text


def _read_version_policy(given: object) -> object:
    """Return `model_version_policy` as the key `versions` would say it."""
    if not given or (policy := as_mapping(given)) == {}:
        return "latest"
    kinds = {kind: normal_keys(x) for kind, x in normal_keys(policy).items() if isinstance(x, dict)}
    if len(kinds) == len(policy or ()) == 1:
        ((kind, keys),) = kinds.items()
        if kind == "all" and not keys:
            return "all"
        if kind == "specific" and keys.keys() == {"versions"}:
            return _as_list(keys["versions"])
        count = str(keys.pop("num_versions", 0)).strip()
        if kind == "latest" and not keys and re.fullmatch("[0-9]{1,10}", count):
            return "all" if int(count) >= 10**6 else f"latest {int(count) or 1}"
    policies = '"latest", with "num_versions"; "specific", with "versions"; or "all"'
    raise BadKey("model_version_policy", f"expected {policies}; got {quote(given)}")


def _read_labels(config: dict[str, Any]) -> dict[str, str]:
    labels = {}
    for pair in _as_list(config.get("version_labels", [])):
        if not isinstance(pair, dict) or "key" not in pair or pair.keys() - {"key", "value"}:
            raise BadKey("version_labels", f'expected "key" and "value", got {quote(pair)}')
        labels[str(pair["key"])] = str(pair.get("value", 0))
    if len(labels) > MAX_LABELS:
        raise BadKey("version_labels", f"a model has at most {MAX_LABELS}")
    return labels


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


# A new list while serving


def with_model_list(spec: ApiSpec, config: bytes) -> ApiSpec:
    """Return the spec with the models of a serialized ModelServerConfig. Raises SpecError."""
    old = _replaceable_models(spec)
    items, _ = _read_models(_decode_configs(config), lambda at, key, message: SpecError(message))
    known = {spec.public_name(model.name): model for model in old.named}
    named = tuple(_updated_model(x, known.get(x["name"]) or old.of(x["name"])) for x in items)
    predictor = replace(
        spec.predictor, models=replace(old, named=named, is_single=False, folder=None)
    )
    protocols = spec.protocols if predictor.code else replace(spec.protocols, any_signature=True)
    return replace(spec, predictor=predictor, protocols=protocols)


def _replaceable_models(spec: ApiSpec) -> ModelsSpec:
    """Return the API's models, or raise SpecError if a list cannot take their place."""
    predictor = spec.predictor
    if predictor.models is None:
        reason = "its predictor loads its own"
    elif predictor.tf_serving:
        reason = "a TF Serving runs them"
    elif predictor.models.is_single and (predictor.code or not spec.http.query_chooses_model):
        reason = "its predictor is written for one model"
    else:
        return predictor.models
    raise SpecError(f"the models of {quote(spec.name)} cannot be replaced by a list: {reason}")


def _decode_configs(config: bytes) -> list[dict[str, Any]]:
    """Return each model of a serialized ModelServerConfig, as the text format would give it."""
    # Protobuf is slow to import, and a list in a file does not need it.
    from google.protobuf.json_format import MessageToDict
    from google.protobuf.message import DecodeError

    from cortex.lib.protos.messages import message

    if len(config) > MAX_BYTES:
        raise SpecError("a list of models is at most 1 MiB")
    try:
        given = message("tensorflow.serving.ModelServerConfig").FromString(config)
    except DecodeError:
        raise SpecError("the message is not a ModelServerConfig") from None
    if not given.HasField(_LIST_KEY):
        raise SpecError(f"config: {_LIST_KEY} is required; an empty one unloads every model")
    configs = []
    for model in given.model_config_list.config:
        fields = MessageToDict(model, preserving_proto_field_name=True)
        labels = [{"key": k, "value": v} for k, v in sorted(model.version_labels.items())]
        configs.append(fields | {"version_labels": labels})
    return configs


def _updated_model(item: dict[str, Any], before: ModelSpec) -> ModelSpec:
    """Return `before` with a new list's path and versions. Its other settings stay."""
    name, path = item["name"], item["path"]
    if not (urls.is_remote(path) or os.path.isabs(path)):
        problem = f"expected an absolute path or a URL, got {quote(path)}"
        raise SpecError(f"model {quote(name)}: base_path: {problem}")
    choice = read_choice(item["versions"], item["labels"])
    path = urls.resolve("/", path)
    return replace(before, name=name, served_as=name, path=path, choice=choice)
