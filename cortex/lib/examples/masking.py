"""Takes secrets out of a captured request, its query and its reply."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from cortex.lib.examples.format import MASKED

MIN_REPEAT = 4  # characters; a shorter value turns up by chance
MAX_SEARCHED = 64 * 1024**2  # the masked values of one line, times the characters left in it
_CREDENTIAL = re.compile(
    r"(?i)(.*[-_.])?(key|sig|auth|authorization|jwt|pwd)"
    r"|.*(apikey|token|secret|password|passwd|signature|credentials?)"
)


def is_credential(parameter: str) -> bool:
    """Says whether a query parameter has a name that credentials usually go by."""
    return _CREDENTIAL.fullmatch(parameter.strip()) is not None


class Masks:
    """Masks the values of the keys that `capture.mask` names, and any repeats of those values."""

    def __init__(self, names: Sequence[str]) -> None:
        self._paths = [name.strip().casefold().split(".") for name in names]
        self._paths += [[".".join(path)] for path in self._paths if len(path) > 1]

    def apply(self, parts: dict[str, Any]) -> dict[str, Any]:
        """Returns a line's `request`, `query` and `response`, masked.

        Raises ValueError if there is too much to search for repeats.
        """
        hidden = [value for key, value in parts.get("query", {}).items() if is_credential(key)]
        if not (hidden or self._paths):
            return parts
        parts = {name: self._by_key(part, [], hidden) for name, part in parts.items()}
        if query := parts.get("query"):
            parts["query"] = {key: MASKED if is_credential(key) else x for key, x in query.items()}
        secrets = {text for text in _texts(hidden, with_keys=False) if len(text) >= MIN_REPEAT}
        rest = "\0".join(_texts(list(parts.values()), with_keys=True)) if secrets else ""
        if len(secrets) * len(rest) > MAX_SEARCHED:
            raise ValueError("too much to search")
        if repeated := [secret for secret in secrets if secret in rest]:
            parts = {name: _without(part, repeated) for name, part in parts.items()}
        if parts.get("query") == MASKED:  # a line's query has to be a map
            del parts["query"]
        return parts

    def _by_key(self, value: Any, above: list[str], hidden: list[Any]) -> Any:
        """Masks a name at any depth, and `a.b` as `b` inside `a`. The values go to `hidden`."""
        if isinstance(value, list):
            return [
                self._by_key(x, above, hidden) if isinstance(x, dict | list) else x for x in value
            ]
        if not isinstance(value, dict):
            return value
        masked: dict[str, Any] = {}
        for key, item in value.items():
            path = [*above, key.strip().casefold()]
            if any(path[-len(mask) :] == mask for mask in self._paths):
                hidden.append(item)
                masked[key] = MASKED
            else:
                masked[key] = self._by_key(item, path, hidden)
        return masked


def _texts(value: Any, *, with_keys: bool) -> Iterator[str]:
    """Yields each text and number in a JSON value, as it is compared."""
    if isinstance(value, dict):
        value = [*(value if with_keys else ()), *value.values()]
    if isinstance(value, list):
        for item in value:
            yield from _texts(item, with_keys=with_keys)
    elif type(value) in (str, int, float):
        yield _text(value)


def _text(value: object) -> str:
    return value.strip().casefold() if isinstance(value, str) else str(value).removesuffix(".0")


def _without(value: Any, secrets: list[str]) -> Any:
    """Masks each text that holds a secret, each number that is one, and each map keyed by one."""
    if isinstance(value, list):
        return [_without(item, secrets) for item in value]
    if isinstance(value, dict):
        if any(_text(key) in secrets for key in value):
            return MASKED
        return {key: _without(item, secrets) for key, item in value.items()}
    text = _text(value)
    is_repeat = any(x in text for x in secrets) if isinstance(value, str) else text in secrets
    return MASKED if is_repeat else value
