"""Fetches the project, exports its `.env` and installs what it requires, in Cortex's order."""

import os
from pathlib import Path

from msgspec import Struct

from cortex.config.spec import ApiSpec, CodeSpec, PredictorSpec
from cortex.lib.cpu import limit_threads, usable_cpus
from cortex.lib.log import logger
from cortex.lib.project.dotenv_file import export_dotenv
from cortex.lib.storage.archive import is_archive
from cortex.lib.storage.cache import DownloadCache


class Project(Struct, frozen=True):
    folder: Path
    allow_pickle: bool
    not_installed: tuple[str, ...]  # its dependency files, unless they were acted on


def prepare_process(
    spec: ApiSpec,
    cache: DownloadCache,
    project_dir: Path | None,
    workers: int,
    *,
    install: bool,
    allow_pickle: bool,
) -> tuple[Project | None, int]:
    """All that comes before NumPy is imported. Also gives the number of compute threads."""
    os.environ.update(spec.predictor.env)
    project = prepare_project(
        spec.predictor, cache, project_dir, install=install, allow_pickle=allow_pickle
    )
    for name in ("ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT"):
        os.environ.setdefault(name, "1")  # for user code that imports the runtime itself
    cpus = usable_cpus()
    threads = limit_threads(os.environ, spec.predictor.compute_threads, cpus, workers)
    logger.info("compute threads: %d (usable CPUs: %g)", threads, cpus)
    return project, threads


def export_variables(predictor: PredictorSpec) -> None:
    """For a process that runs no user code, and may need the project's keys to storage."""
    os.environ.update(predictor.env)
    if predictor.code and os.path.isdir(predictor.code.project):
        export_dotenv(Path(predictor.code.project, ".env"), os.environ)


def prepare_project(
    predictor: PredictorSpec,
    cache: DownloadCache,
    project_dir: Path | None,
    *,
    install: bool,
    allow_pickle: bool,
) -> Project | None:
    """None for a model with no code."""
    if (code := predictor.code) is None:
        return None
    if project_dir and _holds_project(project_dir, code, cache):
        logger.info("using the project that is in %s", project_dir)
        folder = project_dir
    else:
        folder = _fetch(code, cache)
        if project_dir and cache.root in folder.parents and _link_into(project_dir, folder, cache):
            folder = project_dir
    export_dotenv(folder / ".env", os.environ)
    files = (code.dependencies.shell, code.dependencies.pip)
    if install:
        from cortex.lib.project.installation import install_dependencies

        install_dependencies(folder, code.dependencies, predictor.type, cache.root)
    not_installed = tuple(name for name in files if not install and (folder / name).is_file())
    return Project(folder, allow_pickle, not_installed)


def _fetch(code: CodeSpec, cache: DownloadCache) -> Path:
    if not is_archive(code.project) or Path(code.project).is_dir():
        return cache.fetch_folder(code.project)
    folder = cache.fetch_archive(code.project)
    # Zipping a folder, and not its content, wraps the project in it.
    wrappers = [child for child in folder.iterdir() if (child / code.path).is_file()]
    return wrappers[0] if len(wrappers) == 1 and not (folder / code.path).exists() else folder


def _holds_project(folder: Path, code: CodeSpec, cache: DownloadCache) -> bool:
    """Put there by Cortex's downloader or a mount, and not by an earlier start of ours."""
    top = folder / code.path.partition("/")[0]
    return (folder / code.path).is_file() and not _is_link_to(top, cache.root)


def _link_into(project_dir: Path, folder: Path, cache: DownloadCache) -> bool:
    """For code that names its files by that path. Other code does without, so this may fail."""
    from filelock import FileLock

    try:
        project_dir.mkdir(parents=True, exist_ok=True)
        with FileLock(cache.root / "project-dir.lock"):  # other workers are doing the same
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
