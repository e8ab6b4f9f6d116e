"""Matches a caller's keys to a model's input names."""

import re
from collections.abc import Collection, Iterable

from cortex.lib.tensor.arrays import Misfit
from cortex.lib.wording import quote

# skl2onnx and onnxmltools replace these characters with "_", and put "_" before a first digit.
_REPLACED = (re.compile(r"[^\w+]"), re.compile(r"[^0-9a-zA-Z]"))


def _spellings(key: str) -> set[str]:
    forms = {pattern.sub("_", each) for each in (key, key.strip()) for pattern in _REPLACED}
    forms |= {"_" + form for form in forms if form[:1].isdigit()}
    return {form.casefold() for form in (key, *forms)}


def match_keys(keys: Iterable[object], names: Collection[str]) -> dict[str, str]:
    """For each name with a key: itself, or else the one key that an exporter would turn into it."""
    given = [key for key in keys if isinstance(key, str)]
    matches = {key: key for key in given if key in names}
    wanted: dict[str, list[str]] = {}
    for name in names:
        if name not in matches:
            wanted.setdefault(name.casefold(), []).append(name)
    for key in given if wanted else ():
        if key in names:
            continue
        found = [name for form in _spellings(key) for name in wanted.get(form, ())]
        if len(found) > 1:
            raise Misfit(f"the key {quote(key)} could be several inputs; use their exact names")
        for name in found:
            if matches.setdefault(name, key) != key:
                both = f"{quote(matches[name])} and {quote(key)}"
                raise Misfit(f"both {both} could be the input {quote(name)}; send one")
    return matches
