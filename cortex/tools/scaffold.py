"""Writes a new project, for `cortex init`."""

import json
import os
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import yaml

from cortex.config.options import LoadOptions
from cortex.config.predictor import MAX_FIELDS
from cortex.config.resolution import plain_name
from cortex.config.server import ServerSpec
from cortex.config.target import locate, project_file
from cortex.core.dry_run import dry_run
from cortex.core.startup import open_apis
from cortex.lib.client.runtimes import RUNTIMES
from cortex.lib.errors import SpecError, StorageError
from cortex.lib.examples import MAX_OFFERED_BYTES, Example
from cortex.lib.log import logger
from cortex.lib.storage import urls
from cortex.lib.storage.cache import DownloadCache
from cortex.lib.storage.local import translate_os_errors
from cortex.lib.tensor.arrays import ANY
from cortex.lib.tensor.signature import Field, Signature, TensorType, example_request
from cortex.lib.wording import listing
from cortex.tools.json_schema import json_schema

SCHEMA_FILE = ".cortex.schema.json"
MAX_EXAMPLE_VALUES = 1_000_000

_SPEC = """\
predictor:
  path: predictor.py
  config: {long_from: 10}
tracker: {model_type: classification, key: label}
"""
_PREDICTOR = '''\
from dataclasses import dataclass


@dataclass
class Question:
    """A request that does not fit gets a 400. A Pydantic model works too."""

    text: str


@dataclass
class Answer:
    label: str
    words: int


class PythonPredictor:
    def __init__(self, config):
        # Load your model here. This runs once in each worker.
        self.long_from = config["long_from"]

    def predict(self, payload: Question) -> Answer:
        words = len(payload.text.split())
        return Answer("long" if words >= self.long_from else "short", words)
'''
_EXAMPLES = '{"request": {"text": "hello there"}, "response": {"label": "short", "words": 2}}\n'
_MODEL_PREDICTOR = """\
{top}class {name}:
    def __init__(self, {client}):
        self.client = {client}

    def predict(self, payload):
        # Prepare the model's input here. The client checks it, and casts it to the model's types.
        outputs = {outputs}
        # Make your reply from them here.
        return outputs
"""


def write_project(folder: Path, model: LoadOptions | None) -> list[str]:
    """Write a project, around a model if one is given, and return the names of its files.

    No existing file is replaced, except the JSON Schema. Raises StartError.
    """
    if folder.exists() and (found := project_file(folder)):
        raise StorageError(f"{found} exists already; name another folder")
    if model:
        files = _files_for_model(folder, model)
    else:
        files = {"cortex.yaml": _SPEC, "predictor.py": _PREDICTOR, "examples.jsonl": _EXAMPLES}
    if taken := [name for name in files if os.path.lexists(folder / name)]:
        raise StorageError(f"{folder} holds {listing(taken)} already; name another folder")
    top = f'# yaml-language-server: $schema={SCHEMA_FILE}\nname: "{plain_name(folder.name)}"\n'
    files |= {"cortex.yaml": top + files["cortex.yaml"], SCHEMA_FILE: json_schema()}
    with translate_os_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")
    return list(files)


def _files_for_model(folder: Path, options: LoadOptions) -> dict[str, str]:
    """Load a model, and return the text of each file of a project that fits its signature."""
    cache = DownloadCache(options.cache_dir)
    target = locate(options.target, cache, options.variables)
    spec = target.spec(options.variables, None)
    models = spec.predictor.models
    if target.is_written or spec.predictor.code or not models or not models.is_single:
        raise SpecError(f"--model: {options.target} is not one model's file, folder or archive")
    with open_apis(ServerSpec((spec,), (spec.name,)), cache, options) as group:
        (api,) = group.served
        version = api.models.of(models.named[0].name).latest()
        assert version is not None
        kind, model = api.models.loader.runtime_of(version).name, version.model
        example = api.predictor().example()
        example = example or example_request(model.signature.inputs, MAX_EXAMPLE_VALUES)
        body = json.dumps(example)
        works = example is not None and dry_run(api, Example("init", body.encode())).status == 200

    path = str(models.named[0].path)
    if not urls.is_remote(path):
        path = os.path.relpath(os.path.realpath(path), folder.resolve())
    predictor: dict[str, Any] = {"models": {"path": path}}
    files = {}
    # A pickle has no client, and a Hugging Face model has routes that a predictor would take over.
    if kind not in ("python", "huggingface"):
        predictor = {
            "type": kind,
            "path": "predictor.py",
            **predictor,
            **_signature_key(model.signature),
        }
        files["predictor.py"] = _predictor_code(kind, model.signature)
    text = yaml.safe_dump(
        {"predictor": predictor}, sort_keys=False, default_flow_style=None, width=100
    )
    if not works:
        logger.warning("no made-up request fits the model; put a real one in examples.jsonl")
    elif len(body) < MAX_OFFERED_BYTES // 2:
        files["examples.jsonl"] = json.dumps({"request": example}) + "\n"
    else:
        line = {"file": "example.json", "content_type": "application/json"}
        files |= {"examples.jsonl": json.dumps(line) + "\n", "example.json": body}
    return {"cortex.yaml": text, **files}


def _predictor_code(kind: str, signature: Signature) -> str:
    """Return a predictor that passes its payload to the model, and replies with named outputs."""
    top, outputs = "", "self.client.predict(payload)"
    runtime = RUNTIMES[kind]
    if resolve_name(runtime.client).outputs_by_position:
        quoted = (json.dumps(field.name, ensure_ascii=False) for field in signature.outputs)
        names = "".join(f"    {name},\n" for name in quoted)
        top, outputs = f"OUTPUTS = [\n{names}]\n\n\n", f"dict(zip(OUTPUTS, {outputs}, strict=True))"
    name, client = runtime.predictor_class, runtime.client_argument
    return _MODEL_PREDICTOR.format(top=top, name=name, client=client, outputs=outputs)


def _signature_key(signature: Signature) -> dict[str, object]:
    """Return the spec's `signature` key, which tensor protocols and /openapi.json need."""
    needed = tuple(field for field in signature.inputs if field.required)
    sides = {"inputs": _declare_tensors(needed), "outputs": _declare_tensors(signature.outputs)}
    declared = {side: tensors for side, tensors in sides.items() if tensors}
    return {"signature": declared} if declared else {}


def _declare_tensors(fields: tuple[Field, ...]) -> dict[str, object]:
    """Return the fields as a spec declares them, or nothing unless it can declare them all."""
    found: dict[str, object] = {}
    for field in fields[:MAX_FIELDS]:
        kind = field.type
        if field.nullable or getattr(kind, "dtype", None) is ANY:
            break  # A declared type would refuse values that the model takes.
        if isinstance(kind, TensorType) and not kind.name.startswith(("float8", "complex")):
            sizes = [size if isinstance(size, int) else -1 for size in kind.shape or ()]
            name = "bytes" if kind.dtype.kind == "S" else kind.name
            found[field.name] = {"type": name} | ({} if kind.shape is None else {"shape": sizes})
    return found if len(found) == len(fields) else {}
