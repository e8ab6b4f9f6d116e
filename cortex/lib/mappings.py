"""Provides the read-only mappings that hold a request's headers, query and form."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

V = TypeVar("V")


class MultiValues(Mapping[str, V]):
    """Holds a query or a form, whose keys may repeat. `[]` and `get` give the last value."""

    def __init__(self, items: Iterable[tuple[str, V]] = ()) -> None:
        self._items = list(items)
        self._last = dict(self._items)

    def __getitem__(self, key: str) -> V:
        return self._last[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._last)

    def __len__(self) -> int:
        return len(self._last)

    def __repr__(self) -> str:
        return f"MultiValues({self._items!r})"

    def get(self, key: str, default: Any = None) -> Any:
        return self._last.get(key, default)  # Mapping's own would raise and catch

    def getlist(self, key: str) -> list[V]:
        """Return every value of a key."""
        return [value for name, value in self._items if name == key]

    def multi_items(self) -> list[tuple[str, V]]:
        """Return every pair, in order."""
        return list(self._items)

    def repeated_key(self) -> str | None:
        """Return the first key that has several values, if any has."""
        counts = Counter(key for key, _ in self._items)
        return next((key for key, count in counts.items() if count > 1), None)


NO_VALUES: MultiValues[str] = MultiValues()


class Headers(Mapping[str, str]):
    """Shows headers to a predictor, by names in any letter case. It lists them in lower case."""

    __slots__ = ("_values",)

    def __init__(self, values: Mapping[str, str]) -> None:
        self._values = values

    def __getitem__(self, name: str) -> str:
        """Return a header. As in WSGI, "x_name" also finds "X-Name"."""
        key = name.lower()
        if key not in self._values and (key := key.replace("_", "-")) not in self._values:
            raise KeyError(name)
        return self._values[key]

    def getlist(self, name: str) -> list[str]:
        """Return at most one value, as a repeated header's are joined with commas."""
        return [self[name]] if name in self else []

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)
