"""Says in our keys what TF Serving's or OVMS's list of models says."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from cortex.lib.spec import schema
from cortex.lib.spec.choice import read_choice
from cortex.lib.spec.dialect import DEFAULT_MODEL
from cortex.lib.spec.document import Document
from cortex.lib.spec.openvino import as_mapping, read_settings
from cortex.lib.spec.validation import normal_keys
from cortex.lib.storage import urls
from cortex.lib.wording import quote, suggest

MAX_MODELS = 1000

_KEYS = ("name", "base_path", "model_version_policy", "version_labels")
_POLICIES = '"latest", with "num_versions"; "specific", with "versions"; or "all"'
# Without these, the model would give other answers than it gives in OVMS.
_PREPROCESSING = ("mean", "scale", "color_format", "precision")


class ModelList(Document, frozen=True):
    """Another server's file, as our cortex.yaml would have it. It may list no model."""

    ignored_keys: tuple[str, ...] = ()


def read_models(
    configs: Sequence[object], error: Callable[[int, str, str], Exception], *, is_ovms: bool = False
) -> tuple[list[dict[str, Any]], list[str]]:
    """The items of `paths`, and the keys that are not acted on.

    `error` gets a model's place in the list, the key at fault and the message.
    """
    if len(configs) > MAX_MODELS:
        raise error(MAX_MODELS, "", f"a list has at most {MAX_MODELS:,} models")
    known = (*_KEYS, *(schema.OpenVino.__struct_fields__ if is_ovms else ()))
    items: dict[str, dict[str, Any]] = {}
    ignored: dict[str, None] = {}
    for at, config in enumerate(map(normal_keys, configs)):
        try:
            item = _item(config, known, is_ovms)
            if items.setdefault(item["name"], item) is not item:
                raise ValueError("name", "it is given twice")
        except ValueError as fault:
            key, problem = fault.args
            model = quote(config["name"]) if "name" in config else at + 1
            raise error(at, key, f"model {model}: {key}: {problem}") from None
        ignored |= dict.fromkeys(key for key in config if key not in known)
    return list(items.values()), list(ignored)


def _item(config: dict[str, Any], known: Sequence[str], is_ovms: bool) -> dict[str, Any]:
    """Raises ValueError(key, problem)."""
    name, path = _required(config, "name"), _required(config, "base_path")
    if not re.match(schema.MODEL_NAME, name) or name == DEFAULT_MODEL:
        raise ValueError("name", 'expected up to 128 letters, digits, "-", "_" and "."')
    path = re.sub("(?i)^azure://", "az://", path)
    if problem := urls.problem(path):
        raise ValueError("base_path", problem)
    versions, labels = _versions(config.get("model_version_policy")), _labels(config)
    try:
        read_choice(versions, labels)
    except ValueError as error:
        key = "version_labels" if error.args[0] == "labels" else "model_version_policy"
        raise ValueError(key, error.args[1]) from None
    for key in _PREPROCESSING if is_ovms else ():
        if key in config:
            raise ValueError(key, "it is not supported; build that step into the model")
    settings = {key: config[key] for key in known if key in config and key not in _KEYS}
    read_settings(settings)
    return {"name": name, "path": path, "versions": versions, "labels": labels, **settings}


def _required(config: dict[str, Any], key: str) -> str:
    if key not in config:
        near = (x for x in config if suggest(x, [key]).endswith("?"))
        raise ValueError(key, "it is required" + "".join(f"; is {quote(x)} meant?" for x in near))
    value = config[key]
    if type(value) not in (str, int) or not re.fullmatch(
        "[^\0]{1,4096}", text := str(value).strip()
    ):
        raise ValueError(key, f"expected one text of 1 to 4,096 characters, got {quote(value)}")
    return text


def _versions(given: object) -> object:
    if not given or (policy := as_mapping(given)) == {}:
        return "latest"
    kinds = {kind: normal_keys(x) for kind, x in normal_keys(policy).items() if isinstance(x, dict)}
    if len(kinds) == len(policy or ()) == 1:
        ((kind, keys),) = kinds.items()
        if kind == "all" and not keys:
            return "all"
        if kind == "specific" and keys.keys() == {"versions"}:
            return repeated(keys["versions"])
        count = str(keys.pop("num_versions", 0)).strip()
        if kind == "latest" and not keys and re.fullmatch("[0-9]{1,10}", count):
            return "all" if int(count) >= 10**6 else f"latest {int(count) or 1}"
    raise ValueError("model_version_policy", f"expected {_POLICIES}; got {quote(given)}")


def _labels(config: dict[str, Any]) -> dict[str, str]:
    labels = {}
    for pair in repeated(config.get("version_labels", [])):
        if not isinstance(pair, dict) or "key" not in pair or pair.keys() - {"key", "value"}:
            raise ValueError("version_labels", f'expected "key" and "value", got {quote(pair)}')
        labels[str(pair["key"])] = str(pair.get("value", 0))
    if len(labels) > schema.MAX_LABELS:
        raise ValueError("version_labels", f"a model has at most {schema.MAX_LABELS}")
    return labels


def repeated(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]
