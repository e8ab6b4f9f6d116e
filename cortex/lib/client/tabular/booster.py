"""Holds what the models of XGBoost and LightGBM share, from their own files or from a pickle."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

import numpy as np

from cortex.lib.client.files import ModelFiles
from cortex.lib.client.model import Model
from cortex.lib.client.settings import RuntimeSettings
from cortex.lib.client.tabular.columns import Columns, FittedColumn, is_missing
from cortex.lib.client.tabular.fitted import Answer, Fitted, FittedModel
from cortex.lib.client.tabular.inputs import inputs_for
from cortex.lib.tensor.signature import Array

_OPENERS = {  # by the package that an object is from
    "xgboost": "cortex.lib.client.xgboost:open_object",
    "lightgbm": "cortex.lib.client.lightgbm:open_object",
}


class Booster(ABC):
    """A trained booster. It takes a matrix of numbers, in which a category is its code."""

    names: list[str]  # of the columns; empty if they have none
    columns: list[FittedColumn]
    classes: Array | None = None  # a classifier's labels
    is_complete = True  # false if only the object that holds it knows how to answer
    codes: Mapping[int, Mapping[Any, int]]  # each category's, by the position of its column

    def run(self, columns: Columns, is_sparse: bool = False) -> Answer:
        """Answer as the library does. `is_sparse` says that the fit was on a sparse matrix."""
        if self.codes:
            columns = list(columns)
            for at in self.codes:
                columns[at] = self._encode(at, columns[at].tolist())
        return self._answer(columns, is_sparse)

    @abstractmethod
    def _answer(self, columns: Columns, is_sparse: bool) -> Answer:
        """Answer for columns of numbers."""

    def _encode(self, at: int, cells: list[Any]) -> list[Any]:
        if saved_as := self.columns[at].saved_as:
            cells = list(map(saved_as, cells))
        found: list[Any] = list(map(self.codes[at].get, cells))
        if None in found:
            pairs = zip(cells, found, strict=True)
            found = [self._unseen(at, cell) if code is None else code for cell, code in pairs]
        return found

    def _unseen(self, at: int, cell: Any) -> float:
        """Return the number for a cell that is none of its column's categories."""
        column = self.columns[at]
        if column.is_closed and not is_missing(cell):
            raise ValueError("the input has a category that the model has not seen")
        may_be_numbers = not column.categories  # LightGBM does not always say which it is
        return cell if may_be_numbers and isinstance(cell, int | float) else math.nan


def booster_model(booster: Booster, files: ModelFiles, settings: RuntimeSettings) -> Model:
    """Return the model that serves a booster. Raises ModelError."""
    inputs = inputs_for(booster.names, booster.columns)
    fitted = Fitted(inputs=inputs, run=booster.run, classes=booster.classes)
    return FittedModel(fitted, files, settings)


class Boosters:
    """Opens each booster among the parts of a pickled object, once."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._opened: dict[int, Booster] = {}  # by the id of the part

    def of(self, part: Any) -> Booster | None:
        """Return the booster of an object of XGBoost or LightGBM, and None for any other."""
        packages = [each.__module__.partition(".")[0] for each in type(part).__mro__]
        opener = next((_OPENERS[each] for each in packages if each in _OPENERS), None)
        if opener and id(part) not in self._opened:
            self._opened[id(part)] = booster = resolve_name(opener)(part, self.threads)
            booster.is_complete &= packages[0] in _OPENERS  # A subclass may answer otherwise.
        return self._opened.get(id(part))


def two_columns(probabilities: Array) -> Array:
    """Return the probabilities of both classes, given those of the second."""
    both = np.empty((len(probabilities), 2), probabilities.dtype)
    both[:, 0], both[:, 1] = 1 - probabilities, probabilities
    return both
