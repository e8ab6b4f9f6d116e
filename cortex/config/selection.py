"""Picks one API out of a configuration file, and checks its keys."""

import hashlib
from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from cortex.config import plugins
from cortex.config.document import Document, KeyPath
from cortex.config.keys import Section, given_keys, keys_of
from cortex.config.spec import SPEC_VERSION, ApiSpec, Autoscaling
from cortex.config.validation import KeyValidator, normal_key, normal_keys
from cortex.lib.errors import SpecError
from cortex.lib.wording import listing, quote, suggest

Keys = dict[str, Any]

_SPLITTERS = ("trafficsplitter", "apisplitter")
_NOT_APIS = ("deployment", *_SPLITTERS)
# A context is a stored spec of several APIs. It gives these keys once, for all of them.
_CONTEXT_KEYS = ("key", "project_key", "metadata_root")


class Selection(Struct, frozen=True):
    """Holds one API as its file wrote it, with what is needed to load it and to report errors."""

    document: Document
    entry: ApiSpec  # not yet resolved: a key that is left out may be None
    environ: Mapping[str, str]
    path: KeyPath = ()  # of the entry in the document
    raw_keys: Keys = {}  # the entry before validation, with the keys that only a cluster acts on
    is_stored_by_cortex: bool = False
    folder: str = ""  # that relative paths count from, on disk or in S3
    older_names: Mapping[str, str] = {}  # for each key that the file gives under an older name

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
    written = entries_of(document)
    path = _choose(document, name)
    keys = normal_keys(written[path])
    if (version := keys.get("spec_version")) not in (None, SPEC_VERSION):
        raise document.error(
            (*path, "spec_version"),
            f"spec_version is {quote(version)}, and this Cortex Serve reads {SPEC_VERSION}; "
            "upgrade it",
        )
    plugins.load(plugins.CHECK_RELEASE)(document, path, keys)

    is_stored = _is_stored_by_cortex(value)
    validator = KeyValidator(document, lenient=is_stored)
    entry = validator.section(ApiSpec, written[path], path)
    if path and is_stored:
        shared = {key: normal_keys(value).get(key) for key in _CONTEXT_KEYS}
        context = validator.section(ApiSpec, shared, ())
        entry = replace(entry, **{key: getattr(context, key) for key in shared})
    ignored = (*validator.ignored_keys, *document.ignored_keys)
    entry = replace(entry, app_name=_app_name(value), ignored_keys=ignored)
    return Selection(document, entry, environ, path, keys, is_stored)


def entries_of(document: Document) -> dict[KeyPath, Any]:
    """Return each entry of a list or a context, or else the whole file, by its place."""
    value = document.value
    if isinstance(value, list):
        return {(index,): each for index, each in enumerate(value)}
    if _is_context(value):
        return {
            ("apis", name): {"name": name} | each if isinstance(each, dict) else each
            for name, each in value["apis"].items()
        }
    return {(): value}


def api_names(document: Document) -> list[str]:
    """Return the names of a file's APIs, as `select_api` takes them."""
    entries = map(normal_keys, entries_of(document).values())
    return [str(keys.get("name", "")) for keys in entries if _kind(keys) not in _NOT_APIS]


def traffic_splitters(document: Document) -> dict[KeyPath, Any]:
    """Return a file's TrafficSplitter entries, by their places."""
    entries = entries_of(document).items()
    return {path: each for path, each in entries if _kind(normal_keys(each)) in _SPLITTERS}


def _choose(document: Document, wanted: str | None) -> KeyPath:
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
    if isinstance(value, list):
        apps = (keys for keys in map(normal_keys, value) if _kind(keys) == "deployment")
        return next((str(keys.get("name")) for keys in apps), None)
    return str(normal_keys(value.get("app")).get("name", "")) if _is_context(value) else None


def _kind(keys: Keys) -> str:
    return normal_key(keys.get("kind"))


# Dashboards and stored classes are filed under an API's id, so the text that is hashed for it must
# never change. A section goes by its class's name without "Spec", or else by this name:
_HASHED_NAMES = {
    "ApiSpec": "Entry",
    "ModelKeys": "Models",
    "NamedModelKeys": "NamedModel",
    "HandlerBlock": "Handled",
}
# These keys are hashed whatever their values. Any other counts only when it is set, so that adding
# a key to the tree changes no id.
_ALWAYS_HASHED = {
    "Entry": "predictor name kind compat tracker limits cors debug endpoint networking "
    "spec_version id key project_key metadata_root",
    "Predictor": "type path model models config env python_path threads_per_process "
    "compute_threads providers missing_values log_level",
    "Models": "path file",
    "Tracker": "model_type key max_classes",
    "Limits": "max_body_size timeout",
    "Networking": "endpoint local_port",
}


def fingerprint(entry: ApiSpec) -> str:
    """Return the id of an API whose file gives none: a hash of its keys as they were written.

    The number of workers, and how many requests they take, do not count.
    """
    entry = replace(
        entry,
        predictor=entry.predictor and replace(entry.predictor, workers=None),
        autoscaling=Autoscaling(threads_per_worker=entry.autoscaling.threads_per_worker),
    )
    return hashlib.sha256(_hashed_text(entry).encode()).hexdigest()[:16]


def _hashed_text(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_hashed_text, value))}]"
    if not isinstance(value, Section):
        return ascii(value)
    section = _HASHED_NAMES.get(name := type(value).__name__, name.removesuffix("Spec"))
    always = _ALWAYS_HASHED.get(section, "").split()
    pairs = []
    for key in (*always, *sorted(given_keys(value).keys() - always)):
        item = getattr(value, keys_of(type(value))[key].attribute)
        pairs.append(f"{'async_' if key == 'async' else key}={_hashed_text(item)}")
    return f"{section}({', '.join(pairs)})"
