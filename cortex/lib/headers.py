"""A request's headers, as a predictor sees them."""

from collections.abc import Iterator, Mapping


class Headers(Mapping[str, str]):
    """A read-only view that ignores letter case. Names are listed in lower case."""

    __slots__ = ("_values",)

    def __init__(self, values: Mapping[str, str]) -> None:
        self._values = values

    def __getitem__(self, name: str) -> str:
        """As in WSGI, "x_name" also finds the header "X-Name"."""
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
