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

from cortex.config.document import MAX_BYTES, MAX_DEPTH, Document
from cortex.config.keys import MAX_LABELS, MODEL_NAME, BadKey
from cortex.config.models import as_mapping, read_choice, read_openvino_keys
from cortex.config.predictor_spec import DEFAULT_MODEL, ModelSpec, ModelsSpec, OpenVinoKeys
from cortex.config.spec import ApiSpec
from cortex.config.validation import normal_keys
from cortex.lib.client.runtimes import holds_a_model
from cortex.lib.errors import SpecError
from cortex.lib.storage import urls
from cortex.lib.storage.local import translate_os_errors
from cortex.lib.wording import listing, quote, suggest

MAX_MODELS = 1000
MAX_CANDIDATES = 100  # files in a folder that are looked into

_LIST = "model_config_list"
_USUAL_NAME = re.compile(r"(?i)[^.].*\.(config|conf|cfg|pbtxt|txtpb)|([^.].*)?config.*\.(json|txt)")
_KEYS = ("name", "base_path", "model_version_policy", "version_labels")
# Without these, the model would give other answers than it gives in OVMS.
_PREPROCESSING = ("mean", "scale", "color_format", "precision")


def find(folder: Path) -> Path | None:
    """Return the list of models at a folder's top, unless the folder is itself one model."""
    with translate_os_errors(folder):
        names = sorted(filter(_USUAL_NAME.fullmatch, os.listdir(folder)))
        found = [x for x in names[:MAX_CANDIDATES] if _text_of_a_list(folder / x)]
        if not found or _is_a_model(folder):
            return None
    if len(found) > 1:
        raise SpecError(f"{folder} holds several lists of models: {listing(found)}; name one")
    return folder / found[0]


def read(source: str, path: Path) -> Document | None:
    """Return the spec that a list of models implies, or None if the file is no such list."""
    if (text := _text_of_a_list(path)) is None:
        if path.name.lower() == "models.config":
            raise SpecError(f"{source}: expected it to start with {_LIST} {{")
        return None
    if first_word(text):
        return _of_tf_serving(source, text)
    return _of_ovms(Document.read(source, path))


def _text_of_a_list(path: Path) -> str | None:
    """Return a file's text if it is a list. If it cannot be read, a later step reports that."""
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


def _of_tf_serving(source: str, text: str) -> Document:
    top = read_text_format(source, text)
    if not isinstance(listed := top.pop(_LIST), dict):
        raise SpecError(f"{source}: expected one {_LIST} {{ ... }}, with a config for each model")
    configs = _repeated(listed.pop("config", []))
    if listed:
        raise SpecError(f'{source}: expected "config" in {_LIST}, got {listing(listed)}')

    def error(at: int, key: str, message: str) -> SpecError:
        return SpecError(f"{source}:{getattr(configs[at], 'line', 1)}: {message}")

    items, ignored = _read_models(configs, error)
    entry = {"predictor": {"models": {"paths": items}}, "protocols": {"any_signature": True}}
    return Document(source, entry, is_model_list=True, ignored_keys=(*ignored, *top))


def _of_ovms(document: Document) -> Document | None:
    top = normal_keys(document.value)
    if (listed := top.pop(_LIST, None)) is None:
        return None
    wrappers = [normal_keys(each) for each in _repeated(listed)]
    for at, wrapper in enumerate(wrappers):
        if not isinstance(wrapper.get("config"), dict):
            form = '[{"config": {"name": ..., "base_path": ...}}]'
            raise document.error((_LIST, at), f"{_LIST}: expected {form}")

    def error(at: int, key: str, message: str) -> SpecError:
        return document.error((_LIST, at, "config", key), message)

    items, ignored = _read_models([x.pop("config") for x in wrappers], error, is_ovms=True)
    ignored += {key: None for others in (*wrappers, top) for key in others if others[key]}
    predictor = {"type": "openvino", "models": {"paths": items}}
    entry = {"predictor": predictor, "protocols": {"ovms": True}}
    return Document(document.source, entry, is_model_list=True, ignored_keys=tuple(ignored))


# One model of a list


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
            item = _item(config, known, is_ovms)
            if items.setdefault(item["name"], item) is not item:
                raise BadKey("name", "it is given twice")
        except BadKey as fault:
            model = quote(config["name"]) if "name" in config else at + 1
            raise error(at, fault.key, f"model {model}: {fault.key}: {fault.problem}") from None
        ignored |= dict.fromkeys(key for key in config if key not in known)
    return list(items.values()), list(ignored)


