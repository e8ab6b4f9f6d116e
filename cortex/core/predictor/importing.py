"""Imports the user's predictor file, with the project's own modules in reach."""

import importlib.util
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from cortex.config.spec import CLASS_NAMES, ApiSpec, CodeSpec
from cortex.core.predictor.tracebacks import advise_on_imports, user_traceback
from cortex.lib.errors import PICKLE_WARNING, UserCodeError
from cortex.lib.log import logger
from cortex.lib.project.import_path import first_package_folder
from cortex.lib.project.preparation import Project
from cortex.lib.wording import quote, suggest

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
    _extend_path(list(dict.fromkeys([root, folder, *home])), api.dialect.project_before_packages)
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
