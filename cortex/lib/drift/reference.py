"""Divides each column of a reference into bins, and puts the rows of payloads into them."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from itertools import islice, pairwise
from typing import Any

import numpy as np

from cortex.lib.drift.cells import (
    ABSENT,
    NO_CELL,
    Key,
    column_cells,
    is_list,
    keys_of,
    one_prediction,
    sample,
    words_for_gaps,
)
from cortex.lib.drift.files import Columns
from cortex.lib.drift.report import ColumnProfile
from cortex.lib.table.orients import named_orient
from cortex.lib.tensor.names import match_keys

MAX_CATEGORIES = 20  # that have a bin of their own
_MIN_IN_CATEGORY = 5  # rows, for a bin of its own
_FEW_NUMBERS = 10  # A column with no more different numbers has categories.
_MIN_BINS, _MAX_BINS, _ROWS_IN_A_BIN = 4, 10, 20
_NUMBERS_SHARE = 0.9  # In a column with so many numbers, a text such as "?" is a missing value.
_MAX_LABEL = 40
_NO_BIN = 255
# Once so many rows have had a column, a row that lacks it has a missing value. Until then the
# column may be a label, which callers do not send.
_ROWS_OF_AN_INPUT = 50
_MAX_KEYS, _MAX_KEY = 4000, 200

Cells = dict[str, list[Any]]  # by the name of the reference's column; each has the same length


class ColumnBins:
    """Holds the bins of one column: its quantiles, or its commonest categories."""

    def __init__(
        self, name: str, cells: Sequence[Any], *, is_text: bool = False, is_prediction: bool = False
    ) -> None:
        keys = keys_of(cells)
        # In a column of texts, a word such as "NA" is one more category.
        self._words = words_for_gaps(cells) if str in map(type, keys) else set()
        if self._words:
            keys = keys_of(cells, self._words)
        seen = Counter[Key](key for key in keys if key is not None and key is not NO_CELL)
        numbers = sorted(key for key in keys if type(key) is float)
        self.is_numeric = bool(numbers) and len(numbers) >= _NUMBERS_SHARE * seen.total()
        self._edges: list[float] | None = None
        self._bins: dict[Key, int] = {}
        if self.is_numeric and len(seen) > _FEW_NUMBERS and not is_text:
            self._edges = _edges(numbers)
            labels, singletons = _range_labels(self._edges), 0
        else:
            common = [x for x, n in seen.most_common(MAX_CATEGORIES) if n >= _MIN_IN_CATEGORY]
            common.sort(key=lambda key: (isinstance(key, str), key))
            self._bins = dict.fromkeys(seen, len(common)) | {x: at for at, x in enumerate(common)}
            spelt = dict(zip(keys, cells, strict=True))
            labels = [*(_label(spelt[key]) for key in common), "other"]
            singletons = list(seen.values()).count(1)
        self._unseen, self._missing = len(labels), len(labels) + 1
        *counts, _, missing = map(self._bins_of_keys(keys).count, range(len(labels) + 2))
        self.profile = ColumnProfile(name, labels, counts, missing, singletons, is_prediction)

    def bins_of(self, cells: Sequence[Any]) -> bytes:
        """Return the number of each cell's bin."""
        return self._bins_of_keys(keys_of(cells, self._words))

    def _bins_of_keys(self, keys: Sequence[Key]) -> bytes:
        edges, others = self._edges, {None: self._missing, NO_CELL: _NO_BIN}
        if edges is None:
            return bytes(others.get(x) or self._bins.get(x, self._unseen) for x in keys)
        return bytes(
            bisect_left(edges, x) if type(x) is float else others.get(x, self._missing)
            for x in keys
        )


