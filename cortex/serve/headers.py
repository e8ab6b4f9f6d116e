"""A request's headers, as a predictor sees them under any engine."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any


class HeaderMapping(Mapping[str, str]):
    """Read-only, and blind to letter case. Names are listed in lower case."""

    __slots__ = ()

    @abstractmethod
    def get(self, name: str, default: Any = None) -> Any: ...

    def __getitem__(self, name: str) -> str:
        value: str | None = self.get(name)
        if value is None:
            raise KeyError(name)
        return value

    def getlist(self, name: str) -> list[str]:
        """At most one value: a repeated header's are joined with commas."""
        return [self[name]] if name in self else []


class StoredHeaders(HeaderMapping):
    def __init__(self, values: Mapping[str, str]) -> None:
        self._values = values

    def get(self, name: str, default: Any = None) -> Any:
        return self._values.get(name.lower(), default)

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)
