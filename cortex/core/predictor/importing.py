"""Imports the user's predictor file, with the project's own modules in reach."""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from cortex.config.predictor_spec import CLASS_NAMES, CodeSpec
from cortex.config.spec import ApiSpec
from cortex.core.dependencies import first_package_folder
from cortex.core.project import Project
from cortex.lib.errors import PICKLE_WARNING, UserCodeError
from cortex.lib.log import advise_on_imports, logger, user_traceback
from cortex.lib.storage.local import translate_os_errors
from cortex.lib.wording import listing, quote, suggest

_LOST_CLASS = re.compile(
    r"attribute '([\w.]+)' on <module '__main__'|'__main__' has no \w+ '(\w+)'"
)


@contextmanager
def user_code(doing: str) -> Iterator[None]:
    """Reports what start-up code of the user's raises, with only its own frames."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise UserCodeError(f"{doing} failed:\n{user_traceback(error)}{_advice(error)}") from None


def _advice(error: BaseException) -> str:
    if isinstance(error, AttributeError) and (match := _LOST_CLASS.search(str(error))):
        return (
            f"\nA pickle refers to {match[1] or match[2]} from the script that wrote it. "
            "Define or import that name in the predictor's file, before the pickle is loaded."
        )
    return ""


def import_predictor(code: CodeSpec, project: Project, api: ApiSpec) -> Mapping[str, Any]:
    """What the file defines."""
    folder = project.folder
    file = folder / code.path
    if not file.is_file() or file.suffix not in (".py", ".pickle"):
        others = [str(path.relative_to(folder)) for path in file.parent.glob("*.py")]
        hint = f"; {suggest(code.path, others)}" if others else ""
        raise UserCodeError(f"{code.project} has no Python file {quote(code.path)}{hint}")
    enter_project(code, project, api)
    if file.suffix == ".pickle":
        return _unpickle(file, code, project)

    # Under its own name if that is free, so that pickles and sibling modules find the same classes.
    name = file.stem
    if not name.isidentifier() or _origin(name) != str(file):
        name = "cortex_predictor"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    _stand_in_for_main(module)
    with user_code(f"importing {code.path}"):
        spec.loader.exec_module(module)
    return vars(module)


def enter_project(code: CodeSpec, project: Project, api: ApiSpec) -> None:
    """Makes the project the working directory, as user code expects, and its modules importable."""
    folder = project.folder
    root = folder / (code.python_path or "")
    # Cortex's variable names a folder whether or not it is there.
    if not root.is_dir() and not os.path.isabs(code.python_path or ""):
        raise UserCodeError(f"{code.project} has no folder {quote(code.python_path)} (python_path)")
    os.chdir(folder)
    home = [] if (folder / code.path).is_dir() else [(folder / code.path).parent]
    _extend_path(list(dict.fromkeys([root, folder, *home])), api.loading.project_before_packages)
    # Python read this variable before `.env` or the spec could set it.
    exported = map(os.path.abspath, filter(None, os.getenv("PYTHONPATH", "").split(os.pathsep)))
    at = first_package_folder(sys.path)
    sys.path[at:at] = [entry for entry in exported if entry not in sys.path]
    advise_on_imports(project.not_installed)


def _unpickle(file: Path, code: CodeSpec, project: Project) -> Mapping[str, Any]:
    """What Cortex's deploy client wrote: a class, or objects by name."""
    if not project.allow_pickle:
        raise UserCodeError(f"{code.path} {PICKLE_WARNING}")
    import dill

    doing = f"loading {code.path} (a pickle needs the version of Python that wrote it)"
    with user_code(doing), file.open("rb") as stream:
        loaded = dill.load(stream)
    if isinstance(loaded, type):
        return dict.fromkeys(CLASS_NAMES.values(), loaded)
    if not isinstance(loaded, Mapping):
        raise UserCodeError(f"{code.path} holds {quote(loaded)}, and not a predictor's class")
    return loaded


