"""Loads the spec of a target, which is what a user names: a project, spec, model or class."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from cortex.config import plugins
from cortex.config.document import MAX_BYTES, Document
from cortex.config.resolution import plain_name, resolve
from cortex.config.selection import select_api
from cortex.config.spec import ApiSpec
from cortex.lib.client.files import MLMODEL, SAVED_MODEL
from cortex.lib.client.runtimes import may_hold_a_model, model_suffixes, strip_model_suffix
from cortex.lib.errors import SpecError
from cortex.lib.storage import urls
from cortex.lib.storage.archive import is_archive
from cortex.lib.storage.cache import DownloadCache
from cortex.lib.storage.local import translate_os_errors
from cortex.lib.storage.stores import WRONG_KIND_ERRORS

_PROJECT_FILES = ("cortex.yaml", "cortex.yml")
_SPEC_SUFFIXES = (".yaml", ".yml", ".json", ".msgpack", ".config", ".conf", ".pbtxt")
# These need a predictor, and are told so instead of being misread as a spec.
_OTHER_MODEL_SUFFIXES = (".h5", ".keras", ".pt", ".pth", ".safetensors")
_ENDING = re.compile(r"(?i)\.(py|zip|tgz|tar(\.\w+)?)$")
_CLASS = re.compile(r"(.+\.py)(?::(\w+))?")


class Target(Struct, frozen=True):
    """Holds a target that has been found and parsed. It may have several APIs."""

    document: Document
    folder: str  # that its paths count from
    class_name: str | None
    is_written: bool  # as a cortex.yaml or a stored spec, and not implied by other files

    def spec(self, environ: Mapping[str, str], api: str | None) -> ApiSpec:
        """Return the spec of the API with that name, or of the only API. Raises SpecError."""
        home = self.folder if self.is_written and not urls.is_remote(self.folder) else None
        return resolve(select_api(self.document, api, environ), self.folder, self.class_name, home)


def load_spec(
    target: str, cache: DownloadCache, environ: Mapping[str, str], api: str | None = None
) -> ApiSpec:
    """Find a target, and return the spec of one of its APIs. Raises StartError."""
    return locate(target, cache, environ).spec(environ, api)


def locate(target: str, cache: DownloadCache, environ: Mapping[str, str]) -> Target:
    """Tell what kind of target a path or URL is, and read or imply its spec. Raises StartError."""
    if problem := urls.problem(target):
        raise SpecError(problem)
    url = urls.resolve(os.getcwd(), target)
    if urls.basename(url) in (SAVED_MODEL, MLMODEL):
        url = urls.join(urls.parent(url), "")
    elif os.path.isdir(url) and not project_file(Path(url)):
        url = str(plugins.load(plugins.FIND_MODEL_LIST)(Path(url)) or url)
    class_name, path, folder = None, None, urls.parent(url)

    if match := None if urls.is_remote(url) else _CLASS.fullmatch(url):
        url, class_name = match.groups()
    if found := _written_for_another_server(url, class_name, environ):
        folder, document = found
    elif match:
        document = _implied(target, url, {"path": urls.basename(url)})
    elif (path := _spec_file(url, cache)) is None:
        document = _implied(target, url, {"models": {"path": url}})
    else:
        url = url if urls.is_remote(url) else str(path)
        folder = urls.parent(url)
        model_list = plugins.load(plugins.READ_MODEL_LIST)(_shown(url), path)
        document = model_list or Document.read(_shown(url), path)
    return Target(document, folder, class_name, path is not None and not document.is_model_list)


def _written_for_another_server(
    url: str, class_name: str | None, environ: Mapping[str, str]
) -> tuple[str, Document] | None:
    """Return the project's folder and its implied spec, if the code is for another server."""
    if os.path.isdir(url) and project_file(Path(url)):
        return None
    found = (plugins.load(find)(url, class_name, environ) for find in plugins.FIND_PREDICTORS)
    return next(filter(None, found), None)


def _spec_file(url: str, cache: DownloadCache) -> Path | None:
    """Return the target's spec as a local file, or None if the target is a model."""
    if not urls.is_remote(url) and not os.path.exists(url):
        raise SpecError(f"{url} does not exist; give a project folder, a spec or a model")
    if urls.is_remote(url) and not urls.is_s3(url):  # specs are local or in S3
        return None
    if os.path.isdir(url):
        if (file := project_file(Path(url))) is None:
            _require_a_model(Path(url))
        return file
    if url.lower().endswith((*model_suffixes(), *_OTHER_MODEL_SUFFIXES, "/")) or is_archive(url):
        return None
    try:
        return cache.fetch_file(url, max_size=MAX_BYTES)
    except WRONG_KIND_ERRORS:
        if url.lower().endswith(_SPEC_SUFFIXES):
            raise
        return None


def project_file(folder: Path) -> Path | None:
    """Return a folder's cortex.yaml, in any letter case, if it has one."""
    with translate_os_errors(folder):
        files = {path.name.lower(): path for path in folder.iterdir()}
    return next((files[name] for name in _PROJECT_FILES if name in files), None)


def _require_a_model(folder: Path) -> None:
    with translate_os_errors(folder):
        if may_hold_a_model(folder):
            return
    raise SpecError(
        f"{folder} holds no cortex.yaml and no .onnx file, OpenVINO IR or {SAVED_MODEL}; "
        "give a project folder, a spec or a model, or write a project with `cortex init`"
    )


def _implied(target: str, url: str, predictor: dict[str, object]) -> Document:
    """Return the spec that a model or a class stands for, named after its file or folder."""
    if urls.basename(url).isdecimal():
        url = urls.parent(url)
    name = urls.basename(url)
    stem = _ENDING.sub("", name) if _ENDING.search(name) else strip_model_suffix(name)
    return Document(urls.shown(target), {"name": plain_name(stem), "predictor": predictor})


def _shown(url: str) -> str:
    return url.removeprefix(os.path.join(os.getcwd(), ""))
