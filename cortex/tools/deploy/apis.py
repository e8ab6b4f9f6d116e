"""Reads the APIs in a target for deployment, and finds their models and runtimes."""

import re
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from cortex.config import plugins
from cortex.config.predictor_spec import ModelSpec
from cortex.config.resolution import WORKERS_VARIABLE
from cortex.config.selection import Selection, api_names, select_api
from cortex.config.server import with_called
from cortex.config.spec import ApiSpec
from cortex.config.target import Target
from cortex.lib.client.files import ModelFiles, external_files
from cortex.lib.client.huggingface.repository import Repository, is_repository
from cortex.lib.client.layout import model_suffixes
from cortex.lib.client.runtimes import (
    DEFAULT_RUNTIME,
    RUNTIMES,
    Runtime,
    detect_by_content,
    detect_runtime,
    needs_content,
)
from cortex.lib.errors import ModelError, StorageError
from cortex.lib.log import logger
from cortex.lib.storage import urls
from cortex.lib.storage.archive import is_archive
from cortex.lib.storage.cache import DownloadCache
from cortex.models.discovery import Listing, RevisionFinder, listed_files, search_options
from cortex.models.version import Revision

# The environment variables that describe the API. All others describe this machine.
_API_VARIABLES = ("CORTEX_VERSION", *plugins.API_VARIABLES)


class TargetApi(Struct, frozen=True):
    """Holds one API as it was written, and as a container will resolve it."""

    selection: Selection
    spec: ApiSpec
    is_chosen: bool = True  # if not, it is there only because a chosen API calls it


def read_apis(
    target: Target, only: str | None, environ: Mapping[str, str], given: Mapping[str, str] = {}
) -> list[TargetApi]:
    """Return the API named `only`, or else all of them, and then those that they call.

    Raises SpecError. `environ` is this machine's environment, and `given` are variables that the
    container will have.
    """
    variables = {name: environ[name] for name in _API_VARIABLES if name in environ} | dict(given)
    if workers := given.get("CORTEX_WORKERS"):  # as `cortex serve` passes it on
        variables[WORKERS_VARIABLE] = workers
    names = api_names(target.document)
    wanted: list[str | None] = [only] if only or len(names) < 2 else [*names]
    chosen = [
        TargetApi(select_api(target.document, name, variables), target.spec(variables, name))
        for name in wanted
    ]
    specs = [api.spec for api in chosen]
    return chosen + [
        TargetApi(select_api(target.document, spec.name, variables), spec, is_chosen=False)
        for spec in with_called(target, specs, variables)
        if all(spec is not each for each in specs)
    ]


def model_sources(spec: ApiSpec) -> list[tuple[str, ModelSpec | None]]:
    """Return each model path in a spec with its model, which is None for a folder of models."""
    if (models := spec.predictor.models) is None:
        return []
    named: list[tuple[str, ModelSpec | None]] = [(x.path, x) for x in models.named if x.path]
    return [*named, (models.folder, None)] if models.folder else named


def list_versions(
    spec: ApiSpec, url: str, model: ModelSpec | None, cache: DownloadCache
) -> Listing:
    """Return the versions at a path as a server would find them. Raises StartError."""
    with closing(RevisionFinder(url, model, cache, search_options(spec))) as finder:
        return finder.find()


def runtime_of(spec: ApiSpec, cache: DownloadCache) -> Runtime:
    """Return an API's runtime, without running its code. In doubt, that is the default one."""
    code = spec.predictor.code
    if spec.predictor.type or not (sources := model_sources(spec)):
        return RUNTIMES[spec.predictor.type or "python"]
    if code:
        is_pushed = urls.is_remote(code.project) and is_archive(code.project)
        project = cache.fetch_archive(code.project) if is_pushed else code.project
        with suppress(OSError):
            words = set(re.findall(r"\w+", Path(project, code.path).read_text(errors="replace")))
            by_name = (runtime for runtime in RUNTIMES.values() if not runtime.code_needs_type)
            named = [runtime for runtime in by_name if runtime.predictor_class in words]
            # A file that has a PythonPredictor may mention other classes.
            return max(named, key=lambda runtime: runtime.is_pickle, default=DEFAULT_RUNTIME)
    if DEFAULT_RUNTIME.has_suffix(sources[0][0]):
        return DEFAULT_RUNTIME
    try:
        versions = next(iter(list_versions(spec, *sources[0], cache).values()))
    except StorageError as error:
        text = "%s is taken for %s; if it is not, set predictor.type: %s"
        logger.warning(text, spec.name, DEFAULT_RUNTIME.title, error)
        return DEFAULT_RUNTIME
    return detect_runtime([versions[-1].names]) or DEFAULT_RUNTIME


def runtimes_by_content(spec: ApiSpec, cache: DownloadCache) -> set[Runtime]:
    """Return the runtimes of the versions whose names do not show one. Raises StartError.

    With no code and no type, each version has its own, which `runtime_of` does not look for.
    """
    predictor = spec.predictor
    if predictor.type or predictor.has_code or not predictor.models:
        return set()
    found = {detect_runtime([], predictor.models.file)}
    for url, model in model_sources(spec):
        if predictor.models.file or url.lower().endswith(model_suffixes()):
            continue
        with suppress(StorageError):  # `runtime_of` warns of it.
            for versions in list_versions(spec, url, model, cache).values():
                # A remote version has to be downloaded, so only the newest are read.
                read = versions[-2:] if urls.is_remote(url) else versions
                found.update(_read_runtime(x, cache) for x in read if needs_content(x.names))
    return {runtime for runtime in found if runtime and runtime.is_found_by_content}


def huggingface_extras(spec: ApiSpec, cache: DownloadCache) -> set[str]:
    """Return the extras for the newest version of each Hugging Face model. Raises StartError."""
    extras = set()
    for url, model in model_sources(spec) if search_options(spec).may_be_huggingface else ():
        if url.lower().endswith(model_suffixes()):
            continue
        with suppress(StorageError):  # `runtime_of` warns of it.
            for *_, newest in list_versions(spec, url, model, cache).values():
                if not is_repository(newest.names):
                    continue
                with _files_to_read(newest, cache, needs_copy=newest.artifact.is_archive) as files:
                    extras.add(Repository(files).extra)
    return extras


@contextmanager
def _files_to_read(
    revision: Revision, cache: DownloadCache, *, needs_copy: bool
) -> Iterator[ModelFiles]:
    """Yield a version's files, which are downloaded meanwhile if it `needs_copy`."""
    artifact = revision.artifact
    if not (artifact.folder or needs_copy):
        yield listed_files(artifact, cache)
        return
    copy = None if artifact.folder else cache.fetch(artifact, external_files)
    try:
        folder = copy.folder / revision.prefix if copy else Path(str(artifact.folder))
        yield ModelFiles(revision.names, folder, artifact.url, artifact.url)
    finally:
        if copy:
            copy.release()


def _read_runtime(revision: Revision, cache: DownloadCache) -> Runtime | None:
    try:
        with _files_to_read(revision, cache, needs_copy=True) as files:
            return detect_by_content(files)
    except ModelError:
        return None  # The server will refuse this version, and say why.
