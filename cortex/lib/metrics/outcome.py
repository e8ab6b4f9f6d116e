"""How one request ended."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

STAGES = ("decode", "queue", "predict", "model", "encode")


class Outcome(Struct, frozen=True):
    status: int
    seconds: float
    tracked: Sequence[Any] = ()
    stages: Sequence[float] = ()  # seconds for each of STAGES, if it reached the predictor
    was_admitted: bool = True
