"""The one form to which every kind of predictor is adapted."""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

from cortex.lib.call import Request
from cortex.lib.context import CallContext
from cortex.lib.slots import Slots
from cortex.lib.tensor.signature import Signature


class Hook(Struct, frozen=True):
    """One operation: `read` runs on the caller's thread, and `run` takes its result to a slot."""

    read: Callable[[Request, CallContext], Any]
    run: Callable[[Any], Any]


class Predictor(Struct, frozen=True):
    hooks: Mapping[str, Hook]  # by operation
    slots: Slots | None  # None: no user code, so any thread will do
    model: str | None  # its name in the catalogue
    signature: Signature | None  # the model's
    example: object | None  # a request that works
