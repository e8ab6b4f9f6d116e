"""Works out what each input column of a fitted scikit-learn estimator held, from its steps.

The search goes backwards: given what the later steps need of a step's outputs, it finds what that
step needs of its inputs. So a column keeps its type through any number of steps that pass it on.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import FeatureUnion, Pipeline

from cortex.lib.client.tabular.booster import Boosters
from cortex.lib.client.tabular.columns import (
    FREE_TEXT,
    NUMBER,
    UNKNOWN,
    FittedColumn,
    by_plain_name,
    category_column,
    is_missing,
    plain_name,
)
from cortex.lib.client.tabular.inputs import CellInputs, TableInputs, inputs_for
from cortex.lib.client.tabular.sklearn_independence import is_custom
from cortex.lib.tensor.untyped import Untyped

# A step's inputs or outputs. None in the list is a column that is not used, and None in the place
# of the list says that not even their number is known.
Needs = list[FittedColumn | None] | None

_RECORDS, _TEXT_OR_TOKENS = FittedColumn(Untyped.OBJECT, {}), FittedColumn(Untyped.ANY, "text")
# These attributes hold an inner estimator that gets the rows unchanged.
_WRAPPED = ("best_estimator_", "regressor_")
# These arrays have the precision of the table that a step was fitted on.
_FITTED_ARRAYS = ["coef_", "coefs_", "components_", "cluster_centers_", "means_", "theta_"]
_FITTED_ARRAYS += ["data_min_", "max_abs_", "center_", "_fit_X"]
_TYPICAL_VALUES = ("mean_", "center_", "data_max_")
# These give one column for each that they get, in its precision.
_SCALERS = {"StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler", "Normalizer"}
_SCALERS |= {"PowerTransformer", "QuantileTransformer"}


def find_inputs(estimator: Any, boosters: Boosters) -> TableInputs:
    """Return the inputs of a fitted estimator. Raises ModelError."""
    search, first = _Search(boosters), next(iter(steps_of(estimator)), None)
    names = search.names_of(first)
    width = len(names) if names else getattr(first, "n_features_in_", None)
    columns = search.needs(estimator, None, width)
    if width and columns and len(columns) == width and any(columns) and not search.takes_cells:
        return inputs_for(names, columns)
    if search.takes_cells and columns and (cell := columns[0]):
        return CellInputs(cell, search.hints, takes_dicts=True)
    if search.has_vectoriser and _takes_texts(estimator):
        return CellInputs(_TEXT_OR_TOKENS, {}, takes_dicts=True)
    return CellInputs(FittedColumn(Untyped.ROW), search.hints, takes_dicts=False)


def _takes_texts(estimator: Any) -> bool:
    """Return whether custom code before a vectoriser takes texts, as opposed to records."""
    try:
        getattr(estimator, "predict" if hasattr(estimator, "predict") else "transform")(["text"])
    except Exception:
        return False
    return True


def steps_of(estimator: Any) -> list[Any]:
    """Return the steps of a pipeline that a row meets, in order, or else the estimator alone."""
    if not isinstance(estimator, Pipeline):
        # The samplers of imbalanced-learn act only in the fit.
        is_skipped = is_passthrough(estimator) or hasattr(estimator, "fit_resample")
        return [] if is_skipped else [estimator]
    return [each for _, step in estimator.steps for each in steps_of(step)]


def is_passthrough(step: Any) -> bool:
    """Return whether a step hands its columns on unchanged."""
    if step is None or isinstance(step, str):
        return step != "drop"
    is_function = type(step).__name__ == "FunctionTransformer"
    return is_function and step.func is None and not step.validate


def branches_of(step: Any) -> list[tuple[str, Any, Sequence[int]]]:
    """Return the name, transformer and columns of each branch that a ColumnTransformer uses."""
    found = ((name, each, _positions(step, keys)) for name, each, keys in step.transformers_)
    return [x for x in found if len(x[2]) and not (isinstance(x[1], str) and x[1] == "drop")]


class _Search:
    """Follows the steps of one estimator backwards, and notes what they show of its input."""

    def __init__(self, boosters: Boosters) -> None:
        self._boosters = boosters
        # What the earliest step that has a column's name shows of it.
        self.hints: dict[str, FittedColumn] = {}
        self.takes_cells = False  # the first step takes a text or a dict for each row
        self.has_vectoriser = False  # some step takes texts

    def needs(self, estimator: Any, after: Needs, width: int | None) -> Needs:
        """Return what an estimator needs of its columns, given what is needed of its outputs."""
        steps = steps_of(estimator)
        for at, step in reversed(list(enumerate(steps))):
            self.takes_cells = False
            own_width = getattr(step, "n_features_in_", None if at else width)
            after = self._of_step(step, after, own_width)
            if after and len(names := self.names_of(step)) == len(after):
                hints = {k: x.as_hint() for k, x in zip(names, after, strict=True) if x}
                self.hints = hints | {k: x for k, x in self.hints.items() if k not in hints}
        return after if steps or (after and len(after) == width) else _each(UNKNOWN, width)

    def names_of(self, step: Any) -> list[str]:
        """Return the names of the columns that a step was fitted on, if they had any."""
        if booster := self._boosters.of(step):  # Its wrapper may have made up names.
            return booster.names
        names = [str(name) for name in getattr(step, "feature_names_in_", ())]
        # An ensemble copies its names from one member, and LightGBM's have lost their spaces.
        for member in step.estimators_ if hasattr(step, "named_estimators_") else ():
            theirs = self.names_of(next(iter(steps_of(member)), None))
            if list(map(plain_name, theirs)) == names:
                names = theirs
        return names

    def _of_step(self, step: Any, after: Needs, width: int | None) -> Needs:
        kind = type(step).__name__
        if booster := self._boosters.of(step):
            return [x.as_hint() if is_custom(step) else x for x in booster.columns]
        if is_custom(step) or kind in ("DummyClassifier", "DummyRegressor", "MissingIndicator"):
            return self._of_custom_step(step, after, width)
        if isinstance(step, ColumnTransformer):
            return self._of_branches(step, after)
        if isinstance(step, FeatureUnion):
            parts = (x for _, x in step.transformer_list if x != "drop")
            return self._of_members(list(parts), width)
        if hasattr(step, "build_analyzer"):
            self.takes_cells = self.has_vectoriser = True
            has_own_tokens = callable(step.analyzer) or step.tokenizer or step.preprocessor
            return [_TEXT_OR_TOKENS if has_own_tokens else FREE_TEXT]
        if kind in ("DictVectorizer", "FeatureHasher"):
            self.takes_cells = True
            self.hints = _vocabulary_hints(step)
            return [_RECORDS]
        if hasattr(step, "categories_"):
            return _of_encoder(step)
        if kind == "SimpleImputer":
            return _of_imputer(step, after)
        if kind == "FunctionTransformer" and not (step.validate or isinstance(step.func, np.ufunc)):
            return self._of_custom_step(step, after, width)
        # Only the private `_preprocessor` of HistGradientBoosting shows its categories.
        if (encoder := getattr(step, "_preprocessor", None)) is not None:
            return [x if x and x.categories else NUMBER for x in self._of_branches(encoder, None)]
        if members := _members_of(step, width):
            return self._of_members(members, width)
        return _of_numeric_step(step, after, width)

    def _of_custom_step(self, step: Any, after: Needs, width: int | None) -> Needs:
        """Return columns of unknown type, with what the later steps suggest of them."""
        hints, names = by_plain_name(self.hints), list(map(plain_name, self.names_of(step)))
        if not hints.keys().isdisjoint(names):
            return [hints.get(name, UNKNOWN) for name in names]
        if after and len(after) == width:
            return [each.as_hint() if each else UNKNOWN for each in after]
        return _each(UNKNOWN, width)

    def _of_branches(self, step: Any, after: Needs) -> list[FittedColumn | None]:
        columns: list[FittedColumn | None] = [None] * step.n_features_in_
        hints, spans = self.hints, step.output_indices_
        is_known = after and len(after) == max(each.stop for each in spans.values())
        for name, transformer, positions in branches_of(step):
            self.hints = {}
            outputs = after[spans[name]] if after and is_known else None
            found = self.needs(transformer, outputs, len(positions))
            if not found or len(found) != len(positions):
                found = [UNKNOWN] * len(positions)
            for at, each in zip(positions, found, strict=True):
                routed = each and replace(each, route=(id(transformer), *each.route))
                columns[at] = _merge(columns[at], routed)
        self.hints, self.takes_cells = hints, False
        return columns

    def _of_members(self, members: list[Any], width: int | None) -> Needs:
        """Return what several estimators need, each of which gets all the columns."""
        found, takes_cells = [], False
        for member in members:
            found.append(self.needs(member, None, width))
            takes_cells |= self.takes_cells
        self.takes_cells = takes_cells
        known = [each for each in found if each]
        if not known or (len(known) < len(found) and not takes_cells):
            return None
        columns = known[0]
        for other in known[1:]:
            columns = list(map(_merge, columns, other))
        return columns


def _each(column: FittedColumn, width: int | None) -> Needs:
    return [column] * width if width else None


def _positions(step: Any, selection: Any) -> Sequence[int]:
    """Return the columns that a ColumnTransformer selects by names, positions, mask or slice."""
    names = {name: at for at, name in enumerate(getattr(step, "feature_names_in_", ()))}
    if isinstance(selection, slice):
        start, stop = selection.start, selection.stop
        start = names[start] if isinstance(start, str) else start
        stop = names[stop] + 1 if isinstance(stop, str) else stop
        return range(step.n_features_in_)[start : stop : selection.step]
    keys = [] if selection is None else np.atleast_1d(selection).tolist()
    if keys and isinstance(keys[0], bool):
        return [at for at, is_selected in enumerate(keys) if is_selected]
    return [names[key] if isinstance(key, str) else key for key in keys]


def _members_of(step: Any, width: int | None) -> list[Any]:
    """Return the fitted estimators to which a search or an ensemble passes its rows."""
    members = getattr(step, "estimators_", None)
    if hasattr(step, "calibrated_classifiers_"):
        found = [step.calibrated_classifiers_[0].estimator]
    elif type(step).__name__ == "FrozenEstimator":
        found = [step.estimator]
    elif isinstance(members, list):  # Only those of voting and stacking differ from each other.
        found = members if hasattr(step, "named_estimators_") else members[:1]
    else:
        names = _WRAPPED if members is not None else (*_WRAPPED, "estimator_")
        found = [vars(step)[name] for name in names if name in vars(step)]
    return [each for each in found if getattr(each, "n_features_in_", width) == width]


def _merge(one: FittedColumn | None, other: FittedColumn | None) -> FittedColumn | None:
    """Return the column that suits two steps which both get it."""
    if one is None or other is None:
        return one or other

    def rank(column: FittedColumn) -> tuple[bool, ...]:
        # Custom code may tell 1 from 1.0, so its unknown type wins over a plain number.
        return column.is_typed and not column.is_number, column.is_closed, not column.is_number

    is_categorical = one.is_categorical or other.is_categorical
    chosen = max(one, other, key=rank)
    return replace(chosen, is_categorical=is_categorical, route=one.route + other.route)


def _of_encoder(step: Any) -> Needs:
    is_closed = getattr(step, "handle_unknown", None) == "error"
    return [
        category_column(
            x, is_closed=is_closed, is_object=x.dtype == object, is_float32=x.dtype == np.float32
        )
        for x in step.categories_
    ]


def _of_imputer(step: Any, after: Needs) -> Needs:
    """Return the columns of a SimpleImputer, which leaves their types as they are."""
    dtype, marker = step._fit_dtype, step.missing_values  # nothing public has that dtype
    outputs = iter(after or ())
    columns: list[FittedColumn | None] = []
    for fill in step.statistics_.tolist():
        is_dropped = is_missing(fill) and fill is not None and not step.keep_empty_features
        later = None if is_dropped else next(outputs, UNKNOWN)
        if later and later.is_typed and (later.categories or dtype.kind == "O"):
            column = later
        elif dtype.kind != "O":
            is_whole = dtype.kind in "iu" and later is not None and not later.is_typed
            example = 1.0 if is_dropped else float(fill)
            column = FittedColumn("int64", int(fill)) if is_whole else FittedColumn(example=example)
            column = replace(column, route=later.route if later else ())
        elif isinstance(fill, str) and step.strategy == "most_frequent":
            column = replace(FREE_TEXT, example=fill)
        else:
            column = replace(later or UNKNOWN, is_categorical=False)
        if is_missing(marker):
            # An imputer of NaN lets None pass. A later step that knows None has got it in the fit.
            is_none = marker is None or column.missing is None
            column = replace(column, missing=None if is_none else np.nan)
        elif column.categories:  # such as "?" or -1
            column = replace(column, categories=(*column.categories, marker))
        columns.append(replace(column, is_float32=dtype == np.float32, is_categorical=False))
    return columns


def _of_numeric_step(step: Any, after: Needs, width: int | None) -> Needs:
    """Return the columns of a step that takes numbers only, as most of scikit-learn's do."""
    if not width:
        return None
    arrays = (vars(step).get(name) for name in _FITTED_ARRAYS)
    dtypes = (getattr(x[0] if isinstance(x, list) else x, "dtype", None) for x in arrays)
    is_float32 = any(each == np.float32 for each in dtypes)
    later = [NUMBER] * width
    if type(step).__name__ in _SCALERS and after and len(after) == width:
        later = [each or NUMBER for each in after]
        is_float32 |= all(each.is_float32 for each in later)
    typical: Any = next((vars(step)[x] for x in _TYPICAL_VALUES if x in vars(step)), None)
    if hasattr(step, "bsplines_"):  # it may refuse a number outside its knots
        typical = [np.median(each.t) for each in step.bsplines_]
    examples = np.nan_to_num(typical, nan=1.0) if np.shape(typical) == (width,) else np.ones(width)
    return [
        FittedColumn(example=example, is_float32=is_float32, route=each.route)
        for example, each in zip(examples.tolist(), later, strict=True)
    ]


def _vocabulary_hints(step: Any) -> dict[str, FittedColumn]:
    """Return the keys that a DictVectorizer knows as text, and one of each key's values."""
    values: dict[str, list[str]] = {}
    for feature in getattr(step, "feature_names_", ()):
        key, is_text, value = str(feature).partition(step.separator)
        if is_text and key not in step.vocabulary_:
            values.setdefault(key, []).append(value)
    return {key: category_column(each).as_hint() for key, each in values.items()}
