"""Serves an estimator or a booster: tries it at the load, and gives it a signature from that."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from msgspec import Struct

from cortex.lib.client.files import ModelFiles
from cortex.lib.client.model import refused_input
from cortex.lib.client.settings import RuntimeSettings
from cortex.lib.client.tabular.columns import Columns
from cortex.lib.client.tabular.inputs import Cells, TableInputs
from cortex.lib.client.tabular.model import (
    DATA_ERRORS,
    PREDICTION,
    ROWS,
    UNDECLARED_OUTPUT,
    TableModel,
    cast_output,
    find_nullable,
    first_answer,
    reason_of,
    tensor_type,
)
from cortex.lib.errors import BadRows, InputError
from cortex.lib.log import logger
from cortex.lib.tensor.arrays import ConversionError, inferred_array
from cortex.lib.tensor.results import MapRows
from cortex.lib.tensor.signature import Array, Field, MapType, SequenceType, Signature

# What `predict` gives and, for a classifier that has it, what `predict_proba` gives.
Answer = tuple[Any, Array | None]
Run = Callable[[Columns], Answer]

TOLERANCE = 1e-6  # how far a faster way may be from the library's own, in a probability
_SAMPLE_ROWS = 64


class Fitted(Struct, frozen=True, kw_only=True):
    """Says how to call a fitted object, and what it returns."""

    inputs: TableInputs
    run: Run
    faster: Run | None = None  # takes the place of `run` if it gives the same answers
    classes: Array | None = None  # the labels, if an answer has probabilities
    is_transformer: bool = False
    is_selective: bool = False  # it may refuse a row that has the right types
    batching_obstacle: str | None = None


class FittedModel(TableModel):
    """A model whose outputs are its prediction and perhaps its probabilities.

    Runs on made-up rows show that it can answer, the type of its prediction, and the columns in
    which it takes a missing value. Raises ModelError if it cannot answer.
    """

    result_form = "first"

    def __init__(self, fitted: Fitted, files: ModelFiles, settings: RuntimeSettings) -> None:
        self._inputs = inputs = fitted.inputs
        self._run = fitted.run
        self.batching_obstacle = fitted.batching_obstacle
        self.is_transformer = fitted.is_transformer
        is_known = inputs.is_typed and fitted.batching_obstacle is None
        if not is_known:
            self.input_errors = DATA_ERRORS
        are_valid = is_known and not fitted.is_selective
        self._nullable, answer = set(inputs.columns), None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they would be about rows that no caller has sent
            if found := first_answer(self._try, inputs.examples(), files, are_valid=are_valid):
                example, answer = found
                self.example = {k: x.tolist() for k, x in inputs.feed(example).items()}
                takes_missing = partial(self._takes_missing, example, _has_nan(answer))
                self._nullable = set(find_nullable(takes_missing, self._groups()))
                if fitted.faster:
                    self._use_if_same(fitted.faster, example, files)
        self._first = _first_output(fitted, answer)
        self._classes = _classes_of(fitted, answer)
        outputs = (self._first, *([_probabilities(self._classes)] if self._classes else []))
        signature = Signature(inputs.fields(self._nullable), outputs)
        super().__init__(signature, settings, columns=inputs.names)

    def _predict(self, feed: Mapping[str, Any]) -> list[Any]:
        prediction, probabilities = self._run(self._inputs.read(feed))
        outputs = [cast_output(prediction, self._first)]
        if self._classes:
            outputs.append(MapRows(self._classes, np.asarray(probabilities, np.float64)))
        return outputs

    def _explain(self, feed: Mapping[str, Any], error: Exception) -> InputError:
        reason, problems = reason_of(error), dict[int, str]()
        with suppress(ValueError):  # which names its cell already
            cells = self._inputs.split(feed)
            for at, column in self._inputs.columns.items():
                for row, problem in column.bad_cells(cells[at], at in self._nullable, reason):
                    problems.setdefault(row, f"{self._inputs.label(at)}: {problem}")
        return BadRows(problems) if problems else refused_input(reason)

    def _try(self, cells: Cells, run: Run | None = None) -> Answer:
        return (run or self._run)(self._inputs.read(self._inputs.feed(cells)))

    def _groups(self) -> list[list[int]]:
        """Return the positions of the columns, in groups that take a missing value alike."""
        groups: dict[object, list[int]] = {}
        for at, each in self._inputs.columns.items():
            groups.setdefault(each.route if each.is_number else at, []).append(at)
        return list(groups.values())

    def _takes_missing(self, example: Cells, allows_nan: bool, positions: list[int]) -> bool:
        """Return whether the model answers a row that has gaps in these columns."""
        try:
            answer = self._try(example | {at: [None] for at in positions})
        except Exception:
            return False
        # A transformer may pass a gap on, but a prediction of NaN shows that it was not handled.
        return allows_nan or np.ndim(answer[0]) > 1 or not _has_nan(answer)

    def _use_if_same(self, faster: Run, example: Cells, files: ModelFiles) -> None:
        """Switch to the faster way, if it gives the library's own answers on varied rows."""
        for rows in (self._sample(example), example):
            try:
                expected = self._try(rows)
            except Exception:  # it may take only some numbers, such as positive ones
                continue
            with suppress(Exception):
                if _agree(self._try(rows, faster), expected):
                    self._run = faster
                    return
            break
        logger.info("%s runs as its library has it, as a faster way differs", files.source)

    def _sample(self, example: Cells) -> Cells:
        """Return rows around an example, with known and unknown categories and with gaps."""
        random, sample = np.random.default_rng(0), {}
        for at, column in self._inputs.columns.items():
            (cell,) = example[at]
            choices: list[Any] = [cell]
            if column.categories and not column.parse:
                unseen = ["\N{REPLACEMENT CHARACTER}"] if column.type == "string" else []
                choices = [*column.categories[:_SAMPLE_ROWS], *([] if column.is_closed else unseen)]
            elif column.type == "float64":
                choices = (cell + random.normal(size=16) * max(abs(cell) / 2, 1)).tolist()
            choices += [None] * (at in self._nullable)
            sample[at] = [choices[x] for x in random.integers(len(choices), size=_SAMPLE_ROWS)]
        return sample


