"""What a file says of its classes, without running it."""

import ast
import re
import warnings
from pathlib import Path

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
