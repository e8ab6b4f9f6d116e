"""Runs LightGBM's models, from the text file that it saves or from a pickled object."""

import math
import re
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np

from cortex.lib.client.files import ModelFiles
from cortex.lib.client.model import Model
from cortex.lib.client.settings import RuntimeSettings
from cortex.lib.client.tabular.booster import Booster, booster_model, two_columns
from cortex.lib.client.tabular.columns import NUMBER, UNKNOWN, Columns, category_column, is_digits
from cortex.lib.client.tabular.fitted import Answer
from cortex.lib.client.tabular.model import reason_of
from cortex.lib.errors import ModelError
from cortex.lib.wording import listing, quote

_CLASSIFIERS = ("binary", "multiclass", "multiclassova")
_HEADER = re.compile(r"^(objective|feature_infos)=(.*)$", re.MULTILINE)
_TREE_SIZES = re.compile(r"^tree_sizes=.*\n", re.MULTILINE)
_CATEGORICAL = re.compile(r"^\[categorical_feature: ([0-9,]+)\]$", re.MULTILINE)

# The indices of the saved lists of categories that may be one column's. None stands for no list.
Choices = set[int | None]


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
    """Answers as a Booster does, with labels too if its objective is that of a classifier."""

    def __init__(self, booster: Any, threads: int) -> None:
        self._booster, self._threads = booster, threads
        text = booster.model_to_string(num_iteration=1)
        header = dict(_HEADER.findall(text))
        names = booster.feature_name()
        self.names = [] if all(x == f"Column_{at}" for at, x in enumerate(names)) else names
        if header.get("objective", "").partition(" ")[0] in _CLASSIFIERS:
            self.classes = np.arange(max(booster.num_model_per_iteration(), 2))
        declared = {int(x) for match in _CATEGORICAL.findall(text) for x in match.split(",")}
        lists, infos = booster.pandas_categorical or [], header["feature_infos"].split()
        try:
            self._set_categories(lists, _place(lists, infos, declared), names)
        except ModelError:  # What is certain leaves a doubt, so rely on what is usual.
            if not all(places := _place(lists, infos, declared, uses_every_level=True)):
                raise
            self._set_categories(lists, places, names)

    def _set_categories(
        self, lists: list[list[Any]], places: list[Choices], names: list[str]
    ) -> None:
        """Set the columns and their codes. Raises ModelError if a value would be ambiguous."""
        self.columns, codes = [NUMBER] * len(names), {}
        for at, choices in enumerate(places):
            if not choices:
                raise ModelError("its lists of categories fit none of its columns")
            if options := [lists[each] for each in choices if each is not None]:
                may_be_numbers = None in choices
                codes[at] = _codes(options, may_be_numbers, names[at])
                known = category_column(codes[at], is_categorical=True)
                self.columns[at] = UNKNOWN if may_be_numbers else known
        self.codes = codes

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


def _place(
    lists: list[list[Any]], infos: list[str], declared: set[int], *, uses_every_level: bool = False
) -> list[Choices]:
    """Return the lists of categories that may belong to each column, or no choices if none fit.

    LightGBM saves the lists in order, but not their columns. It declares most of those as
    categorical, but not an ordered category, which shows only as a column whose values are codes.
    `uses_every_level` assumes that the fit had the first and the last level of each ordered one.
    """
    fitting: list[Choices] = []
    for at, info in enumerate(infos):
        if uses_every_level and at not in declared:
            fitting.append({i for i, x in enumerate(lists) if info == f"[0:{len(x) - 1}]"})
        else:
            needed = _categories_needed(info)
            fitting.append({i for i, x in enumerate(lists) if len(x) >= needed})
    # From the usual case to the rarest: only declared columns have a list, all of them do, or any.
    only_declared: list[Choices] = [
        x | {None} if at in declared else {None} for at, x in enumerate(fitting)
    ]
    all_declared = [x if at in declared else x | {None} for at, x in enumerate(fitting)]
    for possible in (only_declared, all_declared, [x | {None} for x in fitting]):
        if all(places := _in_order(possible, len(lists))):
            break
    return places


def _categories_needed(info: str) -> float:
    """Return how many categories a column must have for its values in the fit to be their codes.

    `info` is "[least:greatest]", or the codes as in "-1:0:2:1", or "none" for a constant column.
    """
    values = [float(each) for each in re.findall(r"[^\[\]:]+", info) if each != "none"]
    are_codes = all(each.is_integer() and each >= -1 for each in values)
    return max(values, default=-1) + 1 if are_codes else math.inf


def _in_order(possible: list[Choices], count: int) -> list[Choices]:
    """Keep the choices that are part of some way to give out all `count` lists in their order."""
    given = [{0}]  # how many lists the columns before each position may have taken
    for choices in possible:
        with_list = {n + 1 for n in given[-1] if n in choices}
        given.append(with_list | given[-1] if None in choices else with_list)
    kept: list[Choices] = []
    wanted = {count}  # the numbers of lists taken, from which the later columns can take the rest
    for choices, before in zip(reversed(possible), reversed(given[:-1]), strict=True):
        taking = {n for n in before if n in choices and n + 1 in wanted}
        passing = before & wanted if None in choices else set()
        kept.append({*taking, None} if passing else {*taking})
        wanted = taking | passing
    return kept[::-1]


def _codes(options: list[list[Any]], may_be_numbers: bool, name: str) -> dict[Any, int]:
    """Return the code of each category, from all the lists that may be a column's.

    Raises ModelError if a value would then have two meanings.
    """
    codes: dict[Any, int] = {}
    for categories in options:
        for code, category in enumerate(categories):
            is_like_a_number = not isinstance(category, str) or is_digits(category)
            is_other_number = may_be_numbers and is_like_a_number and category != code
            if codes.setdefault(category, code) != code or is_other_number:
                raise ModelError(
                    f"LightGBM has not saved whether {listing(categories)} are the categories of "
                    f"{quote(name)}; train it with an unordered `category` dtype in all its "
                    "categorical columns, or put an OrdinalEncoder before it in a pipeline"
                )
    return codes
