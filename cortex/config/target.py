"""Loads the spec of a target, which is what a user names: a project, spec, model or class."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from difflib import get_close_matches
from itertools import islice
from pathlib import Path

from msgspec import Struct

from cortex.config import plugins
from cortex.config.keys import keys_of
from cortex.config.predictor_spec import PredictorSpec
from cortex.config.resolution import plain_name, resolve
from cortex.config.selection import entries_of, select_api
from cortex.config.spec import ApiSpec
from cortex.config.validation import normal_keys
from cortex.lib.client.files import MLMODEL, SAVED_MODEL, ModelFiles, visible
from cortex.lib.client.formats import CSV, JSON, START_BYTES, Format, format_of, read_format
from cortex.lib.client.layout import may_hold_a_model, model_suffixes, strip_model_suffix
from cortex.lib.client.runtimes import FOREIGN_SUFFIXES, RUNTIMES
from cortex.lib.document import MAX_BYTES, Document
from cortex.lib.errors import SpecError, StorageUnavailable, TooLargeForSpec
from cortex.lib.storage import urls
from cortex.lib.storage.archive import is_archive
from cortex.lib.storage.cache import DownloadCache
from cortex.lib.storage.local import translate_os_errors
from cortex.lib.storage.stores import WRONG_KIND_ERRORS

_PROJECT_FILES = ("cortex.yaml", "cortex.yml")
_SPEC_SUFFIXES = (".yaml", ".yml", ".json", ".msgpack", ".config", ".conf", ".pbtxt")
# No part of an API's name. A pickle's suffix is listed because an archive's may follow it.
_NAME_SUFFIX = re.compile(r"(?i)\.(py|zip|tgz|(tar|joblib|pkl|pickle)(\.\w+)?)$")
_PYTHON_TARGET = re.compile(r"(.+\.py)(?::(\w+))?")


class Target(Struct, frozen=True):
    """Holds a target that has been found and parsed. It may have several APIs."""

    document: Document
    folder: str  # relative paths in the document count from here
    class_name: str | None  # from a target such as app.py:Scorer
    is_written: bool  # there is a cortex.yaml or a stored spec; otherwise `document` is implied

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
    url, class_name = _normal_url(target), None
    if python_file := not urls.is_remote(url) and _PYTHON_TARGET.fullmatch(url):
        url, class_name = python_file.groups()
    if found := _written_for_another_server(url, class_name, environ):
        folder, document = found
        return Target(document, folder, class_name, is_written=False)
    if python_file:
        document = _implied_spec(target, url, {"path": urls.basename(url)})
        return Target(document, urls.parent(url), class_name, is_written=False)
    if (path := _spec_file(url, cache)) is None:
        document = _implied_spec(target, url, {"models": {"path": url}})
        return Target(document, urls.parent(url), None, is_written=False)

    url = url if urls.is_remote(url) else str(path)
    source = url.removeprefix(os.path.join(os.getcwd(), ""))  # shorter, for errors
    model_list = plugins.load(plugins.READ_MODEL_LIST)(source, path)
    document = model_list or _read_spec(source, path)
    return Target(document, urls.parent(url), None, is_written=model_list is None)


def _normal_url(target: str) -> str:
    """Return a target's absolute path or URL.

    A SavedModel's or an MLflow model's main file stands for its folder, and a folder with a list
    of models stands for that list.
    """
    if problem := urls.problem(target):
        raise SpecError(problem)
    url = urls.resolve(os.getcwd(), target)
    if urls.basename(url) in (SAVED_MODEL, MLMODEL):
        return urls.join(urls.parent(url), "")
    if os.path.isdir(url) and not project_file(Path(url)):
        return str(plugins.load(plugins.FIND_MODEL_LIST)(Path(url)) or url)
    return url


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
    # Another library's model counts as one, so that the error says that it needs a predictor.
    if url.lower().endswith((*model_suffixes(), *FOREIGN_SUFFIXES, "/")) or is_archive(url):
        return None
    try:
        path = cache.fetch_file(url, max_size=MAX_BYTES)
    except TooLargeForSpec as error:
        storage = cache.stores.of(url)
        found = format_of(b"".join(storage.read(storage.stat(url), 0, START_BYTES)))
        if _is_model(url, found):
            return None
        advice = found.explain("it") if found else "give a spec, or a model with its own suffix"
        raise TooLargeForSpec(f"{error}; {advice}") from None
    except WRONG_KIND_ERRORS as error:
        # During an outage, a model.json that has served before starts from the cache.
        was_model = isinstance(error, StorageUnavailable) and cache.model_folder(url).exists()
        if url.lower().endswith(_SPEC_SUFFIXES) and not was_model:
            raise
        return None
    return None if _is_model(url, read_format(path)) else path


def _is_model(url: str, found: Format | None) -> bool:
    """Return whether a file holds a model for a runtime that takes files of its name."""
    runtimes = (runtime for runtime in RUNTIMES.values() if runtime.has_suffix(url))
    return found is not None and any(found.suffix in runtime.suffixes for runtime in runtimes)


def _read_spec(source: str, path: Path) -> Document:
    """Parse a spec. If the file is something else, raise a SpecError that says what."""
    found = None if path.suffix.lower() in (".yaml", ".yml") else read_format(path)
    if found in (None, JSON):  # Malformed JSON gets an error with its line.
        document = Document.read(source, path)
        if found is None or _has_keys_of_a_spec(document):
            return document
    elif found is CSV:
        with suppress(SpecError):  # YAML may have commas too.
            if _has_keys_of_a_spec(document := Document.read(source, path)):
                return document
    assert found is not None
    raise SpecError(found.explain(source))


def _has_keys_of_a_spec(document: Document) -> bool:
    """Return whether one of the file's keys is a spec's, or is a misspelling of one."""
    keys = {key for entry in entries_of(document).values() for key in normal_keys(entry)}
    known = [*keys_of(ApiSpec), *keys_of(PredictorSpec)]
    return any(get_close_matches(key[:100], known, cutoff=0.85) for key in islice(keys, 100))


def project_file(folder: Path) -> Path | None:
    """Return a folder's cortex.yaml, in any letter case, if it has one."""
    with translate_os_errors(folder):
        files = {path.name.lower(): path for path in folder.iterdir()}
    return next((files[name] for name in _PROJECT_FILES if name in files), None)


def _require_a_model(folder: Path) -> None:
    with translate_os_errors(folder):
        if may_hold_a_model(folder):
            return
        names = tuple(visible(os.listdir(folder)))
    largest = names and ModelFiles(names, folder, str(folder), str(folder)).explain_largest()
    raise SpecError(
        f"{folder} holds no cortex.yaml and no model; "
        "give a project folder, a spec, a model or a predictor's .py file, or write a project "
        f"with `cortex init`{f'. Its file {largest}' if largest else ''}"
    )


def _implied_spec(target: str, url: str, predictor: dict[str, object]) -> Document:
    """Return the spec that a model or a class stands for, named after its file or folder."""
    if urls.basename(url).isdecimal():  # a version's folder
        url = urls.parent(url)
    name = urls.basename(url)
    if url.startswith("hf://"):
        name = name.partition("@")[0]  # the revision is no part of it
    suffix = _NAME_SUFFIX.search(name)
    stem = name[: suffix.start()] if suffix else strip_model_suffix(name)
    return Document(urls.shown(target), {"name": plain_name(stem), "predictor": predictor})
