"""An untidy table, and many kinds of estimator to fit on it."""

import warnings
from functools import cache

import lightgbm
import numpy as np
import pandas as pd
import xgboost
from sklearn import ensemble, linear_model, preprocessing
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.cluster import KMeans
from sklearn.compose import TransformedTargetRegressor, make_column_selector
from sklearn.compose import make_column_transformer as by_column
from sklearn.decomposition import PCA
from sklearn.dummy import DummyClassifier
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline as chain
from sklearn.pipeline import make_union
from sklearn.preprocessing import (
    FunctionTransformer,
    OneHotEncoder,
    OrdinalEncoder,
    StandardScaler,
    TargetEncoder,
)
from sklearn.svm import SVC, LinearSVC

ROWS = 120


def _table():
    random = np.random.default_rng(0)

    def pick(*values):
        return [values[at] for at in random.integers(len(values), size=ROWS)]

    def with_gaps(cells):
        return pd.Series(cells).mask(random.random(ROWS) < 0.15)

    return pd.DataFrame(
        {
            "id": [f"c{at}" for at in range(ROWS)],
            "age": with_gaps(random.integers(18, 80, ROWS)),
            "income (k)": random.lognormal(3.5, 0.5, ROWS).round(2),
            "visits": random.integers(0, 9, ROWS),
            "home city": with_gaps(pick("Oslo", "Bern", "Zürich", "São Paulo")),
            "zip": pick("0150", "8001", "1234"),
            "branch": pick("101", "202", "303"),
            "plan": pick(10, 20, 35),
            "tier": with_gaps(pick(1, 2, 3)),
            "size": pick("small", "medium", "large"),
            "is member": pick(True, False),
            "has paid": with_gaps(pd.Series(pick(True, False), dtype=object)),
            "joined": pd.to_datetime(pick("2021-03-01", "2022-07-15", "2023-11-30")),
            "note": pick("very happy", "not happy, at all", 'said "fine"', "will leave"),
        }
    )


TABLE = _table()
# Every column matters, so that a column that is misread changes the answers.
_SCORE = sum(
    np.sin(7.0 * (at + 1) * (pd.factorize(TABLE[name])[0] + 1)) for at, name in enumerate(TABLE)
)
AMOUNT = _SCORE + TABLE["age"].fillna(90).to_numpy() / 20 + TABLE["income (k)"].to_numpy() / 20
BINARY = (np.median(AMOUNT) < AMOUNT).astype(int)
THREE = np.digitize(AMOUNT, np.quantile(AMOUNT, [1 / 3, 2 / 3]))
WORDS = np.array(["goes", "stays", "waits"])[THREE]

NUMBERS, WHOLE = ["age", "income (k)", "visits"], ["income (k)", "visits", "plan"]
TEXTS, OTHERS = ["home city", "zip", "branch", "size"], ["plan", "tier", "is member", "has paid"]
FRAME = TABLE.drop(columns=["joined"])
CATEGORIES = TABLE[[*NUMBERS, *TEXTS, "plan", "is member"]].astype(
    dict.fromkeys([*TEXTS, "plan"], "category")
)
ORDERED = CATEGORIES.assign(size=pd.Categorical(TABLE["size"], ["small", "medium", "large"], True))
WITH_NONE = TABLE[["home city", "size"]].astype(object).replace({np.nan: None})  # as from SQL
MATRIX = TABLE[WHOLE].to_numpy(float)


def encoding(encoder=None, scaler=None, **options):
    return by_column(
        (chain(SimpleImputer(strategy="median"), scaler or StandardScaler()), NUMBERS),
        (chain(SimpleImputer(strategy="most_frequent"), encoder or OneHotEncoder()), TEXTS),
        (OneHotEncoder(handle_unknown="ignore"), OTHERS),
        **options,
    )


def forest():
    return ensemble.RandomForestClassifier(10, random_state=0)


def xgb(kind=xgboost.XGBClassifier, **options):
    return kind(n_estimators=8, enable_categorical=True, n_jobs=1, min_child_weight=0, **options)


def lgb(kind=lightgbm.LGBMClassifier, **options):
    small = {"min_child_samples": 3, "min_data_per_group": 3, "cat_smooth": 1}
    return kind(n_estimators=8, verbose=-1, n_jobs=1, **small, **options)


