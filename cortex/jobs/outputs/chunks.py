"""Reads a job's lines of results as columns, a chunk of rows at a time."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from operator import itemgetter
from typing import Any

from msgspec import Struct

from cortex.jobs.outputs.uniform import LineColumns, split_uniform
from cortex.jobs.outputs.values import MAX_SPREAD_LIST, ColumnKey, ValuePath, exact_json, is_spread
from cortex.jobs.state.jobs import Job
from cortex.jobs.state.results import part_name
from cortex.lib.errors import JobError

MAX_RESULT_COLUMNS = 10_000
_CHUNK_ROWS, _CHUNK_BYTES = 1000, 4 * 1024**2
_INDEXES = tuple(map(str, range(MAX_SPREAD_LIST)))
_ABSENT = object()  # stands for a value that a row does not have, which differs from a null
_NO_MEMBERS: dict[str, Any] = {}


class ResultChunk(Struct):
    """Holds some consecutive rows of results, by columns."""

    rows: list[Any]
    columns: dict[ColumnKey, list[Any]]  # the kept ones, and the values that some row here has
    errors: list[str | None]
    size: int  # how many bytes its lines have

    def column(self, key: ColumnKey) -> list[Any]:
        """Return a column's cells, with None where a row has no value."""
        return self.columns.get(key) or [None] * len(self.rows)


class ResultReader:
    """Reads a job's results, with a column for each value inside nested objects.

    Unless the columns are to be `typed`, a number may come as its text.
    """

    def __init__(self, job: Job, batches: int, *, typed: bool) -> None:
        self._job, self._batches, self._typed = job, batches, typed
        self.paths: dict[ValuePath, None] = {}  # those read so far, in the order that they came

    def chunks(self) -> Iterator[ResultChunk]:
        """Yield all rows, in order. Raises JobError or StorageError."""
        parts, lines, size = self._job.parts, [], 0
        for index in range(self._batches):
            if (data := parts.read(part_name(index))) is None:
                raise JobError(f"{parts.url_of(part_name(index))} has been removed")
            lines += data.split(b"\n")[:-1]
            size += len(data)
            if len(lines) >= _CHUNK_ROWS or size >= _CHUNK_BYTES or index == self._batches - 1:
                for at in range(0, len(lines), _CHUNK_ROWS):
                    yield self._chunk(lines[at : at + _CHUNK_ROWS])
                lines, size = [], 0

    def _chunk(self, lines: list[bytes]) -> ResultChunk:
        keep = self._job.options.keep
        rows, columns, errors = split_uniform(lines, keep, typed=self._typed) or self._split(lines)
        self.paths.update((key, None) for key in columns if isinstance(key, tuple))
        self._check_width(len(self.paths))
        return ResultChunk(rows, columns, errors, sum(map(len, lines)))

    def _split(self, texts: list[bytes]) -> LineColumns:
        """Split lines of any shapes into columns."""
        lines, found = list(map(exact_json.decode, texts)), []
        for each in self._flatten([line.get("result", _ABSENT) for line in lines], ()):
            found.append(each)
            self._check_width(len(found))
        columns: dict[ColumnKey, list[Any]] = {
            name: [line[name] for line in lines] for name in self._job.options.keep
        }
        columns.update((path, cells) for _, path, cells in sorted(found, key=itemgetter(0)))
        return [line["row"] for line in lines], columns, [line.get("error") for line in lines]

    def _check_width(self, count: int) -> None:
        if count > MAX_RESULT_COLUMNS:
            raise JobError(
                f"the results have more than {MAX_RESULT_COLUMNS:,} columns; "
                f"they are in {self._job.parts.url}, as JSON lines"
            )

    def _flatten(
        self, values: list[Any], path: ValuePath
    ) -> Iterator[tuple[int, ValuePath, list[Any]]]:
        """Yield each column in these values: the first row that has it, its path and its cells."""
        if not (kinds := set(map(type, values))).isdisjoint((dict, list)):
            objects = values if kinds == {dict} else list(map(self._members, values))
            for key in dict.fromkeys(chain.from_iterable(objects)):
                yield from self._flatten([x.get(key, _ABSENT) for x in objects], (*path, key))
            if all(objects):
                return
            values = [_ABSENT if members else x for x, members in zip(values, objects, strict=True)]
            kinds = set(map(type, values))
        if object not in kinds:
            yield 0, path, values
        elif len(kinds) > 1:
            first = next(at for at, x in enumerate(values) if x is not _ABSENT)
            yield first, path, [None if x is _ABSENT else x for x in values]

    def _members(self, value: Any) -> dict[str, Any]:
        if type(value) is list and is_spread(value, typed=self._typed):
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