def _agree(got: Answer, expected: Answer) -> bool:
    for one, other in zip(got, expected, strict=True):
        one, other = np.asarray(one), np.asarray(other)
        if one.shape != other.shape or one.dtype.kind != other.dtype.kind:
            return False
        if other.dtype.kind != "f":
            if not np.array_equal(one, other):
                return False
        elif not np.allclose(one, other, TOLERANCE / 10, TOLERANCE / 10, equal_nan=True):
            return False
    return True


def _has_nan(answer: Answer) -> bool:
    arrays = (np.asarray(each) for each in answer if each is not None)
    return any(each.dtype.kind == "f" and np.isnan(each).any() for each in arrays)


def _first_output(fitted: Fitted, answer: Answer | None) -> Field:
    """Return the field of the prediction, whose type is that of the labels or of an answer."""
    name = "output" if fitted.is_transformer else PREDICTION
    undeclared = Field(name, UNDECLARED_OUTPUT, required=False)
    value = fitted.classes if answer is None else answer[0]
    is_sparse = hasattr(value, "toarray")
    try:
        kind = "f" if is_sparse else inferred_array(value).dtype.kind
    except ConversionError:
        return undeclared
    if fitted.is_transformer:
        # It may pass on a column of unknown type, which has a number only in the made-up row.
        is_numbers = is_sparse or (kind in "biuf" and fitted.inputs.is_typed)
        return Field(name, tensor_type(np.float64, (ROWS, None))) if is_numbers else undeclared
    if kind in "biu" and fitted.classes is None and fitted.batching_obstacle:
        return undeclared  # Custom code may return 0 for one row, and 0.5 for the next.
    dtype = {"b": bool, "i": np.int64, "u": np.int64, "f": np.float64}.get(kind, object)
    return Field(name, tensor_type(dtype, None))


def _classes_of(fitted: Fitted, answer: Answer | None) -> list[Any] | None:
    """Return the keys of the probabilities. With several labels for a row, they are positions."""
    if fitted.classes is None:
        return None
    shape = (1, len(fitted.classes)) if answer is None else np.asarray(answer[1]).shape
    if len(shape) != 2:
        return None
    return list(fitted.classes.tolist() if shape[1] == len(fitted.classes) else range(shape[1]))


def _probabilities(classes: list[Any]) -> Field:
    label = tensor_type(inferred_array(classes).dtype, None)
    by_class = MapType("map", label, tensor_type(np.float64, None))
    return Field("probabilities", SequenceType(f"seq(map({label.name},float64))", by_class))
