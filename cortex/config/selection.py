"""The id of an API whose spec gives none.

Dashboards and stored classes are filed under it, so it must outlast additions to the schema.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from cortex.compat.cortex import releases as release
from cortex.compat.cortex.releases import OWN, Dialect
from cortex.config import schema
from cortex.config.document import Document, KeyPath
from cortex.config.validation import Validator, normal_key, normal_keys
from cortex.lib.errors import SpecError
from cortex.lib.wording import listing, quote, suggest

# These count whatever their values. Any other key counts only when it is set.
_ALWAYS: dict[type[schema.Section], str] = {
    schema.Entry: "predictor name kind compat tracker limits cors debug endpoint networking "
    "spec_version id key project_key metadata_root",
    schema.Predictor: "type path model models config env python_path threads_per_process "
    "compute_threads providers missing_values log_level",
    schema.Models: "path file",
    schema.Tracker: "model_type key max_classes",
    schema.Limits: "max_body_size timeout",
    schema.Networking: "endpoint local_port",
}


def fingerprint(entry: schema.Entry) -> str:
    """How many workers there are, and how much they take on, does not count."""
    entry = replace(
        entry,
        predictor=entry.predictor and replace(entry.predictor, processes_per_replica=None),
        autoscaling=schema.Autoscaling(threads_per_worker=entry.autoscaling.threads_per_worker),
    )
    return hashlib.sha256(_text(entry).encode()).hexdigest()[:16]


def _text(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_text, value))}]"
    if not isinstance(value, schema.Section):
        return ascii(value)
    names = _ALWAYS.get(type(value), "").split()
    names += sorted(set(schema.keys_set(value)) - set(names))
    return f"{type(value).__name__}({', '.join(f'{n}={_text(getattr(value, n))}' for n in names)})"


# Picks one API out of a document, and the dialect that it is written in.

Keys = dict[str, Any]

_SPLITTERS = ("trafficsplitter", "apisplitter")
_NOT_APIS = ("deployment", *_SPLITTERS)


class Selection(Struct, frozen=True):
    document: Document
    entry: schema.Entry
    path: KeyPath
    dialect: Dialect
    app_name: str | None
    ignored_keys: tuple[str, ...]
    given: Keys = {}  # the entry before it was validated, with the keys that no server acts on
    is_stored_by_cortex: bool = False
    spelt: Mapping[str, str] = {}  # keys that the file has under an older name

    def error(self, key: str, problem: str) -> SpecError:
        key = self.spelt.get(key, key)
        return self.document.error((*self.path, *key.split(".")), f"{key}: {problem}")


def select_api(document: Document, name: str | None, environ: Mapping[str, str]) -> Selection:
    value = document.value
    if not isinstance(value, dict | list) or not value:
        got = quote(value) if value else "nothing"
        raise document.error((), f'expected keys such as "name" and "predictor", got {got}')

    top, stored_by_cortex = normal_keys(value), _is_stored_by_cortex(value)
    given, app_name = _entries(value)
    entries = {path: normal_keys(each) for path, each in given.items()}
    path = _choose(document, entries, name)
    keys = entries[path]
    _check_generation(document, path, keys)

    if "compat" in keys:
        dialect = _named_dialect(document, (*path, "compat"), keys["compat"])
    elif path or stored_by_cortex:
        dialect = (
            release.stated_dialect(environ.get("CORTEX_VERSION"))
            or release.recorded_dialect(top)
            or release.inferred_dialect(list(entries.values()), app_name is not None)
        )
    else:
        dialect = OWN

    validator = Validator(document, lenient=stored_by_cortex)
    entry = validator.section(schema.Entry, given[path], path)
    if path and stored_by_cortex:  # a context says once, for all of its APIs, where things are
        shared = {key: top.get(key) for key in ("key", "project_key", "metadata_root")}
        context = validator.section(schema.Entry, shared, ())
        entry = replace(entry, **{key: getattr(context, key) for key in shared})
    ignored = tuple(validator.ignored_keys)
    return Selection(document, entry, path, dialect, app_name, ignored, keys, stored_by_cortex)


def api_names(document: Document) -> list[str]:
    """As `select_api` takes them."""
    entries = map(normal_keys, _entries(document.value)[0].values())
    return [str(keys.get("name", "")) for keys in entries if _kind(keys) not in _NOT_APIS]


def traffic_splitters(document: Document) -> dict[KeyPath, Any]:
    entries = _entries(document.value)[0].items()
    return {path: each for path, each in entries if _kind(normal_keys(each)) in _SPLITTERS}


def _is_stored_by_cortex(value: Any) -> bool:
    top = normal_keys(value)
    return "spec_version" not in top and {"id", "project_key"} <= top.keys()


def _entries(value: Any) -> tuple[dict[KeyPath, Any], str | None]:
    """Each entry by its place, and the name of the app that they make up."""
    if isinstance(value, list):
        apps = (keys for keys in map(normal_keys, value) if _kind(keys) == "deployment")
        app = next((str(keys.get("name")) for keys in apps), None)
        return {(index,): each for index, each in enumerate(value)}, app
    if _is_stored_by_cortex(value) and isinstance(apis := value.get("apis"), dict):
        return {
            ("apis", name): {"name": name} | each if isinstance(each, dict) else each
            for name, each in apis.items()
        }, str(normal_keys(value.get("app")).get("name", ""))
    return {(): value}, None


def _kind(keys: Keys) -> str:
    return normal_key(keys.get("kind"))


def _choose(document: Document, entries: Mapping[KeyPath, Keys], wanted: str | None) -> KeyPath:
    """By name, or as Cortex's own --api does, by id."""
    apis: dict[str, KeyPath] = {}
    for path, keys in entries.items():
        if _kind(keys) not in _NOT_APIS:
            name = str(keys.get("name", ""))
            if name in apis:
                raise document.error(path, f"two APIs are named {quote(name)}")
            apis[name] = path
    if not apis:
        raise document.error((), 'holds no API; add an entry with a "predictor"')
    if wanted is None:
        if len(apis) > 1:
            raise document.error((), f"holds the APIs {listing(apis)}; choose one with --api NAME")
        return next(iter(apis.values()))
    known = {str(entries[path]["id"]): path for path in apis.values() if "id" in entries[path]}
    if (chosen := (known | apis).get(wanted)) is None:
        raise document.error((), f"has no API named {quote(wanted)}; {suggest(wanted, apis)}")
    return chosen


def _check_generation(document: Document, path: KeyPath, keys: Keys) -> None:
    if (version := keys.get("spec_version")) not in (None, schema.SPEC_VERSION):
        raise document.error(
            (*path, "spec_version"),
            f"spec_version is {quote(version)}, and this Cortex Serve reads {schema.SPEC_VERSION}; "
            "upgrade it",
        )
    for key, advice in (("handler", release.AFTER_0_33), ("pod", release.AFTER_0_35)):
        if key in keys:
            raise document.error((*path, key), advice)


def _named_dialect(document: Document, path: KeyPath, value: object) -> Dialect:
    dialect = release.stated_dialect(document.spelling(path) or value)
    if dialect is None:
        raise document.error(
            path, f'compat: expected a release of Cortex from "0.9" to "0.33", got {quote(value)}'
        )
    return dialect