def _extend_path(folders: list[Path], before_packages: bool) -> None:
    position = first_package_folder(sys.path) if before_packages else len(sys.path)
    sys.path[position:position] = map(str, folders)
    for file in (*folders[0].glob("*.py"), *folders[0].glob("*/__init__.py")):
        name = file.parent.name if file.parent != folders[0] else file.stem
        if name.isidentifier() and not name.startswith("__") and _origin(name) != str(file):
            logger.warning(
                "`import %s` gives %s, not the project's own; rename yours to import it",
                *(name, _origin(name)),
            )


def _origin(name: str) -> str | None:
    """The file that `import name` gives."""
    spec = sys.modules[name].__spec__ if name in sys.modules else importlib.util.find_spec(name)
    return spec.origin if spec else None


def _stand_in_for_main(module: ModuleType) -> None:
    """A pickle written by a training script looks for its classes in `__main__`."""

    def find(name: str) -> object:
        if name.startswith("__") or name not in vars(module):
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        return vars(module)[name]

    vars(sys.modules["__main__"])["__getattr__"] = find


# Compiles a project's `protobuf_path`, whose one method is what the predictor answers.

METHOD = "Predict"
_SECONDS = 60


def compile_service(project: Path, path: str, cache_dir: Path) -> Any:
    """Its `_pb2` module, which the project's code can then import too. Raises StartError."""
    file = project / path
    if not file.is_file():
        raise UserCodeError(f"the project has no file {quote(path)} (predictor.protobuf_path)")
    if importlib.util.find_spec("grpc_tools") is None:
        raise UserCodeError(
            "predictor.protobuf_path needs a compiler: "
            f"{sys.executable} -m pip install 'cortex-serve[protoc]'"
        )
    with translate_os_errors(cache_dir):
        folder = _compiled(file, project, cache_dir / "protobuf")
    sys.path.append(str(folder))
    with user_code(f"importing what was compiled from {path}"):
        module = importlib.import_module(f"{file.stem.replace('-', '_')}_pb2")
    methods = [x.name for each in module.DESCRIPTOR.services_by_name.values() for x in each.methods]
    if methods != [METHOD]:
        raise UserCodeError(
            f"{path} must have one service with one method, {METHOD}; it has {listing(methods)}"
        )
    return module


def _compiled(file: Path, project: Path, home: Path) -> Path:
    """Named for what is in it, so that workers can share it and a changed file gets another."""
    home.mkdir(parents=True, exist_ok=True)
    fresh = Path(tempfile.mkdtemp(dir=home))
    try:
        names = [file.name]
        for name in names:  # with the project's files that it imports
            for each in _protoc(name, file.parent, project, fresh):
                is_ours = any((root / each).is_file() for root in (file.parent, project))
                names += [each] if is_ours and each not in names else []
        files = sorted(fresh.rglob("*.py"))
        folder = home / hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:32]
        try:
            os.rename(fresh, folder)
        except OSError:
            if not folder.is_dir():
                raise
        return folder
    finally:
        shutil.rmtree(fresh, ignore_errors=True)


def _protoc(name: str, folder: Path, project: Path, into: Path) -> list[str]:
    """Gives the files that it imports."""
    from google.protobuf.descriptor_pb2 import FileDescriptorSet

    outputs = [f"--python_out={into}", f"--grpc_python_out={into}", f"-o{into / 'set'}"]
    roots = [f"-I{root}" for root in dict.fromkeys([folder, project])]
    source = folder / name if (folder / name).is_file() else project / name
    command = [sys.executable, "-m", "grpc_tools.protoc", *roots, *outputs, str(source)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=into, timeout=_SECONDS)
    if done.returncode:
        raise UserCodeError(f"{name} cannot be compiled:\n{done.stderr.strip()}")
    return list(FileDescriptorSet.FromString((into / "set").read_bytes()).file[0].dependency)
