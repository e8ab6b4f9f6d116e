"""Loads a fitted scikit-learn estimator as a model, and finds the fastest exact way to run it."""

import warnings
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from cortex.lib.client.files import ModelFiles
from cortex.lib.client.model import Model
from cortex.lib.client.settings import RuntimeSettings
from cortex.lib.client.tabular.booster import Boosters, booster_model
from cortex.lib.client.tabular.columns import Columns, to_float32
from cortex.lib.client.tabular.fitted import TOLERANCE, Answer, Fitted, FittedModel, Run
from cortex.lib.client.tabular.forest import mean_of_trees
from cortex.lib.client.tabular.inputs import TableInputs
from cortex.lib.client.tabular.sklearn_columns import find_inputs, steps_of
from cortex.lib.client.tabular.sklearn_independence import find_obstacle, is_custom
from cortex.lib.client.tabular.sklearn_transforms import Unsupported, as_rows, transform_of
from cortex.lib.errors import ModelError
from cortex.lib.tensor.signature import Array

_FORESTS = {"RandomForestClassifier", "RandomForestRegressor"}
_FORESTS |= {"ExtraTreesClassifier", "ExtraTreesRegressor"}
# The label of these classifiers is their likeliest class. That of an SVC, for one, need not be.
_LIKELIEST_WINS = {
    *("AdaBoostClassifier", "BaggingClassifier", "CalibratedClassifierCV", "VotingClassifier"),
    *("DecisionTreeClassifier", "ExtraTreesClassifier", "RandomForestClassifier"),
    *("GradientBoostingClassifier", "HistGradientBoostingClassifier", "KNeighborsClassifier"),
    *("LogisticRegression", "LogisticRegressionCV", "MLPClassifier", "SGDClassifier"),
    *("BernoulliNB", "CategoricalNB", "ComplementNB", "GaussianNB", "MultinomialNB"),
    *("LinearDiscriminantAnalysis", "QuadraticDiscriminantAnalysis"),
    *("LGBMClassifier", "XGBClassifier", "XGBRFClassifier"),
}


def load_estimator(estimator: Any, files: ModelFiles, settings: RuntimeSettings) -> Model:
    """Return the model for a fitted estimator, pipeline or booster. Raises ModelError."""
    estimator, boosters = _unwrapped(estimator), Boosters(settings.threads)
    steps = steps_of(estimator)
    if steps and hasattr(steps[-1], "fit") and not is_custom(steps[-1]):
        try:
            check_is_fitted(steps[-1])
        except NotFittedError:
            raise ModelError("the estimator has not been fitted") from None
    if (booster := boosters.of(estimator)) and booster.is_complete:
        return booster_model(booster, files, settings)
    is_transformer = not hasattr(estimator, "predict")
    if is_transformer and not (hasattr(estimator, "transform") and hasattr(estimator, "fit")):
        raise ModelError(
            f"it holds a {type(estimator).__name__}, and not a scikit-learn estimator; "
            "load it in a PythonPredictor"
        )
    inputs, classes = find_inputs(estimator, boosters), _classes_of(estimator)
    own = partial(_own_answer, estimator, classes)
    fitted = Fitted(
        inputs=inputs,
        run=partial(inputs.call, own),
        faster=None if is_transformer else _faster(estimator, inputs, classes, boosters),
        classes=classes,
        is_transformer=is_transformer,
        is_selective="RadiusNeighborsClassifier" in _class_names(estimator),
        batching_obstacle=find_obstacle(estimator),
    )
    return FittedModel(fitted, files, settings)


def _unwrapped(estimator: Any) -> Any:
    """Return the estimator that a search has chosen, or else the one that is given."""
    while not is_custom(estimator) and hasattr(estimator, "best_estimator_"):
        estimator = estimator.best_estimator_
    return estimator


def _class_names(estimator: Any) -> set[str]:
    """Return the names of the classes of an estimator and of the estimators inside it."""
    parts = () if is_custom(estimator) else estimator.get_params().values()
    return {type(each).__name__ for each in (estimator, *parts)}


def _classes_of(estimator: Any) -> Array | None:
    """Return the labels of a classifier that has one target and gives probabilities."""
    classes = getattr(estimator, "classes_", None)
    if classes is None or not hasattr(estimator, "predict_proba") or np.ndim(classes[0]):
        return None
    return np.asarray(classes)


