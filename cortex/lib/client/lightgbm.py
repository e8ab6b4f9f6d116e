"""Runs LightGBM's models, from the text file that it saves or from a pickled object."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np

from cortex.lib.client.files import ModelFiles
from cortex.lib.client.model import Model
from cortex.lib.client.settings import RuntimeSettings
from cortex.lib.client.tabular.booster import Booster, booster_model, two_columns
from cortex.lib.client.tabular.columns import NUMBER, UNKNOWN, Columns, category_column
from cortex.lib.client.tabular.fitted import Answer
from cortex.lib.client.tabular.model import reason_of
from cortex.lib.errors import ModelError
from cortex.lib.wording import listing

_CLASSIFIERS = ("binary", "multiclass", "multiclassova")
_HEADER = re.compile(r"^(objective|feature_infos)=(.*)$", re.MULTILINE)
_TREE_SIZES = re.compile(r"^tree_sizes=.*\n", re.MULTILINE)
_CATEGORICAL = re.compile(r"^\[categorical_feature: ([0-9,]+)\]$", re.MULTILINE)

Fits = Callable[[int, int], bool]  # given a column's position and a number of categories


def load_booster(path: Path, files: ModelFiles, settings: RuntimeSettings) -> Model:
    """Load the file that `Booster.save_model` has written. Raises ModelError."""
    try:
        text = path.read_text(encoding="utf-8-sig")  # which also undoes Windows's line ends
        # Without the trees' sizes, LightGBM raises an error for a bad tree, and does not abort.
        loaded = lightgbm.Booster(model_str=_TREE_SIZES.sub("", text, 1))
        return booster_model(_LightGbm(loaded, settings.threads), files, settings)
    except (ValueError, OSError, lightgbm.basic.LightGBMError) as error:
        raise ModelError(f"{files.source}: {path.name}: {reason_of(error)}") from None
    except ModelError as error:
        raise ModelError(f"{files.source}: {error}") from None


def open_object(part: Any, threads: int) -> Booster:
    """Return the booster of a Booster or of a scikit-learn wrapper. Raises ModelError."""
    if isinstance(part, lightgbm.Booster):
        return _LightGbm(part, threads)
    booster = _LightGbm(part.booster_, threads)
    is_classifier = isinstance(part, lightgbm.LGBMClassifier)
    booster.is_complete = is_classifier == (booster.classes is not None)
    booster.is_complete &= not any(name.startswith("pred") for name in part.get_params())
    if is_classifier:
        booster.classes = part.classes_
    return booster


class _LightGbm(Booster):
    def __init__(self, booster: Any, threads: int) -> None:
        self._booster, self._threads = booster, threads
        text = booster.model_to_string(num_iteration=1)
        header = dict(_HEADER.findall(text))
        names = booster.feature_name()
        self.names = [] if all(x == f"Column_{at}" for at, x in enumerate(names)) else names
        if header.get("objective", "").partition(" ")[0] in _CLASSIFIERS:
            self.classes = np.arange(max(booster.num_model_per_iteration(), 2))
        self.columns, self.codes = [NUMBER] * len(names), {}
        declared = [int(x) for match in _CATEGORICAL.findall(text) for x in match.split(",")]
        lists = booster.pandas_categorical or []
        places = _place(lists, header["feature_infos"].split(), declared)
        for at in sorted({at for each in places for at in each}):
            options = [x for x, each in zip(lists, places, strict=True) if at in each]
            if [at] in places:
                self.columns[at] = category_column(options[0], is_categorical=True)
            else:
                self.columns[at] = UNKNOWN
            self.codes[at] = _codes(options, [at] in places, names[at])

    def _answer(self, columns: Columns, is_sparse: bool) -> Answer:
        rows = np.array(columns, np.float64).T
        try:
            scores = self._booster.predict(rows, num_threads=self._threads)
        except lightgbm.basic.LightGBMError as error:
            raise ValueError(str(error)) from None
        if self.classes is None:
            return scores, None
        probabilities = two_columns(scores) if scores.ndim == 1 else scores
        return self.classes[probabilities.argmax(1)], probabilities


def _place(lists: list[list[Any]], infos: list[str], declared: list[int]) -> list[list[int]]:
    """Return the positions of the columns to which each list of categories may belong.

    LightGBM saves the lists in order, but not their columns. It declares most of those, but not an
    ordered category, which shows only as a column whose values are its codes.
    """
    # An info is "[least:greatest]", or the codes as "-1:0:2:1", or "none" for a constant column.
    values = [[float(x) for x in re.findall(r"[^\[\]:]+", y) if x != "none"] for y in infos]

    def holds_codes(at: int, count: int) -> bool:
        return all(x.is_integer() and -1 <= x < count for x in values[at])

    def is_declared(at: int, count: int) -> bool:
        return at in declared and holds_codes(at, count)

    def spans_codes(at: int, count: int) -> bool:
        return is_declared(at, count) or values[at] == [0, count - 1]

    counts = list(map(len, lists))
    for fits in (is_declared, spans_codes, holds_codes):
        earliest = _first_fit(counts, range(len(infos)), fits)
        latest = _first_fit(counts[::-1], range(len(infos))[::-1], fits)[::-1]
        if len(earliest) == len(counts):
            ranges = zip(counts, earliest, latest, strict=True)
            return [[at for at in range(a, b + 1) if fits(at, count)] for count, a, b in ranges]
    raise ModelError("its lists of categories fit none of its columns")


def _first_fit(counts: list[int], positions: Sequence[int], fits: Fits) -> list[int]:
    """Give each list the first position that fits it, after that of the list before."""
    found: list[int] = []
    for at in positions:
        if len(found) < len(counts) and fits(at, counts[len(found)]):
            found.append(at)
    return found


def _codes(options: list[list[Any]], is_sure: bool, name: str) -> dict[Any, int]:
    """Return the code of each category, from all the lists that may be a column's."""
    codes: dict[Any, int] = {}
    for categories in options:
        for code, category in enumerate(categories):
            is_like_a_number = not is_sure and not isinstance(category, str) and category != code
            if codes.setdefault(category, code) != code or is_like_a_number:
                raise ModelError(
                    f"LightGBM has not saved whether {listing(categories)} are the categories of "
                    f"{listing([name])}; train it with categories that are not ordered, or put an "
                    "OrdinalEncoder before it in a pipeline"
                )
    return codes
