"""Gets the user's project ready before any of it is imported: its files, `.env` and packages."""

import io
import json
import os
import re
from collections.abc import MutableMapping, Sequence
from pathlib import Path

from dotenv.parser import parse_stream
from msgspec import Struct

from cortex.config.options import LoadOptions
from cortex.config.predictor_spec import CodeSpec, PredictorSpec
from cortex.config.server import SERVE_APART
from cortex.config.spec import ApiSpec
from cortex.core.dependencies import install_dependencies
from cortex.lib.errors import SpecError
from cortex.lib.log import logger
from cortex.lib.storage.archive import is_archive
from cortex.lib.storage.cache import DownloadCache
from cortex.lib.storage.local import translate_os_errors
from cortex.lib.storage.locks import locked

MAX_DOTENV_BYTES = 1024**2
MAX_VALUE = 100_000  # Linux starts no program that has a variable of 128 KiB

_NAME = re.compile(r"[A-Za-z_][\w.-]*", re.ASCII)
_REFERENCE = re.compile(r"\\\$|\$(?:([A-Za-z_]\w*)|\{(\w+)(?::-([^{}]*))?\})")


class Project(Struct, frozen=True):
    """Describes a project folder that is ready to be imported from."""

    folder: Path
    allow_pickle: bool
    not_installed: tuple[str, ...]  # the dependency files that it has, without --install


def prepare_project(
    specs: Sequence[ApiSpec], cache: DownloadCache, options: LoadOptions
) -> Project | None:
    """Fetch the APIs' project, export its variables and install its dependencies, in that order.

    Return None if none of them has code.
    """
    for spec in specs:
        os.environ.update(spec.predictor.env)
    if not (codes := [(x.predictor.code, x.predictor.type) for x in specs if x.predictor.code]):
        return None
    code, kind = codes[0]
    folder = _project_folder(code, cache, options.project_dir)
    if len(codes) > 1:
        _require_distinct_modules(folder, [each for each, _ in codes])
    export_dotenv(folder / ".env", os.environ)
    if options.install:
        if any(each.dependencies != code.dependencies for each, _ in codes):
            raise SpecError(
                "predictor.dependencies: the APIs name different files, and a process has one set "
                f"of packages; give all the same, {SERVE_APART}"
            )
        install_dependencies(folder, code.dependencies, kind, cache.root)
        return Project(folder, options.allow_pickle, ())
    files = code.dependencies.shell, code.dependencies.pip
    return Project(folder, options.allow_pickle, tuple(x for x in files if (folder / x).is_file()))


def export_variables(predictor: PredictorSpec) -> None:
    """Export the project's variables alone, for a process that may need its keys to storage."""
    os.environ.update(predictor.env)
    if predictor.code and os.path.isdir(predictor.code.project):
        export_dotenv(Path(predictor.code.project, ".env"), os.environ)


def _require_distinct_modules(folder: Path, codes: Sequence[CodeSpec]) -> None:
    """Raise SpecError if `import NAME` would give one API a module that is meant for another."""
    predictors = {folder / code.path for code in codes}  # each is run from its own file
    meant: dict[str, Path] = {}
    for code in codes:
        roots = (folder / code.path).parent, folder, folder / (code.python_path or "")
        files = (x for root in roots for x in (*root.glob("*.py"), *root.glob("*/__init__.py")))
        modules = {x.parent.name if x.stem == "__init__" else x.stem: x for x in files}
        for name, file in modules.items():
            other = meant.setdefault(name, file)
            if other != file and not {other, file} <= predictors:
                first, second = (os.path.relpath(each, folder) for each in (other, file))
                raise SpecError(
                    f"`import {name}` means {first} to one API and {second} to another, and a "
                    f"process has one module of each name; rename one, {SERVE_APART}"
                )


def _project_folder(code: CodeSpec, cache: DownloadCache, project_dir: Path | None) -> Path:
    """Return the folder to run the project from: `project_dir` if possible, or where it lies."""
    if project_dir and _holds_project(project_dir, code, cache):
        logger.info("using the project that is in %s", project_dir)
        return project_dir
    folder = _fetch(code, cache)
    if project_dir and cache.root in folder.parents and _link_into(project_dir, folder, cache):
        return project_dir
    return folder