def _item(config: dict[str, Any], known: Sequence[str], is_ovms: bool) -> dict[str, Any]:
    """Return one model as an item of `paths`. Raises BadKey."""
    name, path = _required(config, "name"), _required(config, "base_path")
    if not re.match(MODEL_NAME, name) or name == DEFAULT_MODEL:
        raise BadKey("name", 'expected up to 128 letters, digits, "-", "_" and "."')
    path = re.sub("(?i)^azure://", "az://", path)
    if problem := urls.problem(path):
        raise BadKey("base_path", problem)
    versions, labels = _versions(config.get("model_version_policy")), _labels(config)
    try:
        read_choice(versions, labels)
    except BadKey as error:
        key = "version_labels" if error.key == "labels" else "model_version_policy"
        raise BadKey(key, error.problem) from None
    for key in _PREPROCESSING if is_ovms else ():
        if key in config:
            raise BadKey(key, "it is not supported; build that step into the model")
    settings = {key: config[key] for key in known if key in config and key not in _KEYS}
    read_openvino_keys(settings)
    return {"name": name, "path": path, "versions": versions, "labels": labels, **settings}


def _required(config: dict[str, Any], key: str) -> str:
    if key not in config:
        near = (x for x in config if suggest(x, [key]).endswith("?"))
        raise BadKey(key, "it is required" + "".join(f"; is {quote(x)} meant?" for x in near))
    value = config[key]
    if type(value) not in (str, int) or not re.fullmatch(
        "[^\0]{1,4096}", text := str(value).strip()
    ):
        raise BadKey(key, f"expected one text of 1 to 4,096 characters, got {quote(value)}")
    return text


def _versions(given: object) -> object:
    """Return `model_version_policy` as the key `versions` would say it."""
    if not given or (policy := as_mapping(given)) == {}:
        return "latest"
    kinds = {kind: normal_keys(x) for kind, x in normal_keys(policy).items() if isinstance(x, dict)}
    if len(kinds) == len(policy or ()) == 1:
        ((kind, keys),) = kinds.items()
        if kind == "all" and not keys:
            return "all"
        if kind == "specific" and keys.keys() == {"versions"}:
            return _repeated(keys["versions"])
        count = str(keys.pop("num_versions", 0)).strip()
        if kind == "latest" and not keys and re.fullmatch("[0-9]{1,10}", count):
            return "all" if int(count) >= 10**6 else f"latest {int(count) or 1}"
    policies = '"latest", with "num_versions"; "specific", with "versions"; or "all"'
    raise BadKey("model_version_policy", f"expected {policies}; got {quote(given)}")


def _labels(config: dict[str, Any]) -> dict[str, str]:
    labels = {}
    for pair in _repeated(config.get("version_labels", [])):
        if not isinstance(pair, dict) or "key" not in pair or pair.keys() - {"key", "value"}:
            raise BadKey("version_labels", f'expected "key" and "value", got {quote(pair)}')
        labels[str(pair["key"])] = str(pair.get("value", 0))
    if len(labels) > MAX_LABELS:
        raise BadKey("version_labels", f"a model has at most {MAX_LABELS}")
    return labels


