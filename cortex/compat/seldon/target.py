"""What a file says of its classes, without running it."""

import ast
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path

from cortex.config.document import Document
from cortex.config.resolution import plain_name
from cortex.lib.storage import urls

MAX_BYTES = 1024**2

_CORTEX_ARGUMENTS = {"payload", "query_params", "headers", "batch_id", "context"}
_NAMES_ARGUMENTS = {"names", "feature_names", "features_names"}
_HOOK = re.compile(
    r"predict_(raw|rest|grpc)|(transform_(in|out)put|route|aggregate)(_raw|_rest|_grpc)?"
)
_OLD_IMPORT = re.compile(rb"(?m)^\s*(from|import)\s+seldon_core\.microservice\b")
_NEW_IMPORT = re.compile(rb"(?m)^\s*(from|import)\s+seldon_core\.(user_model|flask_utils)\b")
_OLD_PIN = re.compile(rb"(?im)^(\xef\xbb\xbf)?\s*seldon[-_]core\s*[=~]=\s*0\.[12]\b")


def defines(file: Path, name: str) -> bool:
    """As a class, by assignment or by `from ... import`."""
    return name in _bound(_parsed(file))


def is_seldon_class(file: Path, name: str | None) -> bool:
    """Only if Cortex would refuse it. With no name, the class is named after the file."""
    module = _parsed(file)
    if name is None and not _bound(module).isdisjoint(("PythonPredictor", "*")):
        return False
    classes = {each.name: each for each in module.body if isinstance(each, ast.ClassDef)}
    methods: dict[str, ast.arguments] = {}
    pending, foreign = [name or file.stem], set()
    for each in pending:
        if (found := classes.pop(each, None)) is None:
            foreign.add(each.rpartition(".")[2])
            continue
        pending += [base for base in map(ast.unparse, found.bases) if base not in pending]
        for member in found.body:
            if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef):
                methods.setdefault(member.name, member.args)
    if predict := methods.get("predict"):
        takes = [x.arg for x in (*predict.posonlyargs, *predict.args) if x.arg != "self"]
        return len(takes) > 1 and (
            takes[0] not in _CORTEX_ARGUMENTS or takes[1] in _NAMES_ARGUMENTS
        )
    may_inherit = foreign - {"object", "SeldonComponent"}
    return not may_inherit and "predict_batch" not in methods and any(map(_HOOK.fullmatch, methods))


def looks_old(file: Path, requirements: Path) -> bool:
    source = _read(file)
    is_old = _OLD_IMPORT.search(source) or _OLD_PIN.search(_read(requirements))
    return bool(is_old) and not _NEW_IMPORT.search(source)


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes() if file.is_file() and file.stat().st_size <= MAX_BYTES else b""
    except OSError:
        return b""


def _parsed(file: Path) -> ast.Module:
    """A fault in it is for the import to report."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(_read(file))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.Module([], [])


def _bound(module: ast.Module) -> set[str]:
    names = set()
    for node in ast.walk(module):
        if isinstance(node, ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.ImportFrom):
            names |= {each.asname or each.name for each in node.names}
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return names


# Tells a Seldon class from other targets.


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