def _own_answer(estimator: Any, classes: Array | None, rows: Any) -> Answer:
    if not hasattr(estimator, "predict"):
        return estimator.transform(rows), None
    if classes is None:
        return estimator.predict(rows), None
    return estimator.predict(rows.copy()), estimator.predict_proba(rows)  # a step may alter them


def _single_run_answer(estimator: Any, classes: Array | None, rows: Any) -> Answer:
    """Answer as `_own_answer` does, with the label taken from the probabilities where it can be."""
    if classes is None or is_custom(estimator) or type(estimator).__name__ not in _LIKELIEST_WINS:
        return _own_answer(estimator, classes, rows)
    probabilities = estimator.predict_proba(rows.copy())
    labels = classes[probabilities.argmax(1)]
    # The estimator itself decides a tie, as it may use the scores behind the probabilities.
    is_near_top = probabilities >= probabilities.max(1, keepdims=True) - TOLERANCE
    if len(ties := np.flatnonzero(is_near_top.sum(1) != 1)):
        can_select = isinstance(rows, np.ndarray)
        labels[ties] = (
            estimator.predict(rows[ties]) if can_select else estimator.predict(rows)[ties]
        )
    return labels, probabilities


def _faster(estimator: Any, inputs: TableInputs, classes: Array | None, boosters: Boosters) -> Run:
    """Return a way to run an estimator that does each step once, and if it can, with NumPy."""
    *transformers, last = steps_of(estimator) if _is_plain(estimator) else [estimator]
    last = _unwrapped(last)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # an encoder is asked about an unseen category
            transform = transform_of(transformers)
        predict = _on_columns(last, classes, transform.is_sparse, boosters)
        if inputs.is_typed:
            return lambda columns: predict(transform.run(columns))
    except (Unsupported, ValueError, TypeError, AttributeError):  # as from another version of it
        pass

    def run(rows: Any) -> Answer:
        for step in transformers:
            rows = step.transform(rows)
        return _single_run_answer(last, classes, rows)

    return partial(inputs.call, run)


def _is_plain(estimator: Any) -> bool:
    """Return whether an estimator has no pipeline of a class that may run its steps otherwise."""
    if not isinstance(estimator, Pipeline):
        return True
    return type(estimator) is Pipeline and all(_is_plain(step) for _, step in estimator.steps)


def _on_columns(estimator: Any, classes: Array | None, is_sparse: bool, boosters: Boosters) -> Run:
    """Return what runs the last step of a pipeline on `Columns`. Raises Unsupported."""
    if (booster := boosters.of(estimator)) and booster.is_complete:
        return partial(booster.run, is_sparse=is_sparse)
    takes = find_inputs(estimator, boosters).columns.values()
    if is_custom(estimator) or not all(each.is_number for each in takes):
        raise Unsupported

    def run(columns: Columns) -> Answer:
        rows = as_rows(columns, estimator)
        rows = sparse.csr_matrix(rows) if is_sparse else rows
        return _single_run_answer(estimator, classes, rows)

    if type(estimator).__name__ in _FORESTS and estimator.n_outputs_ == 1:
        return _forest(estimator, classes, run, boosters.threads)
    return run


def _takes_nan(run: Run, width: int) -> bool:
    try:
        run(np.full((width, 1), np.nan))
    except ValueError:
        return False
    return True


def _forest(forest: Any, classes: Array | None, slow: Run, threads: int) -> Run:
    """Return what runs a forest's trees directly. `slow` runs the forest itself."""
    trees, width = [each.tree_ for each in forest.estimators_], forest.n_features_in_
    takes_nan = _takes_nan(slow, width)

    def run(columns: Columns) -> Answer:
        rows = np.ascontiguousarray(to_float32(columns).T)
        is_refused = np.isinf(rows).any() if takes_nan else not np.isfinite(rows).all()
        if is_refused or rows.shape[1] != width:
            return slow(columns)  # for its error
        means = mean_of_trees(trees, rows, threads)
        return (means[:, 0], None) if classes is None else (classes[means.argmax(1)], means)

    return run
