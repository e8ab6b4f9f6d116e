"""Recognises a Seldon class, and the release that it was written for, without running it."""

import ast
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path

from cortex.config.document import Document
from cortex.config.resolution import plain_name
from cortex.lib.storage import urls

_MAX_BYTES = 1024**2  # a larger file is not looked at
_CORTEX_ARGUMENTS = {"payload", "query_params", "headers", "batch_id", "context"}
_NAMES_ARGUMENTS = {"names", "feature_names", "features_names"}
_HOOK = re.compile(
    r"predict_(raw|rest|grpc)|(transform_(in|out)put|route|aggregate)(_raw|_rest|_grpc)?"
)
_OLD_IMPORT = re.compile(rb"(?m)^\s*(from|import)\s+seldon_core\.microservice\b")
_NEW_IMPORT = re.compile(rb"(?m)^\s*(from|import)\s+seldon_core\.(user_model|flask_utils)\b")
_OLD_PIN = re.compile(rb"(?im)^(\xef\xbb\xbf)?\s*seldon[-_]core\s*[=~]=\s*0\.[12]\b")


def find(
    url: str, class_name: str | None, environ: Mapping[str, str]
) -> tuple[str, Document] | None:
    """Return the project's folder and the spec that it implies, if a target is a Seldon class."""
    if urls.is_remote(url):
        return None
    path, file = Path(url), None
    folder, name = path.parent, path.name
    if os.path.isdir(url):
        folder, name = path, environ.get("MODEL_NAME", "").strip()
        file = _file_of_class(folder, name)
    elif not os.path.exists(url):
        file = _file_of_class(folder, name)
    elif path.suffix == ".py" and _is_seldon_class(path, class_name):
        file, name = path, class_name or path.stem
    if file is None:
        return None
    name = name.rpartition(".")[2]
    predictor = {"type": "seldon", "path": str(file.relative_to(folder)), "class_name": name}
    return str(folder), Document(file.name, {"name": plain_name(name), "predictor": predictor})


def looks_old(file: Path, requirements: Path) -> bool:
    """Tell whether a class's imports or requirements are those of Seldon 0.2."""
    source = _read(file)
    is_old = _OLD_IMPORT.search(source) or _OLD_PIN.search(_read(requirements))
    return bool(is_old) and not _NEW_IMPORT.search(source)


def _file_of_class(folder: Path, name: str) -> Path | None:
    """Return the file of `Foo` or `pkg.mod.Foo`. A missing `model.onnx` must not match model.py."""
    *modules, last = parts = name.split(".")
    if not all(map(str.isidentifier, parts)):
        return None
    stem = folder.joinpath(*modules or [last])
    for file in (stem / "__init__.py", stem.with_suffix(".py")):
        if os.path.isfile(file):
            is_class_name = not modules and last[0].isupper()  # its import reports any fault
            return file if is_class_name or last in _defined_names(_parse(file)) else None
    return None


def _is_seldon_class(file: Path, name: str | None) -> bool:
    """Tell whether a class has Seldon's methods, and could not be one of our own predictors."""
    module = _parse(file)
    if name is None and not _defined_names(module).isdisjoint(("PythonPredictor", "*")):
        return False
    classes = {each.name: each for each in module.body if isinstance(each, ast.ClassDef)}
    methods: dict[str, ast.arguments] = {}
    lineage, imported = [name or file.stem], set()
    for each in lineage:
        if (found := classes.pop(each, None)) is None:
            imported.add(each.rpartition(".")[2])
            continue
        lineage += [base for base in map(ast.unparse, found.bases) if base not in lineage]
        for member in found.body:
            if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef):
                methods.setdefault(member.name, member.args)
    if predict := methods.get("predict"):
        takes = [x.arg for x in (*predict.posonlyargs, *predict.args) if x.arg != "self"]
        return len(takes) > 1 and (
            takes[0] not in _CORTEX_ARGUMENTS or takes[1] in _NAMES_ARGUMENTS
        )
    may_predict = "predict_batch" in methods or imported - {"object", "SeldonComponent"}
    return not may_predict and any(map(_HOOK.fullmatch, methods))


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes() if file.is_file() and file.stat().st_size <= _MAX_BYTES else b""
    except OSError:
        return b""


def _parse(file: Path) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(_read(file))
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # the import will report it
        return ast.Module([], [])


def _defined_names(module: ast.Module) -> set[str]:
    names = set()
    for node in ast.walk(module):
        if isinstance(node, ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.ImportFrom):
            names |= {each.asname or each.name for each in node.names}
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return names
