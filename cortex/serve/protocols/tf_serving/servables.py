"""Models and versions in TF Serving's terms, for REST and gRPC alike."""

from contextlib import suppress

from msgspec import Struct

from cortex.core.api import Api
from cortex.core.directory import IndexEntry
from cortex.lib.errors import HTTPError, InputError, UnknownModel, WouldBlock
from cortex.lib.wording import quote
from cortex.models.version import LATEST, version_number
from cortex.serve.request import Route

_ONLY = 1  # the number of what has none
_STATES = {"ready": "AVAILABLE", "loading": "LOADING", "unavailable": "END"}


class Status(Struct, frozen=True):
    version: int
    state: str
    error: str


def number_of(version: str | None) -> int:
    return _ONLY if (number := version_number(version or "")) is None else number


def chosen_version(api: Api, route: Route, may_block: bool = True) -> str | None:
    """As the directory knows it. OVMS's clients send 0 for none. Raises HTTPError."""
    name, version, label, directory = route.model or "", route.version, route.label, api.directory
    if not may_block and (label is not None or version_number(version or "") in (0, _ONLY)):
        raise WouldBlock  # the directory may wait for a model's first version
    if label is not None:
        directory.resolve(name, None)
        with suppress(UnknownModel):
            if version_number(label) is None and label.strip().lower() != LATEST:
                return directory.resolve(name, label)
        raise InputError(f"{quote(name)} has no label {quote(label)}")
    if version is None:
        return None
    if (number := version_number(version)) is None:
        raise InputError(f"a version is a whole number, not {quote(version)}")
    if number in (0, _ONLY):
        try:
            directory.resolve(name, str(number))
        except UnknownModel:
            if number == 0:
                return None
            with suppress(UnknownModel):
                if version_number(directory.resolve(name, None) or "") is None:
                    return None
    return str(number)


def statuses(api: Api, route: Route) -> list[Status]:
    """The highest version first."""
    entries, version = api.directory.entries(route.model), chosen_version(api, route)
    found = [_status(api, x) for x in entries if version in (None, x.version)]
    if not found:
        raise UnknownModel(f"no version {version}")
    return found[::-1]


def worded(error: HTTPError, route: Route, is_status: bool) -> HTTPError:
    """As TF Serving has it, since callers match the text."""
    if not isinstance(error, UnknownModel) or route.model is None:
        return error
    name, number = route.model[:200], version_number(route.version or "")
    if is_status:
        wanted = f"version {number}" if number else "any versions"
        return UnknownModel(f"Could not find {wanted} of model {name}")
    wanted = f"Specific({name}, {number})" if number else f"Latest({name})"
    return UnknownModel(f"Servable not found for request: {wanted}")


def _status(api: Api, entry: IndexEntry) -> Status:
    state = _STATES["loading" if entry.state == "ready" and not api.ready else entry.state]
    return Status(number_of(entry.version), state, "" if entry.state == "ready" else entry.reason)
