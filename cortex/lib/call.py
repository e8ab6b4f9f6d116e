"""The body that goes into a request and the result that comes out, however it has arrived."""

from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import Struct

if TYPE_CHECKING:  # the supervisor imports this module, and must not import NumPy
    from cortex.lib.tensor.json_codec import TensorReader

PREDICT, PREDICT_STREAM = "predict", "predict_stream"
JOB_COMPLETE = "job_complete"
PREDICT_MESSAGE = "predict_message"  # of a predictor with `protobuf_path`


class Body(Protocol):
    """A request's content. It is read only when, and in the form that, the predictor asks.

    One that is just the caller's bytes also has them, as `raw`.
    """

    def payload(self) -> Any:
        """As user code sees it: parsed JSON, text, a form, an array or bytes."""

    def tensors(self, reader: "TensorReader") -> Any:
        """For a model: the same values, as arrays wherever that saves building lists."""


class Timings(Struct):
    """Seconds spent in each stage of one request. `predict` includes `model`."""

    decode: float = 0.0
    queue: float = 0.0
    predict: float = 0.0
    model: float = 0.0
    encode: float = 0.0


class Served(Struct):
    """Filled in before a result is serialised, for a protocol whose reply names the version."""

    version: str | None = None


class RawResponse(Struct, frozen=True):
    """A result that is an HTTP response already. Header names are in lower case."""

    status: int
    headers: list[tuple[str, str]]
    body: bytes | Generator[bytes]  # which may raise HTTPError, and is to be closed


class Native(Struct, frozen=True):
    """A result in the form of the protocol that asked, from a predictor that is written for it."""

    message: Any
    value: Any = None  # for the tracker


class Streamed(Struct, frozen=True):
    """What a generator becomes. `chunks` may raise HTTPError, and is to be closed."""

    chunks: Generator[Any]


class Result(Struct, frozen=True):
    value: Any  # serialised, if the request said how
    version: str | None  # of the model that was used, if one was
    tracked: Sequence[str] | Sequence[float] = ()  # what the tracker read from the value
