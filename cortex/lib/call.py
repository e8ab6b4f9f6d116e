"""What goes into `Api.call` and what comes out, whichever way the request arrived."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from cortex.lib.tensor.json_reader import TensorReader

V = TypeVar("V")

PREDICT = "predict"


class Body(Protocol):
    """A request's content. It is read only when, and in the form that, the predictor asks."""

    def payload(self) -> Any:
        """As user code sees it: parsed JSON, text, a form, an array or bytes."""

    def tensors(self, reader: TensorReader) -> Any:
        """For a model: the same values, as arrays wherever that saves building lists."""


class MultiValues(Mapping[str, V], Generic[V]):
    """A query or a form. `[]` and `get` give the last of a repeated key, and `getlist` all."""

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

    def getlist(self, key: str) -> list[V]:
        return [value for name, value in self._items if name == key]


NO_VALUES: MultiValues[str] = MultiValues()


@dataclass(slots=True)
class Timings:
    """Seconds spent in each stage of one request. `predict` includes `model`."""

    decode: float = 0.0
    queue: float = 0.0
    predict: float = 0.0
    model: float = 0.0
    encode: float = 0.0


# Request and Result are made once per call, where frozen=True would triple their cost.
@dataclass(slots=True)
class Request:
    body: Body
    id: str
    operation: str = PREDICT
    model: str | None = None  # None: the API's only one
    version: str | None = None  # None: the latest
    headers: Mapping[str, str] = field(default_factory=dict)
    query: MultiValues[str] = field(default_factory=MultiValues)
    deadline: float | None = None  # on the clock of time.monotonic
    debug: bool = False
    timings: Timings = field(default_factory=Timings)


@dataclass(slots=True)
class Result:
    value: Any
    version: str | None  # of the model that was used, if one was
    metadata: Mapping[str, object] = field(default_factory=dict)  # for protocols that carry any