def _fetch(code: CodeSpec, cache: DownloadCache) -> Path:
    if not is_archive(code.project) or Path(code.project).is_dir():
        return cache.fetch_folder(code.project)
    folder = cache.fetch_archive(code.project)
    # Zipping a folder, and not its content, wraps the project in it.
    wrappers = [child for child in folder.iterdir() if (child / code.path).is_file()]
    return wrappers[0] if len(wrappers) == 1 and not (folder / code.path).exists() else folder


def _holds_project(folder: Path, code: CodeSpec, cache: DownloadCache) -> bool:
    """Tell whether a folder holds the project itself, and not links from an earlier start."""
    top = folder / code.path.partition("/")[0]
    return (folder / code.path).is_file() and not _is_link_to(top, cache.root)


def _link_into(project_dir: Path, folder: Path, cache: DownloadCache) -> bool:
    """Link the project's files into `project_dir`, for code that names them by that path.

    Other code does without the links, so a failure is only logged.
    """
    try:
        project_dir.mkdir(parents=True, exist_ok=True)
        with locked(cache.root / "project-dir.lock", "the project"):  # as other workers do
            for link in project_dir.iterdir():
                if _is_link_to(link, cache.root) and link.readlink().parent != folder:
                    link.unlink()
            for child in folder.iterdir():
                link = project_dir / child.name
                if child.name != "__pycache__" and not _is_link_to(link, folder):
                    link.symlink_to(child)
    except OSError as error:
        logger.warning("the project stays in %s: %s", folder, error)
        return False
    return True


def _is_link_to(path: Path, folder: Path) -> bool:
    return path.is_symlink() and folder in path.readlink().parents


def export_dotenv(path: Path, environ: MutableMapping[str, str]) -> None:
    """Copy a `.env` file's variables into `environ`, over any that are set already.

    The file is read as a shell would read it, but never run. No value is ever logged.
    """
    if not path.is_file():  # a virtual environment may have the same name
        return
    with translate_os_errors(path), path.open("rb") as file:
        data = file.read(MAX_DOTENV_BYTES + 1)
    if len(data) > MAX_DOTENV_BYTES:
        raise SpecError(f"{path} is over the limit of 1 MiB")
    encoding = json.detect_encoding(data)
    text = data.decode(encoding, "surrogateescape" if encoding.startswith("utf-8") else "replace")
    for line in parse_stream(io.StringIO(text, newline=None)):
        name, value, original = line.key, line.value, line.original.string
        if name is None and not line.error:
            continue
        blank_lines = original[: len(original) - len(original.lstrip())].count("\n")
        place = f"{path}:{line.original.line + blank_lines}"
        if value is not None and not re.match(r"[^=]*=\s*'", original):
            value = _expanded(value, environ)
        if name is None or value is None or not _NAME.fullmatch(name) or "\0" in value:
            logger.warning("%s: passed over, as it is not NAME=value", place)
        elif name.startswith("CORTEX_"):
            logger.warning("%s: passed over, as the prefix CORTEX_ is reserved", place)
        elif len(value) > MAX_VALUE:
            raise SpecError(f"{place}: the value is over {MAX_VALUE:,} characters")
        else:
            if re.search("[\udc80-\udcff]", original):
                logger.warning("%s: the value is not UTF-8, and is set as its bytes", place)
            environ[name] = os.fsdecode(value.encode(errors="surrogateescape"))  # in any locale


def _expanded(value: str, environ: MutableMapping[str, str]) -> str:
    """Expand `$NAME` in a value. An unset name stays as it is: it may be part of a password."""
    length = 0

    def fill(match: re.Match[str]) -> str:
        nonlocal length
        if match[0] == "\\$" or length > MAX_VALUE:
            return "$"
        name, default = match[1] or match[2], match[3]
        text = environ.get(name, match[0]) if default is None else environ.get(name) or default
        length += len(text)
        return text

    return _REFERENCE.sub(fill, value)