def add_ratio(frame):
    return frame.assign(ratio=frame["income (k)"] / (frame["visits"] + 1))


def first_words(texts):
    return [text.split()[0] for text in texts]


def months(frame):
    return frame["joined"].dt.month.to_frame()


class AddsRatio(TransformerMixin, BaseEstimator):
    """Does not record its columns, as custom steps seldom do."""

    def fit(self, frame, target=None):
        return self

    def transform(self, frame):
        return add_ratio(frame)


class Cautious(lightgbm.LGBMClassifier):
    def predict(self, rows):
        return (self.predict_proba(rows)[:, 1] > 0.7).astype(int)


def _cases():
    """Return the estimator, rows and target of each case, by its name."""
    linear, pandas_out = LogisticRegression, {"verbose_feature_names_out": False}
    dense, ignoring = OneHotEncoder(sparse_output=False), OneHotEncoder(handle_unknown="ignore")
    late = by_column((SimpleImputer(), NUMBERS), ("passthrough", ["zip", "branch"]), **pandas_out)
    rare = OneHotEncoder(drop="first", min_frequency=28, handle_unknown="infrequent_if_exist")
    lenient = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    with_ratio = [(StandardScaler(), ["ratio"]), (OneHotEncoder(), ["branch", "plan"])]
    voters = [("a", chain(encoding(), linear())), ("b", chain(encoding(), forest()))]
    return {
        "forest": (chain(encoding(), forest()), FRAME, WORDS),
        "sparse-linear": (chain(encoding(sparse_threshold=1), linear()), FRAME, BINARY),
        "sparse-xgboost": (chain(encoding(sparse_threshold=1), xgb()), FRAME, THREE),
        "sparse-lightgbm": (chain(encoding(sparse_threshold=1), lgb()), FRAME, WORDS),
        "rare-categories": (
            chain(encoding(rare, preprocessing.MinMaxScaler(clip=True)), GaussianNB()),
            FRAME,
            WORDS,
        ),
        "target-encoding": (
            chain(
                encoding(TargetEncoder(), preprocessing.RobustScaler()),
                preprocessing.MaxAbsScaler(),
                ensemble.GradientBoostingClassifier(n_estimators=5),
            ),
            FRAME,
            WORDS,
        ),
        "gaps-to-trees": (
            chain(
                by_column(("passthrough", NUMBERS), (lenient, [*TEXTS, *OTHERS])),
                ensemble.ExtraTreesRegressor(5, random_state=0),
            ),
            FRAME,
            AMOUNT,
        ),
        "indicators": (
            chain(
                by_column(
                    (SimpleImputer(add_indicator=True), make_column_selector(dtype_include=float)),
                    (FunctionTransformer(np.log1p), ["visits"]),
                    (
                        chain(SimpleImputer(strategy="constant", fill_value="none"), dense),
                        ["home city"],
                    ),
                ),
                linear_model.Ridge(),
            ).set_output(transform="pandas"),
            FRAME,
            AMOUNT,
        ),
        "encoded-later": (
            chain(
                late, by_column((dense, ["zip", "branch"]), remainder=StandardScaler()), linear()
            ).set_output(transform="pandas"),
            FRAME,
            BINARY,
        ),
        "encoded-later-by-position": (
            chain(
                by_column((SimpleImputer(), NUMBERS), ("passthrough", ["zip", "branch"])),
                by_column((ignoring, [3, 4]), remainder="passthrough"),
                forest(),
            ),
            FRAME,
            BINARY,
        ),
        "none-past-an-imputer": (
            chain(SimpleImputer(strategy="most_frequent"), OneHotEncoder(), linear()),
            WITH_NONE,
            BINARY,
        ),
        "long-ids": (chain(OneHotEncoder(), linear()), TABLE[["plan"]].to_numpy() + 2**60, BINARY),
        "stacked-boosters": (
            ensemble.StackingClassifier([("a", xgb()), ("b", lgb())], cv=2),
            CATEGORIES,
            BINARY,
        ),
        "text-column": (
            chain(by_column((TfidfVectorizer(), "note"), (KNNImputer(), NUMBERS)), LinearSVC()),
            FRAME,
            WORDS,
        ),
        "search": (GridSearchCV(chain(encoding(), linear()), {}, cv=2), FRAME, WORDS),
        "calibrated": (CalibratedClassifierCV(chain(encoding(), LinearSVC()), cv=2), FRAME, WORDS),
        "voting": (ensemble.VotingClassifier(voters, voting="soft"), FRAME, WORDS),
        "stacking": (ensemble.StackingClassifier(voters, cv=2), FRAME, BINARY),
        "one-vs-rest": (chain(encoding(), OneVsRestClassifier(linear())), FRAME, WORDS),
        "threshold": (
            FixedThresholdClassifier(chain(encoding(), linear()), threshold=0.8),
            FRAME,
            BINARY,
        ),
        "svc": (chain(encoding(), SVC(probability=True, random_state=0)), FRAME, WORDS),
        "neighbours-with-ties": (chain(encoding(), KNeighborsClassifier(4)), FRAME, WORDS),
        "network": (chain(encoding(), SelectKBest(k=9), MLPClassifier(4)), FRAME, BINARY == 1),
        "several-labels": (chain(encoding(), MLPClassifier(4)), FRAME, np.eye(3, dtype=int)[THREE]),
        "several-targets": (chain(encoding(), forest()), FRAME, np.c_[BINARY, THREE]),
        "transformed-target": (
            TransformedTargetRegressor(chain(encoding(), linear_model.Ridge()), transformer=PCA()),
            FRAME,
            AMOUNT,
        ),
        "outliers": (chain(encoding(), ensemble.IsolationForest(n_estimators=5)), FRAME, None),
        "transformer": (encoding(), FRAME, None),
        "dummy": (DummyClassifier(), FRAME, WORDS),
        "histograms": (ensemble.HistGradientBoostingClassifier(max_iter=5), CATEGORIES, WORDS),
        "float32-clusters": (KMeans(3, random_state=0), TABLE[WHOLE].astype("f4"), None),
        "float32-categories": (
            chain(OneHotEncoder(), linear()),
            (TABLE[["visits"]] / 10).astype("f4"),
            BINARY,
        ),
        "dates-and-intervals": (
            chain(OneHotEncoder(handle_unknown="ignore"), linear()),
            TABLE[["joined"]].assign(band=pd.cut(TABLE["visits"], [-1, 3, 9])),
            BINARY,
        ),
        "splines": (
            chain(preprocessing.SplineTransformer(extrapolation="error"), linear_model.Ridge()),
            TABLE[WHOLE],
            AMOUNT,
        ),
        "matrix": (chain(StandardScaler(), forest()), MATRIX, THREE),
        "mixed-matrix": (
            chain(by_column((SimpleImputer(), [0]), (OneHotEncoder(), [1, 2])), linear()),
            TABLE[["age", "branch", "size"]].to_numpy(),
            BINARY,
        ),
        "numbers-as-objects": (
            chain(OneHotEncoder(), linear()),
            TABLE[["plan", "tier"]].astype(object),
            BINARY,
        ),
        "matrix-of-objects": (
            chain(by_column((OneHotEncoder(), [0]), (StandardScaler(), [1])), linear()),
            TABLE[["plan", "visits", "id"]].to_numpy(),
            BINARY,
        ),
        "matrix-with-unused-text": (
            chain(by_column((StandardScaler(), [1])), linear()),
            TABLE[["id", "visits"]].to_numpy(),
            BINARY,
        ),
        "one-number": (IsotonicRegression(), TABLE["income (k)"].tolist(), AMOUNT),
        "vectorisers": (
            chain(make_union(TfidfVectorizer(), CountVectorizer(analyzer="char")), MultinomialNB()),
            TABLE["note"].tolist(),
            WORDS,
        ),
        "cleaned-texts": (
            chain(FunctionTransformer(first_words), CountVectorizer(), linear()),
            TABLE["note"].tolist(),
            WORDS,
        ),
        "dicts": (
            chain(DictVectorizer(), linear()),
            TABLE[["visits", "zip", "branch", "size"]].to_dict("records"),
            BINARY,
        ),
        "function": (
            chain(FunctionTransformer(add_ratio), by_column(*with_ratio), linear()),
            FRAME,
            BINARY,
        ),
        "function-of-dates": (
            chain(
                by_column((FunctionTransformer(months), ["joined"]), (SimpleImputer(), NUMBERS)),
                linear(),
            ),
            TABLE,
            BINARY,
        ),
        "function-before-booster": (
            chain(FunctionTransformer(add_ratio), lgb()),
            CATEGORIES,
            BINARY,
        ),
        "function-before-xgboost": (
            chain(FunctionTransformer(add_ratio), xgb()),
            CATEGORIES,
            BINARY,
        ),
        "custom-step": (chain(AddsRatio(), by_column(*with_ratio), linear()), FRAME, BINARY),
        "custom-step-before-booster": (chain(AddsRatio(), lgb()), CATEGORIES, BINARY),
        "subclass-of-a-booster": (lgb(Cautious), CATEGORIES, BINARY),
        "xgboost": (xgb(), CATEGORIES, BINARY),
        "xgboost-three": (xgb(), CATEGORIES, THREE),
        "xgboost-softmax": (xgb(objective="multi:softmax"), MATRIX, THREE),
        "xgboost-labels": (xgb(), CATEGORIES, np.eye(3, dtype=int)[THREE]),
        "xgboost-amount": (xgb(xgboost.XGBRegressor), CATEGORIES, AMOUNT),
        "xgboost-counts": (xgb(xgboost.XGBRegressor, objective="count:poisson"), ORDERED, THREE),
        "xgboost-dart": (xgb(booster="dart", rate_drop=0.5), CATEGORIES, BINARY),
        "xgboost-linear": (xgboost.XGBClassifier(booster="gblinear", n_jobs=1), MATRIX, BINARY),
        "xgboost-calibrated": (CalibratedClassifierCV(xgb(), cv=2), CATEGORIES, BINARY),
        "lightgbm": (lgb(), CATEGORIES, BINARY),
        "lightgbm-ordered": (lgb(), ORDERED, THREE),
        "lightgbm-amount": (lgb(lightgbm.LGBMRegressor), MATRIX, AMOUNT),
        "lightgbm-passed-categories": (
            chain(by_column((SimpleImputer(), NUMBERS), remainder="passthrough"), lgb()).set_output(
                transform="pandas"
            ),
            CATEGORIES,
            WORDS,
        ),
    }


