"""Picks one API out of a document, and the dialect that it is written in."""

import re
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from cortex.lib.spec import schema
from cortex.lib.spec.dialect import OWN, RELEASES, Dialect
from cortex.lib.spec.document import Document, KeyPath
from cortex.lib.spec.validation import Validator, normal_key
from cortex.lib.wording import listing, quote, suggest

_LATER_KEYS = {"monitoring", "model_path", "networking", "image"}
_EARLIER_KEYS = {"model", "tensorflow", "onnx", "request_handler"}


class Selection(Struct, frozen=True):
    entry: schema.Entry
    path: KeyPath
    dialect: Dialect
    app_name: str | None
    ignored_keys: tuple[str, ...]


def select_api(document: Document, name: str | None, environ: Mapping[str, str]) -> Selection:
    value = document.value
    if not isinstance(value, dict | list) or not value:
        got = quote(value) if value else "nothing"
        raise document.error((), f'expected keys such as "name" and "predictor", got {got}')

    entries = [_keys(each) for each in (value if isinstance(value, list) else [value])]
    app_name = next((str(each.get("name")) for each in entries if _is_deployment(each)), None)
    index = _choose(document, entries, name)
    keys = entries[index]
    path: KeyPath = (index,) if isinstance(value, list) else ()

    version = keys.get("spec_version")
    if version not in (None, schema.SPEC_VERSION):
        raise document.error(
            (*path, "spec_version"),
            f"spec_version is {quote(version)}, and this Cortex Serve reads {schema.SPEC_VERSION}; "
            "upgrade it",
        )
    stored_by_cortex = not path and version is None and {"id", "project_key"} <= keys.keys()

    release = None
    if keys.get("compat") is not None:
        release = document.spelling((*path, "compat")) or str(keys["compat"])
    elif path or stored_by_cortex:
        release = environ.get("CORTEX_VERSION") or _infer_release(entries)
    way_out = 'add "spec_version": 1' if stored_by_cortex else "write it as a mapping, not a list"
    dialect = _dialect(document, (*path, "compat"), release, way_out)

    validator = Validator(document, lenient=stored_by_cortex)
    entry = validator.section(schema.Entry, value[index] if path else value, path)
    return Selection(entry, path, dialect, app_name, tuple(validator.ignored_keys))


def _keys(value: object) -> dict[str, Any]:
    items = value.items() if isinstance(value, dict) else ()
    return {normal_key(key): item for key, item in items if item is not None}


def _is_deployment(entry: Mapping[str, Any]) -> bool:
    return str(entry.get("kind")).lower() == "deployment"


def _choose(document: Document, entries: list[dict[str, Any]], wanted: str | None) -> int:
    apis: dict[str, int] = {}
    for index, entry in enumerate(entries):
        if not _is_deployment(entry):
            name = str(entry.get("name", ""))
            if name in apis:
                raise document.error((index,), f"two APIs are named {quote(name)}")
            apis[name] = index
    if not apis:
        raise document.error((), 'holds no API; add an entry with a "predictor"')
    if wanted in apis:
        return apis[wanted]
    if wanted is not None:
        raise document.error((), f"has no API named {quote(wanted)}; {suggest(wanted, apis)}")
    if len(apis) > 1:
        raise document.error((), f"holds the APIs {listing(apis)}; choose one with --api NAME")
    return next(iter(apis.values()))


def _infer_release(entries: list[dict[str, Any]]) -> str:
    keys = {key for entry in entries for key in (*entry, *_keys(entry.get("predictor")))}
    if any(str(entry.get("kind")).endswith("API") for entry in entries):
        return "0.33"
    if keys & {*_LATER_KEYS, "models"}:
        return "0.18"
    if any(entry.keys() & _EARLIER_KEYS and "predictor" not in entry for entry in entries):
        return "0.11"
    return "0.12" if any(map(_is_deployment, entries)) else "0.13"


def _dialect(document: Document, path: KeyPath, release: str | None, way_out: str) -> Dialect:
    if release is None:
        return OWN
    match = re.fullmatch(r"v?(\d+\.\d+)(\.\d+)?", release.strip())
    if match and match[1] in RELEASES:
        return RELEASES[match[1]]
    raise document.error(
        path,
        f"this reads as a file for Cortex {quote(release)}, and the releases supported are "
        f"{listing(RELEASES)}; name one with compat or, if the spec is not Cortex's, {way_out}",
    )