def _edges(numbers: list[float]) -> list[float]:
    """Return the highest value of each bin but the last, for sorted numbers.

    The first and the last bin are for values beyond the reference's. A value that fills a bin by
    itself gets one, so that a shift of it in either direction shows.
    """
    common = {x for x, n in Counter(numbers).items() if n >= max(len(numbers) / _MAX_BINS, 2)}
    rest = [number for number in numbers if number not in common] or numbers
    count = min(max(len(rest) // _ROWS_IN_A_BIN, _MIN_BINS), _MAX_BINS)
    quantiles = [rest[(len(rest) - 1) * at // count] for at in range(1, count + 1)]
    return sorted({*quantiles, *common, *map(_just_below, {numbers[0], *common})})


def _just_below(number: float) -> float:
    """Return a number that lies between a float32 and the one before it."""
    return float(np.nextafter(number, -np.inf))


def _range_labels(edges: list[float]) -> list[str]:
    shown = [f"{edge + 0.0:.4g}" if abs(edge) > 1e-300 else "0" for edge in edges]
    inner = [high if low == high else f"{low} to {high}" for low, high in pairwise(shown)]
    return [f"below {shown[0]}", *inner, f"above {shown[-1]}"]


def _label(cell: object) -> str:
    text = f"{cell:.6g}" if isinstance(cell, float) else str(cell)
    return text[:_MAX_LABEL].encode(errors="replace").decode()


class Reference:
    """Holds the bins of a reference's columns, and last those of the prediction if it has any."""

    def __init__(self, columns: Columns, texts: Collection[str] = ()) -> None:
        """`texts` names the columns that have categories even if those look like numbers."""
        every = {name: ColumnBins(name, x, is_text=name in texts) for name, x in columns.items()}
        self._inputs = {name: x for name, x in every.items() if any(x.profile.counts)}
        self._names = tuple(columns)
        self._prediction: list[ColumnBins] = []
        self._sent = Counter[str]()  # how many rows have had each column
        self._matches = lru_cache(maxsize=16)(_match)

    @property
    def columns(self) -> list[ColumnProfile]:
        return [each.profile for each in (*self._inputs.values(), *self._prediction)]

    def set_predictions(self, cells: Sequence[Any]) -> None:
        """Add the predictions for the reference's rows."""
        bins = ColumnBins("prediction", list(map(one_prediction, cells)), is_prediction=True)
        self._prediction = [bins] if any(bins.profile.counts) else []

    def names_for(self, width: int) -> list[str]:
        """Return the columns that a row of so many unnamed cells has: all, or all with numbers."""
        numeric = [name for name, each in self._inputs.items() if each.is_numeric]
        return next((list(names) for names in (self._names, numeric) if len(names) == width), [])

    def cells_of(self, payload: Any, most: int) -> Cells:
        """Return the cells in up to `most` rows of a payload. Any thread may call it."""
        if isinstance(payload, Mapping):
            if keys := self._keys_in(payload):
                cells = {name: column_cells(payload[key], most) for name, key in keys.items()}
                count = min(map(len, cells.values()))  # In one record, a list is no column.
                return {name: each for name, each in cells.items() if len(each) == count}
            if named_orient(payload) == "split" and "columns" in payload:
                rows = sample(payload["data"], most)
                return self.cells_of(
                    [dict(zip(payload["columns"], x, strict=False)) for x in rows], most
                )
            # It may wrap the rows, as {"instances": ...} does.
            inner = [x for x in payload.values() if is_list(x) or isinstance(x, Mapping)]
            return self.cells_of(inner[0], most) if len(inner) == 1 else {}
        if not (is_list(payload) and len(payload)):
            return {}
        if isinstance(payload[0], Mapping):
            records = [(x, self._keys_in(x)) for x in sample(payload, most)]
            return {
                name: [x[keys[name]] if name in keys else ABSENT for x, keys in records]
                for name in {name for _, keys in records for name in keys}
            }
        if not is_list(payload[0]):  # It is one row, or else the values of the only column.
            payload = (
                [payload] if self.names_for(len(payload)) else [[x] for x in sample(payload, most)]
            )
        if not (names := self.names_for(len(payload[0]))):
            return {}
        return dict(zip(names, map(list, zip(*sample(payload, most), strict=True)), strict=True))

    def bin_rows(self, requests: Sequence[tuple[Cells, Sequence[Any]]]) -> list[list[bytes]]:
        """Return the rows of each request, given its cells and its predictions."""
        sizes = [max(map(len, cells.values()), default=1) for cells, _ in requests]
        columns = []
        for name, bins in self._inputs.items():
            joined = [
                cell
                for (cells, _), size in zip(requests, sizes, strict=True)
                for cell in cells.get(name) or [ABSENT if cells else NO_CELL] * size
            ]
            self._sent[name] += sum(x is not ABSENT and x is not NO_CELL for x in joined)
            gap = None if self._sent[name] >= _ROWS_OF_AN_INPUT else NO_CELL
            columns.append(bins.bins_of([gap if cell is ABSENT else cell for cell in joined]))
        for bins in self._prediction:
            by_row = map(_one_for_each_row, (predicted for _, predicted in requests), sizes)
            columns.append(bins.bins_of([cell for cells in by_row for cell in cells]))
        rows = map(bytes, zip(*columns, strict=True))
        return [[next(rows) for _ in range(size)] for size in sizes]

    def _keys_in(self, record: Mapping[Any, Any]) -> dict[str, str]:
        keys = (x for x in islice(record, _MAX_KEYS) if isinstance(x, str) and len(x) <= _MAX_KEY)
        return self._matches(self._names, tuple(keys))


def _match(names: Sequence[str], keys: Sequence[str]) -> dict[str, str]:
    """Return the key that holds each column, whichever of the two an exporter has renamed."""
    renamed = {name: key for key, name in match_keys(names, keys).items()}
    return renamed | match_keys(keys, names)


def _one_for_each_row(predicted: Sequence[Any], rows: int) -> Sequence[Any]:
    """Return a prediction for each row. Several values for a single row are its scores."""
    if len(predicted) == rows:
        return predicted
    return [one_prediction(predicted)] if rows == 1 else [NO_CELL] * rows