CASES = list(_cases())


@cache
def fitted(name):
    """Return a case's fitted estimator, and the rows that it was fitted on."""
    estimator, rows, target = _cases()[name]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return estimator.fit(rows, target), rows


def own_answers(estimator, rows):
    """Return the outputs that the server should give, each as an array."""
    if not hasattr(estimator, "predict"):
        return {"output": estimator.transform(rows)}
    answers = {"prediction": estimator.predict(rows)}
    if hasattr(estimator, "predict_proba") and not isinstance(estimator.classes_, list):
        answers["probabilities"] = estimator.predict_proba(rows)
    return answers


def as_json(rows):
    """Return rows as a caller would send them: with null for a gap, and dates as text."""
    if isinstance(rows, list):
        return rows
    table = pd.DataFrame(rows).astype(object)
    cells = [[_json_cell(cell) for cell in row] for row in table.to_numpy()]
    return [dict(zip(rows, row, strict=True)) for row in cells] if hasattr(rows, "iloc") else cells


def _json_cell(cell):
    if pd.isna(cell):
        return None
    return cell if isinstance(cell, str | int | float) else str(cell)


def by_output(replies):
    """Join replies, each of which has records or columns, into one list for each output."""
    outputs = {}
    for reply in replies:
        for name in reply[0] if isinstance(reply, list) else reply:
            cells = [each[name] for each in reply] if isinstance(reply, list) else reply[name]
            outputs.setdefault(name, []).extend(cells)
    return outputs


def assert_same(got, expected):
    """Check that the labels are equal, and that other numbers agree within 1e-6."""
    assert got.keys() == expected.keys()
    for name, own in expected.items():
        rows = [list(x.values()) if isinstance(x, dict) else x for x in got[name]]
        if own.dtype.kind == "f":
            np.testing.assert_allclose(np.array(rows, float), own, rtol=0, atol=1e-6)
        else:
            assert rows == own.tolist()
