"""Whether a model gives requests together what it gives each alone, and gives it sooner."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from time import perf_counter, thread_time
from typing import Any

import numpy as np
from msgspec import Struct

from cortex.lib.batching.rows import Inputs, Outputs, count_rows, join, split
from cortex.lib.model.catalogue import Runnable
from cortex.lib.wording import quote

RTOL, ATOL = 1e-5, 1e-6
_REPEATS = 3  # the least time of so many counts, as other threads take their share
_OWN_SHARE = 0.7


class Mismatch(Exception):
    """A request's answer depends on its neighbours."""


class Trial(Struct, frozen=True):
    count: int
    alone: float  # seconds for all, one after another
    together: float


class _Least:
    """The least that a piece of work has taken."""

    def __init__(self) -> None:
        self.seconds = self.cpu_seconds = math.inf

    @contextmanager
    def timing(self) -> Iterator[None]:
        started, cpu = perf_counter(), thread_time()
        yield
        self.cpu_seconds = min(self.cpu_seconds, thread_time() - cpu)
        self.seconds = min(self.seconds, perf_counter() - started)


def try_out(model: Runnable, samples: Sequence[Inputs]) -> Trial:
    """Raises Mismatch, NotByRow, or whatever the model does."""
    counts = [count_rows(sample) for sample in samples]
    by_rows, together = {count: _Least() for count in counts}, _Least()
    for _ in range(_REPEATS):
        with together.timing():
            parts = split(model.run(join(samples)), counts, model.signature)
        for sample, count, part in zip(samples, counts, parts, strict=True):
            with by_rows[count].timing():
                alone = model.run(sample)
            compare(model, alone, part)
    seconds = sum(by_rows[count].seconds for count in counts)
    cpu_seconds = sum(by_rows[count].cpu_seconds for count in counts)
    # On a busy core the longer run is the likelier to be interrupted. If the work is this
    # thread's own, and not a GPU's or another server's, its processor time is the fairer measure.
    if cpu_seconds >= _OWN_SHARE * seconds:
        return Trial(len(samples), cpu_seconds, together.cpu_seconds)
    return Trial(len(samples), seconds, together.seconds)


def compare(model: Runnable, alone: Outputs, together: Outputs) -> None:
    """Raises Mismatch. It quotes no value, as those are the callers'."""
    for field, one, other in zip(model.signature.outputs, alone, together, strict=True):
        if not agree(one, other):
            raise Mismatch(f"the output {quote(field.name)} differs when requests run together")


def are_same(one: Inputs, other: Inputs) -> bool:
    return all(
        np.array_equal(array, other[name], equal_nan=array.dtype.kind == "f")
        for name, array in one.items()
    )


def altered_copies(sample: Inputs) -> list[Inputs]:
    """Other values that the model is likely to take: whole numbers stay in their range."""
    with np.errstate(all="ignore"):
        copies = [
            {name: np.asarray(change(array), array.dtype) for name, array in sample.items()}
            for change in (_turned, _shrunk, _grown)
        ]
    return [copy for copy in copies if not are_same(copy, sample)]


def _turned(array: Any) -> Any:
    return array * -0.7 if array.dtype.kind in "fc" else np.roll(array, 1)


def _shrunk(array: Any) -> Any:
    if array.dtype.kind == "O":
        return np.frompyfunc(lambda text: text[: len(text) // 2], 1, 1)(array)
    if array.dtype.kind in "iu":
        return np.where(array > 1, array // 2, array)  # a mask stays as it is
    return array * 0.5 + 0.25 if array.dtype.kind in "fc" else ~array


def _grown(array: Any) -> Any:
    if array.dtype.kind in "iu":
        return array ^ 1 if 0 <= array.min(initial=0) <= array.max(initial=0) <= 1 else array
    return array * 2 + 1 if array.dtype.kind in "fc" else array


def agree(alone: Any, together: Any) -> bool:
    if isinstance(alone, Mapping):
        keys = alone.keys()
        return keys == together.keys() and all(agree(alone[x], together[x]) for x in keys)
    if isinstance(alone, list):
        return len(alone) == len(together) and all(map(agree, alone, together))
    one, other = np.asarray(alone), np.asarray(together)
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    if one.dtype.kind not in "fc":
        return bool(np.array_equal(one, other))
    wide = np.result_type(one.dtype, np.float32)  # float16 cannot hold the tolerances
    return bool(np.allclose(other.astype(wide), one.astype(wide), RTOL, ATOL, equal_nan=True))
