"""Tells a Seldon class from other targets."""

import os
from collections.abc import Mapping
from pathlib import Path

from cortex.config.document import Document
from cortex.config.resolution import plain_name
from cortex.lib.spec.seldon.source import defines, is_seldon_class
from cortex.lib.storage import urls


def find(
    url: str, class_name: str | None, environ: Mapping[str, str]
) -> tuple[str, Document] | None:
    """The project's folder, and what its cortex.yaml would say."""
    if urls.is_remote(url):
        return None
    path, file = Path(url), None
    folder, name = path.parent, path.name
    if os.path.isdir(url):
        folder, name = path, environ.get("MODEL_NAME", "").strip()
        file = _module(folder, name)
    elif not os.path.exists(url):
        file = _module(folder, name)
    elif path.suffix == ".py":
        file, name = path if is_seldon_class(path, class_name) else None, class_name or path.stem
    if file is None:
        return None
    name = name.rpartition(".")[2]
    predictor = {"type": "seldon", "path": str(file.relative_to(folder)), "class_name": name}
    return str(folder), Document(file.name, {"name": plain_name(name), "predictor": predictor})


def _module(folder: Path, name: str) -> Path | None:
    """The file of `Foo` or `pkg.mod.Foo`. A missing `model.onnx` is no class of `model.py`."""
    *modules, last = parts = name.split(".")
    if not all(map(str.isidentifier, parts)):
        return None
    stem = folder.joinpath(*modules or [last])
    for file in (stem / "__init__.py", stem.with_suffix(".py")):
        if os.path.isfile(file):
            is_meant = not modules and last[0].isupper()  # its import then says what is wrong
            return file if is_meant or defines(file, last) else None
    return None
