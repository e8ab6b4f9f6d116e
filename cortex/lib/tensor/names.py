"""Matches the names that a caller gives its columns to the names of a model's inputs."""

import re
from collections.abc import Collection, Iterable

from cortex.lib.errors import InputError
from cortex.lib.tensor.arrays import ConversionError
from cortex.lib.wording import quote

# skl2onnx and onnxmltools replace these characters with "_", and put "_" before a first digit.
# LightGBM replaces only spaces.
_REPLACED_CHARACTERS = (re.compile(r"[^\w+]"), re.compile(r"[^0-9a-zA-Z]"), re.compile(" "))


def match_keys(keys: Iterable[object], names: Collection[str]) -> dict[str, str]:
    """Return the caller's key for each input name that has one. Raises ConversionError.

    A key matches its own name, or else the name into which an exporter would turn it.
    """
    given = [key for key in keys if isinstance(key, str)]
    matches = {key: key for key in given if key in names}
    wanted: dict[str, list[str]] = {}
    for name in names:
        if name not in matches:
            wanted.setdefault(name.casefold(), []).append(name)
    if not wanted:
        return matches
    for key in given:
        if key in names:
            continue
        found = [name for form in _spellings(key) for name in wanted.get(form, ())]
        if len(found) > 1:
            raise ConversionError(
                f"the key {quote(key)} could be several inputs; use their exact names"
            )
        for name in found:
            if matches.setdefault(name, key) != key:
                both = f"{quote(matches[name])} and {quote(key)}"
                raise ConversionError(f"both {both} could be the input {quote(name)}; send one")
    return matches


def match_request_keys(keys: Iterable[object], names: Collection[str]) -> dict[str, str]:
    """Return the caller's key for each input name that has one. Raises InputError."""
    try:
        return match_keys(keys, names)
    except ConversionError as error:
        raise InputError(error.problem) from None


def _spellings(key: str) -> set[str]:
    forms = {
        pattern.sub("_", each) for each in (key, key.strip()) for pattern in _REPLACED_CHARACTERS
    }
    forms |= {"_" + form for form in forms if form[:1].isdigit()}
    return {form.casefold() for form in (key, *forms)}
