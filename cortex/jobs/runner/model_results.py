"""Writes a model's outputs as the lines of a results file, a whole column at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import repeat
from operator import add
from typing import Any

import msgspec
import numpy as np

from cortex.jobs.inputs.columns import Columns
from cortex.jobs.inputs.rows import RowError
from cortex.jobs.runner.process import ResultLines
from cortex.lib.tensor.json_codec import read_json, write_each, write_json
from cortex.lib.tensor.results import MapRows
from cortex.lib.tensor.signature import Array

_encode_lines = msgspec.json.Encoder().encode_lines


class ResultColumns:
    """Gathers the outputs and errors of some rows. A row is known by its index in `positions`."""

    def __init__(self, columns: Columns) -> None:
        self.rows, self.positions = columns.rows, columns.positions
        self.errors: dict[int, RowError] = {}
        self._kept = columns.kept()
        self._runs: list[tuple[Array, bytes]] = []  # the indexes and lines of each

    def add(self, indexes: Array, outputs: Mapping[str, Any]) -> None:
        """Write outputs that have these rows on their first axis. Raises UnwritableResult."""
        results = _objects(tuple(outputs), list(map(_cells, outputs.values())))
        numbers = map(add, repeat(self.rows.header.first), _take(self.positions, indexes))
        starts = [numbers, *(_take(column, indexes) for column in self._kept)]
        lines = _objects(("row", *self.rows.options.keep, "result"), [*starts, results])
        self._runs.append((indexes, _encode_lines(lines)))

    def lines(self) -> ResultLines:
        """Return the lines of all rows, in order."""
        runs = self._runs.copy()
        if failed := list(self.errors):
            positions = [self.positions[index] for index in failed]
            runs.append((np.array(failed), self.rows.lines(positions, [*self.errors.values()])))
        indexes = np.concatenate([indexes for indexes, _ in runs])
        text = b"".join(lines for _, lines in runs)
        if (np.diff(indexes) < 0).any():
            lines = text.split(b"\n")
            text = b"\n".join([*map(lines.__getitem__, np.argsort(indexes).tolist()), b""])
        return ResultLines(text, len(failed))


def _take(column: Sequence[Any], indexes: Array) -> Iterable[Any]:
    """Return the cells at these indexes, which rise."""
    start, stop = int(indexes[0]), int(indexes[-1]) + 1
    return (
        column[start:stop]
        if stop - start == len(indexes)
        else map(column.__getitem__, indexes.tolist())
    )


def _objects(keys: tuple[object, ...], columns: Sequence[Iterable[Any]]) -> Iterator[Any]:
    """Return an object for each row, with its cell of each column."""
    return map(_object_type(keys), *columns)


@lru_cache(maxsize=64)
def _object_type(keys: tuple[object, ...]) -> Callable[..., Any]:
    """Return what makes an object with these keys. A Struct is twice as quick as a dict."""
    names = list(read_json(write_json(dict.fromkeys(keys))))  # as text
    fields = {f"field{at}": name for at, name in enumerate(names)}
    try:
        return msgspec.defstruct("Object", list(fields), rename=fields, gc=False)
    except ValueError:  # a name has a character that JSON escapes
        return lambda *cells: dict(zip(names, cells, strict=True))


def _cells(output: Any) -> Iterable[Any]:
    """Return a value for each row of an output. A row of one element becomes a scalar."""
    if type(output) is MapRows:
        return _objects(tuple(output.keys), output.values.T.tolist())
    if not (isinstance(output, np.ndarray) and output.size):
        return map(msgspec.Raw, write_each(output))
    output = output.reshape(-1) if output.size == len(output) else output
    if output.dtype.kind in "biu" or output.dtype == np.float64:
        return list(output.tolist())
    if output.dtype.kind == "f":
        # It is quicker to write all numbers at once, and then cut the text between the rows.
        between = b"]" * (output.ndim - 1) + b"%b" + b"[" * (output.ndim - 1)
        text = write_json(output)[1:-1].replace(between % b",", between % b"\n")
        return map(msgspec.Raw, text.split(b"\n"))
    if output.dtype.kind in "OU":
        with suppress(TypeError, UnicodeError):
            "".join(texts := output.tolist()).encode()  # all must be valid text
            return list(texts)
    return map(msgspec.Raw, write_each(output))
