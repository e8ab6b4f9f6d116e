"""A call's metadata, as the headers that keys, spans and predictors read."""

from collections.abc import Iterable, Iterator
from typing import Any

from cortex.serve.headers import HeaderMapping


class Metadata(HeaderMapping):
    __slots__ = ("_values",)

    def __init__(self, pairs: Iterable[tuple[str, str | bytes]]) -> None:
        self._values: dict[str, str] = {}
        for name, value in pairs:
            if isinstance(value, str):  # and not of a name that ends in -bin
                before = self._values.get(name)
                self._values[name] = value if before is None else f"{before}, {value}"

    def get(self, name: str, default: Any = None) -> Any:
        return self._values.get(name.lower(), default)

    def by_wsgi_name(self, name: str) -> str | None:
        value = self._values.get(name.lower().replace("_", "-"))
        return value and value.encode(errors="replace").decode("latin-1")

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)
