"""Picks one API out of a configuration file, and checks its keys.

A file holds one API, or several as a list under `apis`. One that was written for Cortex is a bare
list of entries, or a context: a spec that a cluster stored, with its APIs by name under `apis`.
"""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from cortex.config import plugins
from cortex.config.spec import SPEC_VERSION, ApiSpec
from cortex.config.validation import KeyValidator, normal_key, normal_keys
from cortex.lib.document import Document, KeyPath
from cortex.lib.errors import SpecError
from cortex.lib.wording import listing, quote, suggest

Keys = dict[str, Any]

_SPLITTERS = ("trafficsplitter", "apisplitter")
_NOT_APIS = ("deployment", *_SPLITTERS)
# A context gives these keys once, for all of its APIs.
_CONTEXT_KEYS = ("key", "project_key", "metadata_root")


class Selection(Struct, frozen=True):
    """Holds one API as its file wrote it, with what is needed to load it and to report errors."""

    document: Document
    entry: ApiSpec  # not yet resolved: a key that is left out may be None
    environ: Mapping[str, str]
    path: KeyPath = ()  # where the entry is in the document
    raw_keys: Keys = {}  # the entry before validation, with the keys that only a cluster acts on
    is_stored_by_cortex: bool = False
    folder: str = ""  # relative paths count from here; it is on disk or in S3
    older_names: Mapping[str, str] = {}  # from today's dotted key to the one that the file uses

    @property
    def is_written_for_cortex(self) -> bool:
        return self.is_stored_by_cortex or isinstance(self.document.value, list)

    def other_apis(self) -> list[Keys]:
        """Return the keys of the file's other entries, as they were written."""
        entries = entries_of(self.document).items()
        return [normal_keys(each) for path, each in entries if path != self.path]

    def error(self, key: str, problem: str) -> SpecError:
        """Return an error that names the file, the line and the dotted key as the file has it."""
        key = self.older_names.get(key, key)
        return self.document.error((*self.path, *key.split(".")), f"{key}: {problem}")


def select_api(document: Document, name: str | None, environ: Mapping[str, str]) -> Selection:
    """Validate the API with that name or id, or the file's only API. Raises SpecError."""
    value = document.value
    if not isinstance(value, dict | list) or not value:
        got = quote(value) if value else "nothing"
        raise document.error((), f'expected keys such as "name" and "predictor", got {got}')
    if lists_apis(value):
        _check_list(document)
    path = _find_api(document, name)
    written = entries_of(document)[path]
    keys = normal_keys(written)
    if (version := keys.get("spec_version")) not in (None, SPEC_VERSION):
        raise document.error(
            (*path, "spec_version"),
            f"spec_version is {quote(version)}, and this Cortex Serve reads {SPEC_VERSION}; "
            "upgrade it",
        )
    plugins.load(plugins.CHECK_RELEASE)(document, path, keys)

    is_stored = _is_stored_by_cortex(value)
    validator = KeyValidator(document, lenient=is_stored)
    entry = validator.section(ApiSpec, written, path)
    if path and is_stored:  # the file is a context
        shared = {key: normal_keys(value).get(key) for key in _CONTEXT_KEYS}
        context = validator.section(ApiSpec, shared, ())
        entry = replace(entry, **{key: getattr(context, key) for key in shared})
    ignored = (*validator.ignored_keys, *document.ignored_keys)
    entry = replace(entry, app_name=_app_name(value), ignored_keys=ignored)
    return Selection(document, entry, environ, path, keys, is_stored)


def entries_of(document: Document) -> dict[KeyPath, Any]:
    """Return each entry of a list or a context, or else the whole file, by its path."""
    value = document.value
    if isinstance(value, list):
        return {(index,): each for index, each in enumerate(value)}
    if _is_context(value):
        return {
            ("apis", name): {"name": name} | each if isinstance(each, dict) else each
            for name, each in value["apis"].items()
        }
    if lists_apis(value) and isinstance(listed := normal_keys(value)["apis"], list):
        return {("apis", index): each for index, each in enumerate(listed)}
    return {(): value}


def lists_apis(value: Any) -> bool:
    """Tell whether a file's content is in our own form for several APIs."""
    keys = normal_keys(value)
    return "apis" in keys and _kind(keys) not in _SPLITTERS and not _is_stored_by_cortex(value)


def api_names(document: Document) -> list[str]:
    """Return the names of a file's APIs, as `select_api` takes them."""
    entries = map(normal_keys, entries_of(document).values())
    return [str(keys.get("name", "")) for keys in entries if _kind(keys) not in _NOT_APIS]


def traffic_splitters(document: Document) -> dict[KeyPath, Any]:
    """Return a file's TrafficSplitter entries, by their paths."""
    entries = entries_of(document).items()
    return {path: each for path, each in entries if _kind(normal_keys(each)) in _SPLITTERS}


def _check_list(document: Document) -> None:
    """Raise SpecError unless the file has only `apis`, and that is a list of named entries."""
    keys = normal_keys(document.value)
    if not isinstance(listed := keys.pop("apis"), list):
        problem = f'expected a list of APIs, each starting with "- name:", got {quote(listed)}'
        raise document.error(("apis",), f"apis: {problem}")
    if keys:
        key = next(iter(keys))
        raise document.error((key,), f'{quote(key)} cannot stand beside "apis"; put it in an API')
    for path, entry in entries_of(document).items():
        if normal_keys(entry).get("name") is None:
            problem = f'each API needs keys such as "name" and "predictor", got {quote(entry)}'
            raise document.error(path, f"apis: {problem}")


def _find_api(document: Document, wanted: str | None) -> KeyPath:
    """Return the path of the API whose name or id is `wanted`, or of the only API."""
    by_name: dict[str, KeyPath] = {}
    by_id: dict[str, KeyPath] = {}
    for path, entry in entries_of(document).items():
        if _kind(keys := normal_keys(entry)) in _NOT_APIS:
            continue
        if (name := str(keys.get("name", ""))) in by_name:
            raise document.error(path, f"two APIs are named {quote(name)}")
        by_name[name] = path
        if "id" in keys:
            by_id[str(keys["id"])] = path
    if not by_name:
        raise document.error((), 'holds no API; add an entry with a "predictor"')
    if wanted is None:
        if len(by_name) > 1:
            problem = f"holds the APIs {listing(by_name)}; choose one with --api NAME"
            raise document.error((), problem)
        return next(iter(by_name.values()))
    if (chosen := (by_id | by_name).get(wanted)) is None:
        raise document.error((), f"has no API named {quote(wanted)}; {suggest(wanted, by_name)}")
    return chosen


def _is_stored_by_cortex(value: Any) -> bool:
    top = normal_keys(value)
    return "spec_version" not in top and {"id", "project_key"} <= top.keys()


def _is_context(value: Any) -> bool:
    return _is_stored_by_cortex(value) and isinstance(value.get("apis"), dict)


def _app_name(value: Any) -> str | None:
    """Return the name of the app (or deployment) that early releases grouped APIs in."""
    if isinstance(value, list):
        apps = (keys for keys in map(normal_keys, value) if _kind(keys) == "deployment")
        return next((str(keys.get("name")) for keys in apps), None)
    return str(normal_keys(value.get("app")).get("name", "")) if _is_context(value) else None


def _kind(keys: Keys) -> str:
    return normal_key(keys.get("kind"))
