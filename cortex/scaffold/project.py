"""Writes a new project."""

import os
from pathlib import Path

from cortex.config.options import LoadOptions
from cortex.config.resolution import plain_name
from cortex.config.target import project_file
from cortex.lib.errors import StorageError
from cortex.lib.storage.local import explained
from cortex.lib.wording import listing
from cortex.tools.json_schema import json_schema

SCHEMA_FILE = ".cortex.schema.json"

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


def write_project(folder: Path, model: LoadOptions | None) -> list[str]:
    """Gives the files' names. It replaces no file but the schema. Raises StartError."""
    if folder.exists() and (found := project_file(folder)):
        raise StorageError(f"{found} exists already; name another folder")
    if model:
        from cortex.scaffold.fitted import fitted_files

        files = fitted_files(folder, model)
    else:
        files = {"cortex.yaml": _SPEC, "predictor.py": _PREDICTOR, "examples.jsonl": _EXAMPLES}
    if taken := [name for name in files if os.path.lexists(folder / name)]:
        raise StorageError(f"{folder} holds {listing(taken)} already; name another folder")
    top = f'# yaml-language-server: $schema={SCHEMA_FILE}\nname: "{plain_name(folder.name)}"\n'
    files |= {"cortex.yaml": top + files["cortex.yaml"], SCHEMA_FILE: json_schema()}
    with explained(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")
    return list(files)
