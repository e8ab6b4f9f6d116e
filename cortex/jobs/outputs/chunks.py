"""Reads a job's lines of results as columns, a chunk of rows at a time."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from operator import itemgetter
from typing import Any

import msgspec
from msgspec import Struct

from cortex.jobs.state.jobs import Job
from cortex.jobs.state.results import part_name
from cortex.lib.errors import JobError

MAX_RESULT_COLUMNS = 10_000
MAX_SPREAD_LIST = 100  # a longer list stays in one cell
_CHUNK_ROWS, _CHUNK_BYTES = 1000, 4 * 1024**2
_INDEXES = tuple(map(str, range(MAX_SPREAD_LIST)))
_ABSENT = object()  # stands for a value that a row does not have, which differs from a null
_NO_MEMBERS: dict[str, Any] = {}

ValuePath = tuple[str, ...]  # the keys and indexes that lead to a value inside a result
ColumnKey = str | ValuePath  # text is the name of a kept column


class Digits(str):
    """Holds a number with a fraction or exponent as it was written. A float could drop digits."""

    __slots__ = ()


_decode_lines = msgspec.json.Decoder(float_hook=Digits).decode_lines
_encode = msgspec.json.Encoder(enc_hook=lambda digits: msgspec.Raw(digits.encode())).encode


class ResultChunk(Struct):
    """Holds some consecutive rows of results, by columns."""

    rows: list[int]
    columns: dict[ColumnKey, list[Any]]  # the kept ones, and the values that some row here has
    errors: list[str | None]
    size: int  # about how many bytes its lines have

    def column(self, key: ColumnKey) -> list[Any]:
        """Return a column's cells, with None where a row has no value."""
        return self.columns.get(key) or [None] * len(self.rows)


class ResultReader:
    """Reads a job's results, with a column for each value inside nested objects.

    A short list for which `spreads` is true gets a column for each item too.
    """

    def __init__(self, job: Job, batches: int, spreads: Callable[[list[Any]], bool]) -> None:
        self._job, self._batches, self._spreads = job, batches, spreads
        self.paths: dict[ValuePath, None] = {}  # those read so far, in the order that they came

    def chunks(self) -> Iterator[ResultChunk]:
        """Yield all rows, in order. Raises JobError or StorageError."""
        parts, lines, size = self._job.parts, [], 0
        for index in range(self._batches):
            if (data := parts.read(part_name(index))) is None:
                raise JobError(f"{parts.url_of(part_name(index))} has been removed")
            lines += _decode_lines(data)
            size += len(data)
            if len(lines) >= _CHUNK_ROWS or size >= _CHUNK_BYTES or index == self._batches - 1:
                for at in range(0, len(lines), _CHUNK_ROWS):
                    yield self._chunk(lines[at : at + _CHUNK_ROWS], size // len(lines))
                lines, size = [], 0

    def _chunk(self, lines: list[dict[str, Any]], line_size: int) -> ResultChunk:
        found, count = [], len(self.paths)
        for each in self._flatten([line.get("result", _ABSENT) for line in lines], ()):
            found.append(each)
            if (count := count + (each[1] not in self.paths)) > MAX_RESULT_COLUMNS:
                raise JobError(
                    f"the results have more than {MAX_RESULT_COLUMNS:,} columns; "
                    f"they are in {self._job.parts.url}, as JSON lines"
                )
        columns: dict[ColumnKey, list[Any]] = {
            name: [line[name] for line in lines] for name in self._job.options.keep
        }
        for _, path, column in sorted(found, key=itemgetter(0)):
            columns[path], self.paths[path] = column, None
        rows, errors = [line["row"] for line in lines], [line.get("error") for line in lines]
        return ResultChunk(rows, columns, errors, line_size * len(lines))

    def _flatten(
        self, values: list[Any], path: ValuePath
    ) -> Iterator[tuple[int, ValuePath, list[Any]]]:
        """Yield each column in these values: the first row that has it, its path and its cells."""
        if not (kinds := set(map(type, values))).isdisjoint((dict, list)):
            objects = values if kinds == {dict} else list(map(self._members, values))
            for key in dict.fromkeys(chain.from_iterable(objects)):
                yield from self._flatten([x.get(key, _ABSENT) for x in objects], (*path, key))
            values = [_ABSENT if members else x for x, members in zip(values, objects, strict=True)]
            kinds = set(map(type, values))
        if object not in kinds:
            yield 0, path, values
        elif len(kinds) > 1:
            first = next(at for at, x in enumerate(values) if x is not _ABSENT)
            yield first, path, [None if x is _ABSENT else x for x in values]

    def _members(self, value: Any) -> dict[str, Any]:
        if type(value) is list and len(value) <= MAX_SPREAD_LIST and self._spreads(value):
            return dict(zip(_INDEXES, value, strict=False))
        return value if type(value) is dict else _NO_MEMBERS


def column_names(
    keep: Iterable[str], paths: Iterable[ValuePath], fold: Callable[[str], str] = str
) -> list[str]:
    """Return a table's header: `row`, the kept columns, the results' values and `error`.

    Nested values are named like `scores.cat` and `p.0`, and a single value is named `result`.
    A name gets `result.` before it if `fold` makes it the same as another.
    """
    names = ["row", *keep]
    taken = {"error", *map(fold, names)}
    for path in paths:
        name = ".".join(path if path and not path[0].isdecimal() else ("result", *path))
        while fold(name) in taken:
            name = f"result.{name}"
        taken.add(fold(name))
        names.append(name)
    return [*names, "error"]


def as_text(values: list[Any]) -> list[Any]:
    """Return the values with JSON in place of each one that is not text or None."""
    if {str, Digits, type(None)}.issuperset(map(type, values)):
        return values
    return [x if x is None or isinstance(x, str) else _encode(x).decode() for x in values]
