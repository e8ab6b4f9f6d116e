"""Runs XGBoost's models, from the .ubj or .json file that it saves or from a pickled object."""

import math
import re
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import xgboost
from msgspec.structs import replace

from cortex.lib.client.files import ModelFiles
from cortex.lib.client.model import Model
from cortex.lib.client.settings import RuntimeSettings
from cortex.lib.client.tabular.booster import Booster, booster_model, two_columns
from cortex.lib.client.tabular.columns import (
    NUMBER,
    Columns,
    FittedColumn,
    category_column,
    is_missing,
    to_float32,
)
from cortex.lib.client.tabular.fitted import Answer
from cortex.lib.client.tabular.model import reason_of
from cortex.lib.client.tabular.xgboost_trees import Trees, read_learner
from cortex.lib.errors import ModelError
from cortex.lib.tensor.signature import Array
from cortex.lib.wording import quote

_CLASSIFIERS = ("binary:logistic", "binary:hinge", "multi:softprob", "multi:softmax")
_SAVED_CATEGORIES = re.compile(rb'cats("\s*:\s*)?\{')  # the key, in UBJSON or JSON
# XGBoost 3.1 to 3.3 damages categories outside ASCII: see `_column`. These find such a version.
_DAMAGING_FILE = re.compile(rb'version("\s*:\s*\[\s*3,\s*[1-3]\b|\[#L\0{7}\x03i\x03i[\x01-\x03])')
_IS_DAMAGING = xgboost.__version__.startswith(("3.1.", "3.2.", "3.3."))
_LOST = "?"  # stands for each character of a category that XGBoost has not saved


def load_booster(path: Path, files: ModelFiles, settings: RuntimeSettings) -> Model:
    """Load the file that `save_model` has written. Raises ModelError."""
    try:
        data = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
        if not data.startswith(b"{"):
            raise ValueError("it is not a model of XGBoost")
        loaded = xgboost.Booster(model_file=bytearray(data))
        wrapper = msgspec.json.decode(loaded.attr("scikit_learn") or "{}")
        kind, may_be_damaged = wrapper.get("_estimator_type"), bool(_DAMAGING_FILE.search(data))
        booster = _XgBoost(loaded, kind, settings.threads, may_be_damaged)
        if not _SAVED_CATEGORIES.search(data):
            booster.name_as_codes()
        return booster_model(booster, files, settings)
    except (ValueError, OSError) as error:
        reason = reason_of(error).rpartition(".cc:")[2].lstrip("0123456789: ")
        raise ModelError(f"{files.source}: {path.name}: {reason}") from None
    except ModelError as error:
        raise ModelError(f"{files.source}: {error}") from None


def open_object(part: Any, threads: int) -> Booster:
    """Return the booster of a Booster or of a scikit-learn wrapper. Raises ModelError."""
    if isinstance(part, xgboost.Booster):
        return _XgBoost(part, None, threads)
    kind = "classifier" if isinstance(part, xgboost.XGBClassifier) else "regressor"
    booster = _XgBoost(part.get_booster(), kind, threads)
    if part.feature_types is None and not booster.has_saved_categories:  # as before XGBoost 3.1
        booster.name_as_codes()
    booster.missing = part.missing
    booster.is_complete = not callable(part.objective)
    return booster