def _repeated(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


# A new list while serving


def with_model_list(spec: ApiSpec, config: bytes) -> ApiSpec:
    """Return the spec with the models of a serialized ModelServerConfig. Raises SpecError."""
    old = _replaceable(spec)
    items, _ = _read_models(_configs(config), lambda at, key, message: SpecError(message))
    known = {spec.public_name(model.name): model for model in old.named}
    named = tuple(_model(x, known.get(x["name"]) or old.of(x["name"])) for x in items)
    predictor = replace(
        spec.predictor, models=replace(old, named=named, is_single=False, folder=None)
    )
    protocols = spec.protocols if predictor.code else replace(spec.protocols, any_signature=True)
    return replace(spec, predictor=predictor, protocols=protocols)


def _replaceable(spec: ApiSpec) -> ModelsSpec:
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


def _configs(config: bytes) -> list[dict[str, Any]]:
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
    """Return the listed model. It keeps what the message has no field for, such as its shape."""
    name, path = item["name"], item["path"]
    if not (urls.is_remote(path) or os.path.isabs(path)):
        problem = f"expected an absolute path or a URL, got {quote(path)}"
        raise SpecError(f"model {quote(name)}: base_path: {problem}")
    choice = read_choice(item["versions"], item["labels"])
    path = urls.resolve("/", path)
    return replace(before, name=name, served_as=name, path=path, choice=choice)


# Protobuf's text format. Unlike protobuf's own parser, this one is quick to import, and needs no
# schema, so it keeps unknown fields and the log can name them.

_GAP = re.compile(r"(?:\s|#[^\r\n]*)*")
_TOKEN = re.compile(r"""[\w.+/-]+|"(?:[^"\\\r\n]|\\.)*"|'(?:[^'\\\r\n]|\\.)*'|[:,;{}<>\[\]]|\Z""")
_WORD = re.compile(r"[\w.+/-]+")
_ESCAPE = re.compile(
    rb"\\(?:([0-3]?[0-7]{1,2})|[xX]([0-9a-fA-F]{1,2})|(u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})|(.))"
)
_ESCAPED = dict(zip(b"abfnrtv\\'\"?", b"\a\b\f\n\r\t\v\\'\"?", strict=True))
_CLOSERS = {"{": "}", "<": ">"}


class TextMessage(dict[str, Any]):
    """Maps each field's name, in lower case, to text or a message, or a list if it is repeated."""

    line = 1


def read_text_format(source: str, text: str) -> TextMessage:
    """Parse the text of the file named `source`. Raises SpecError."""
    return _TextParser(source, text).message("", 0)


def first_word(text: str) -> str:
    """Return the first field's name in lower case, or "" if the text starts with no word."""
    return match[0].lower() if (match := _WORD.match(text, _after_gap(text, 0))) else ""


class _TextParser:
    """Reads text by recursive descent, with one token of lookahead."""

    def __init__(self, source: str, text: str) -> None:
        self._source, self._text = source, text
        self._token, self._end, self._line = "", 0, 1
        self._take()

    def message(self, closer: str, depth: int) -> TextMessage:
        """Read fields up to the token `closer`, which is "" for the end of the file."""
        if depth > MAX_DEPTH:
            raise self._error(f"nested more than {MAX_DEPTH} levels deep")
        message, fields = TextMessage(), dict[str, list[object]]()
        message.line = self._line
        if closer:
            self._take()
        while not self._skip(closer):
            name = self._name(closer)
            self._skip(":")
            fields.setdefault(name, []).extend(self._values(name, depth))
            _ = self._skip(",") or self._skip(";")
        message.update({name: x[0] if len(x) == 1 else x for name, x in fields.items()})
        return message

    def _name(self, closer: str) -> str:
        is_extension = self._skip("[")
        if not _WORD.fullmatch(self._token):
            raise self._expected(f'a field\'s name or "{closer}"' if closer else "a field's name")
        name = self._take().lower()
        if is_extension and not self._skip("]"):
            raise self._expected('"]"')
        return name

    def _values(self, name: str, depth: int) -> list[object]:
        if not self._skip("["):
            return [self._value(name, depth)]
        values = []
        while not self._skip("]"):
            values.append(self._value(name, depth))
            if not self._skip(",") and self._token != "]":
                raise self._expected('"," or "]"')
        return values

    def _value(self, name: str, depth: int) -> object:
        if self._token in _CLOSERS:
            return self.message(_CLOSERS[self._token], depth + 1)
        if _WORD.fullmatch(self._token):
            return self._take()
        pieces = []
        try:
            while self._token.startswith(('"', "'")):
                pieces.append(_ESCAPE.sub(_unescaped, self._token[1:-1].encode()))
                self._take()
        except ValueError:
            raise self._error(f"{name} has an unknown escape; write a backslash as \\\\") from None
        if not pieces:
            raise self._expected(f"a value for {quote(name)}")
        return b"".join(pieces).decode(errors="replace")

    def _skip(self, token: str) -> bool:
        """Take the next token if it is this one, and return whether it was."""
        if is_next := self._token == token:
            self._take()
        return is_next

    def _take(self) -> str:
        """Return the next token, and read the one after it."""
        start = _after_gap(self._text, self._end)
        self._line += self._text.count("\n", self._end, start)
        if (match := _TOKEN.match(self._text, start)) is None:
            if (character := self._text[start]) in "\"'":
                raise self._error("a string is not closed on its line")
            hint = "; use straight quotes" if character in "\u2018\u2019\u201c\u201d" else ""
            raise self._error(f"unexpected {quote(character)}{hint}")
        taken, self._token, self._end = self._token, match[0], match.end()
        return taken

    def _expected(self, what: str) -> SpecError:
        got = quote(self._token) if self._token else "the end of the file"
        return self._error(f"expected {what}, got {got}")

    def _error(self, problem: str) -> SpecError:
        return SpecError(f"{self._source}:{self._line}: {problem}")


def _after_gap(text: str, start: int) -> int:
    return gap.end() if (gap := _GAP.match(text, start)) else start


def _unescaped(match: re.Match[bytes]) -> bytes:
    octal, hexadecimal, code_point, letter = match.groups()
    if code_point:
        return chr(int(code_point[1:], 16)).encode()
    if letter is None:
        return bytes([int(octal, 8) if octal else int(hexadecimal, 16)])
    if letter[0] not in _ESCAPED:
        raise ValueError(letter)
    return bytes([_ESCAPED[letter[0]]])
