"""What goes into `Api.call` and what comes out, whichever way the request arrived."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, Protocol, TypeVar

from msgspec import Struct, field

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

    def get(self, key: str, default: Any = None) -> Any:
        return self._last.get(key, default)  # Mapping's own would raise and catch

    def getlist(self, key: str) -> list[V]:
        return [value for name, value in self._items if name == key]


NO_VALUES: MultiValues[str] = MultiValues()


class Timings(Struct):
    """Seconds spent in each stage of one request. `predict` includes `model`."""

    decode: float = 0.0
    queue: float = 0.0
    predict: float = 0.0
    model: float = 0.0
    encode: float = 0.0


class Request(Struct, frozen=True):
    body: Body
    id: str
    operation: str = PREDICT
    model: str | None = None  # None: the API's only one
    version: str | None = None  # None: the latest
    headers: Mapping[str, str] = {}
    query: MultiValues[str] = NO_VALUES
    deadline: float | None = None  # on the clock of time.monotonic
    debug: bool = False
    timings: Timings = field(default_factory=Timings)


class Result(Struct, frozen=True):
    value: Any
    version: str | None  # of the model that was used, if one was
    metadata: Mapping[str, object] = {}  # for protocols that carry any