class _XgBoost(Booster):
    """Answers as a Booster does or, given its `kind`, as the scikit-learn wrapper of one does."""

    missing = math.nan

    def __init__(
        self, booster: Any, kind: str | None, threads: int, may_be_damaged: bool = _IS_DAMAGING
    ) -> None:
        self._booster = booster
        booster.set_param({"nthread": threads, "device": "cpu"})
        learner = read_learner(booster)
        names = booster.feature_names or []
        self.names = [] if all(x == str(at) for at, x in enumerate(names)) else names
        self._objective, self._is_linear = learner.objective, learner.kind == "gblinear"
        best = booster.attr("best_iteration") if kind and not self._is_linear else None
        self._iterations = (0, 0 if best is None else int(best) + 1)
        if kind == "classifier" or (kind is None and learner.objective in _CLASSIFIERS):
            self.classes = np.arange(max(learner.classes, 2))
        self.columns, self.codes = [NUMBER] * booster.num_features(), {}
        self.has_saved_categories = bool(learner.categories)
        for at, saved in enumerate(learner.categories):
            if saved["values"]:
                name = names[at] if names else str(at)
                self.columns[at] = column = _column(saved, name, may_be_damaged)
                self.codes[at] = {each: code for code, each in enumerate(column.categories)}
        counts = {at: len(codes) for at, codes in self.codes.items()}
        self._trees = Trees.build(learner, self._iterations[1], counts, self._scores)

    def name_as_codes(self) -> None:
        """Rename each column of categories, for a model from before XGBoost saved them.

        It takes their codes, and a caller who sent a category such as 10 would get a wrong answer.
        """
        kinds = self._booster.feature_types or ()
        pairs = zip(self.names, kinds, strict=False)
        self.names = [f"{x}_code" if kind == "c" else x for x, kind in pairs] or self.names

    def _answer(self, columns: Columns, is_sparse: bool) -> Answer:
        rows = to_float32(columns).T
        if is_sparse:  # XGBoost reads what a sparse matrix leaves out as missing.
            rows[rows == 0] = math.nan
        if not is_missing(self.missing):
            rows[rows == np.float32(self.missing)] = math.nan
        scores = self._trees.scores(rows) if self._trees else None
        if scores is None:
            scores = self._scores(rows)
        if self.classes is None:
            return scores, None
        if scores.ndim == 1:
            return (scores > 0.5).astype(np.int64), two_columns(scores)
        is_multilabel = not self._objective.startswith("multi:")
        return (scores > 0.5).astype(np.float64) if is_multilabel else scores.argmax(1), scores

    def _scores(self, rows: Array) -> Array:
        """Return the library's own predictions, with probabilities in place of a class."""
        is_margin = self._objective == "multi:softmax" and self.classes is not None
        if self._is_linear:
            matrix = xgboost.DMatrix(rows, nthread=1)
            scores = self._booster.predict(matrix, output_margin=is_margin, validate_features=False)
        else:
            scores = self._booster.inplace_predict(
                np.ascontiguousarray(rows),
                iteration_range=self._iterations,
                predict_type="margin" if is_margin else "value",
                validate_features=False,
            )
        if is_margin:
            scores = np.exp(scores - scores.max(1, keepdims=True))
            scores /= scores.sum(1, keepdims=True)
        return np.asarray(scores)


def _column(saved: dict[str, Any], name: str, may_be_damaged: bool) -> FittedColumn:
    """Return the column whose categories XGBoost has saved as numbers, or as bytes with offsets.

    Up to 3.3, XGBoost counts a pandas column's offsets in characters. It then cuts off as many
    bytes as the characters outside ASCII have added. From Polars or Arrow, it counts bytes.
    """
    facts = {"is_closed": True, "is_categorical": True}
    if "offsets" not in saved:
        return category_column(saved["values"], **facts)
    data, spans = bytes(x % 256 for x in saved["values"]), list(pairwise(saved["offsets"]))
    text = data.decode(errors="ignore")
    known = [text[start:end].ljust(end - start, _LOST) for start, end in spans]
    if data.isascii():
        return category_column(known, **facts)
    by_bytes: list[str] = []
    with suppress(UnicodeError):
        by_bytes = [data[start:end].decode() for start, end in spans]
    last_start = text[spans[-1][0] :]  # what is left of the last name, if offsets are characters
    if by_bytes and not may_be_damaged:
        return category_column(by_bytes, **facts)
    if not last_start:
        raise ModelError(
            f"XGBoost has lost the last categories of {quote(name)}, as up to version 3.3 it does "
            "if some are not ASCII; train it with XGBoost 3.4 or later, which needs Python 3.12, "
            "or give those categories numbers or names in ASCII"
        )
    # Both counts may give names. One that they give different codes is refused as unseen.
    pairs = zip(by_bytes, known, strict=False)
    aliases = {other: "" if other in known else own for other, own in pairs if other != own}

    def saved_as(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        is_last = len(value) == len(known[-1]) and value.startswith(last_start)
        return known[-1] if is_last and value not in known else aliases.get(value, value)

    return replace(category_column(known, **facts), saved_as=saved_as)
