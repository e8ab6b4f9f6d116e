import io
import pickle

import joblib
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from sklearn.cluster import KMeans
from sklearn.compose import ColumnTransformer, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    RandomForestClassifier,
    RandomForestRegressor,
    VotingClassifier,
)
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import RadiusNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MaxAbsScaler,
    MinMaxScaler,
    OneHotEncoder,
    PowerTransformer,
    RobustScaler,
    StandardScaler,
)
from sklearn.svm import LinearSVC

import cortex
from tests.support import estimators, publishing
from tests.support.concurrent_requests import ask_together

MATRIX = np.random.default_rng(0).normal(size=(60, 3))
LABELS = np.where(MATRIX[:, 0] > 0, "goes", "stays")
FRAME = pd.DataFrame(
    {
        "id": [f"c{n}" for n in range(60)],
        "age": MATRIX[:, 0],
        "home city": ["Oslo", "Bern", "Rome"] * 20,
        "plan": [1, 2] * 30,
        "note": ["very happy", "not happy"] * 30,
    }
)


def dumped(estimator):
    joblib.dump(estimator, file := io.BytesIO())
    return file.getvalue()


def churn():
    categories = make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder())
    columns = make_column_transformer(
        (StandardScaler(), ["age"]),
        (categories, ["home city"]),
        (OneHotEncoder(), ["plan"]),
        (TfidfVectorizer(), "note"),
    )
    search = GridSearchCV(make_pipeline(columns, LogisticRegression()), {}, cv=2)
    return search.fit(FRAME, LABELS)


@pytest.fixture
def load(tmp_path):
    def load(estimator, name="model.joblib"):
        (tmp_path / name).write_bytes(estimator if type(estimator) is bytes else dumped(estimator))
        return cortex.load(tmp_path / name, allow_pickle=True)

    return load


def test_pipeline_answers_as_it_does_itself(serve, tmp_path):
    (tmp_path / "churn.joblib").write_bytes(dumped(model := churn()))
    server = serve(tmp_path / "churn.joblib", "--allow-pickle")
    answers = [
        {"prediction": label, "probabilities": pytest.approx({"goes": goes, "stays": stays})}
        for label, (goes, stays) in zip(
            model.predict(FRAME), model.predict_proba(FRAME), strict=True
        )
    ]
    records = FRAME.to_dict("records")
    assert server.predict(records) == answers
    assert ask_together(server, [[x] for x in records]) == [(200, [each]) for each in answers]
    assert server.predict(FRAME.values[:2].tolist())["prediction"] == list(model.predict(FRAME[:2]))
    summary = server.request("GET", "/predict").json()
    assert server.predict(summary["example"])["prediction"][0] in LABELS
    inputs = summary["signatures"]["churn"]["inputs"]
    types = {name: each["type"] for name, each in inputs.items()}
    assert types == {"age": "float64", "home city": "string", "plan": "int64", "note": "string"}
    rows = {"instances": FRAME[:1].drop(columns="id").to_dict("records")}
    (row,) = server.predict(rows, "/v1/models/churn:predict")["predictions"]
    assert row["probabilities"] == pytest.approx(model.predict_proba(FRAME[:1])[0])
    for wrong, problem in (
        (records[0] | {"home city": "Paris"}, 'has not seen the category \\"Paris'),
        (records[0] | {"age": "old"}, '\\"age\\"'),
        ([[1, 2]], "expected 5 values"),
    ):
        reply = server.post(json=wrong)
        assert reply.status_code == 400 and problem in reply.text


@pytest.mark.parametrize(
    ("estimator", "rows", "target"),
    [
        (LinearSVC(), MATRIX, MATRIX[:, 0] > 0),
        (LinearRegression(), MATRIX, MATRIX[:, :2]),
        (RandomForestRegressor(3), FRAME[["age", "plan"]], MATRIX[:, 1]),
        (KMeans(2), MATRIX, None),
        (PCA(2), MATRIX, None),
        (make_pipeline(TfidfVectorizer(), LogisticRegression()), list(FRAME.note), FRAME.plan),
        (
            HistGradientBoostingClassifier(max_iter=3, categorical_features=["home city"]),
            FRAME[["age", "home city"]],
            FRAME["home city"],
        ),
    ],
    ids=lambda each: type(each).__name__,
)
def test_each_kind_of_estimator_gives_its_own_numbers(load, estimator, rows, target):
    estimator.fit(rows, target)
    name, method = ("output", "transform") if type(estimator) is PCA else ("prediction", "predict")
    with load(estimator) as api:
        payload = rows.to_dict("list") if hasattr(rows, "columns") else rows
        answer, expected = api.predict(payload)[name], getattr(estimator, method)(rows).tolist()
    assert np.asarray(answer) == pytest.approx(np.asarray(expected), abs=1e-12)
    assert type(np.ravel(answer)[0]) is type(np.ravel(expected)[0])


def test_nothing_is_unpickled_without_the_flag(refused, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    (tmp_path / "m.PKL").write_bytes(pickle.dumps(Trap()))
    assert "if you trust it, start with --allow-pickle" in refused(tmp_path / "m.PKL")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (dumped({"model": 1}), "it holds a dict, and not a scikit-learn estimator"),
        (dumped(FRAME), "it holds a DataFrame"),
        (dumped(LinearRegression()), "has not been fitted"),
        (dumped(LinearRegression())[:40], "cannot be loaded .* check that it is whole"),
        (b"c__main__\nMine\n.", "of the script that wrote it"),
        (b"cabsent.part\nMine\n.", "install absent"),
    ],
    ids=range(6),
)
def test_pickle_that_cannot_be_served_says_why(load, content, problem):
    with pytest.raises(cortex.StartError, match=problem):
        load(content)


def test_new_version_is_shadowed_and_promoted(serve, project):
    def version(offset):
        return {"model.joblib": dumped(LinearRegression().fit([[0], [1]], [offset, 2 + offset]))}

    rollout = "rollout: {mode: shadow, share: 1, min_requests: 3, tolerance: 0.5}"
    folder = project(publishing.spec(top=rollout), files=publishing.inside("m/1", version(0)))
    server = serve(folder, "--allow-pickle")
    publishing.publish(folder / "m/2", version(0.25))
    server.until_states({"1": "serving", "2": "shadow"})
    assert [server.predict([1])["prediction"] for _ in range(3)] == [[pytest.approx(2)]] * 3
    server.until_states({"2": "serving"})
    assert server.predict([1])["prediction"] == [pytest.approx(2.25)]


@pytest.mark.parametrize(
    "selection",
    [["b", "c"], [1, -1], [False, True, True], slice(1, None), slice("b", "c")],
    ids=["names", "positions", "mask", "slice", "slice of names"],
)
def test_column_transformer_shows_its_columns_however_it_selects_them(load, selection):
    frame = pd.DataFrame({"a": [1.0, 2.0], "b": ["x", "y"], "c": ["u", "v"]})
    encoder = make_column_transformer((OneHotEncoder(), selection)).fit(frame)
    with load(encoder) as api:
        assert api.predict({"b": ["x"], "c": ["v"]}) == {"output": [[1, 0, 0, 1]]}


def test_missing_value_is_refused_by_name_where_the_model_does_not_handle_it(load):
    columns = make_column_transformer((SimpleImputer(), ["a"]), (StandardScaler(), ["b"]))
    frame = pd.DataFrame(MATRIX[:, :2], columns=["a", "b"])
    model = make_pipeline(columns, LinearRegression()).fit(frame, MATRIX[:, 2])
    with load(model) as api:
        expected = model.predict(pd.DataFrame({"a": [np.nan], "b": [1.0]}))
        assert api.predict({"a": None, "b": 1})["prediction"] == pytest.approx(expected)
        for cell, problem in ((None, "is null"), (np.nan, "is missing"), (np.inf, "too large")):
            with pytest.raises(cortex.HTTPError, match=f'row 1, column "b": .*{problem}'):
                api.predict([{"a": 1, "b": 1}, {"a": None, "b": cell}])


@pytest.mark.parametrize("gap", [None, np.nan, pd.NA], ids=str)
def test_null_is_the_missing_text_of_the_fit(load, gap):
    frame = pd.DataFrame({"city": pd.Series(["a", gap, "b", "b"], dtype=object)})
    imputer = SimpleImputer(missing_values=gap, strategy="most_frequent")
    for first in [imputer] + ["passthrough"] * (gap is not pd.NA):
        model = make_pipeline(first, OneHotEncoder(handle_unknown="ignore"), LinearRegression())
        expected = model.fit(frame, [1, 9, 3, 4]).predict(frame)
        with load(model) as api:
            answer = api.predict({"city": ["a", None, "b", "b"]})
        assert answer["prediction"] == pytest.approx(expected)


def test_unseen_number_is_no_category_among_negative_ones(load):
    model = make_pipeline(OneHotEncoder(handle_unknown="ignore"), LinearRegression())
    with load(model.fit([[-3], [-2]], [0, 2])) as api:
        assert api.predict([[-3], [-2], [7]])["prediction"] == pytest.approx([0, 2, 1])


def test_transformer_passes_text_on_as_text(load):
    frame = pd.DataFrame({"a": [1.0, 3.0], "zip": ["0150", "8001"]})
    model = make_column_transformer((StandardScaler(), ["a"]), remainder="passthrough")
    with load(model.fit(frame)) as api:
        assert api.predict(frame.to_dict("list")) == {"output": [[-1, "0150"], [1, "8001"]]}


def test_missing_values_may_be_refused_or_filled_even_so(project):
    model = make_pipeline(SimpleImputer(), LinearRegression()).fit(FRAME[["age"]], MATRIX[:, 1])
    spec = "predictor: {models: {path: m.joblib}, missing_values: %s}"
    folder = project(spec % "refuse", files={"m.joblib": dumped(model)})
    with cortex.load(folder, allow_pickle=True) as api, pytest.raises(cortex.HTTPError):
        api.predict({"age": None})
    (folder / "cortex.yaml").write_text(spec % "{age: 5}")
    with cortex.load(folder, allow_pickle=True) as api:
        assert api.predict({"age": None}) == api.predict({"age": 5})


def test_model_that_cannot_answer_does_not_load(load):
    scaler, line = StandardScaler().fit(MATRIX), LinearRegression().fit(MATRIX[:, :2], MATRIX[:, 2])
    with pytest.raises(cortex.StartError, match=r"cannot answer .* expecting 2 features"):
        load(make_pipeline(scaler, line))
    del line.intercept_  # as in a pickle from another version
    with pytest.raises(cortex.StartError, match=r"cannot answer .*intercept_"):
        load(line)


def test_step_that_works_in_place_alters_no_answer(load):
    model = make_pipeline(PowerTransformer(copy=False), LogisticRegression())
    voting = VotingClassifier([("only", model)], voting="soft").fit(MATRIX.copy(), LABELS)
    with load(voting) as api:
        answer = api.predict(MATRIX.tolist())
    assert [x["goes"] for x in answer["probabilities"]] == pytest.approx(
        voting.predict_proba(MATRIX.copy())[:, 0]
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("scaler", [StandardScaler, MinMaxScaler, MaxAbsScaler, RobustScaler])
def test_forest_pipeline_runs_without_its_overhead_to_the_last_bit(
    load, monkeypatch, scaler, dtype
):
    random = np.random.default_rng(2)
    numbers = random.normal(50, 20, (2400, 3)).round(1).astype(dtype)
    numbers[random.random(numbers.shape) < 0.1] = np.nan
    frame = pd.DataFrame(numbers).add_prefix("x").assign(city=random.choice(["a", "b"], 2400))
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), scaler()), ["x0", "x1", "x2"]), (OneHotEncoder(), ["city"])
    )
    model = make_pipeline(columns, RandomForestClassifier(6, random_state=0))
    model.fit(frame[:200], random.integers(3, size=200))
    labels, probabilities = model.predict(frame), model.predict_proba(frame)
    with load(model) as api:
        monkeypatch.delattr(ColumnTransformer, "transform")
        monkeypatch.setattr(RandomForestClassifier, "predict_proba", None)
        answer = api.predict(frame.to_dict("list"))
    assert answer["prediction"] == labels.tolist()
    assert [list(each.values()) for each in answer["probabilities"]] == probabilities.tolist()


def test_pipeline_runs_once_for_the_label_and_the_probabilities(load, monkeypatch):
    model = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(FRAME.note, FRAME.plan)
    calls = []

    def count(kind, name):
        method = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *given: calls.append(name) or method(*given))

    with load(model) as api:
        count(TfidfVectorizer, "transform")
        count(LogisticRegression, "decision_function")
        assert api.predict(["not happy"])["prediction"] == [2]
    assert calls == ["transform", "decision_function"]


def test_model_that_refuses_made_up_numbers_still_loads(load):
    far = RadiusNeighborsClassifier(0.5).fit(MATRIX + 100, LABELS)
    shares = expit(MATRIX)
    odds = make_pipeline(FunctionTransformer(logit), LogisticRegression()).fit(shares, LABELS)
    for model, rows in ((far, MATRIX + 100), (odds, shares)):
        with load(model) as api:
            assert api.predict(rows.tolist())["prediction"] == model.predict(rows).tolist()


def test_version_with_a_custom_step_may_follow_one_without(serve, project):
    def version(*first):
        model = make_pipeline(*first, LinearRegression()).fit(FRAME[["age"]], FRAME.age)
        return {"model.joblib": dumped(model)}

    folder = project(publishing.spec(), files=publishing.inside("m/1", version()))
    server = serve(folder, "--allow-pickle")
    publishing.publish(folder / "m/2", version(FunctionTransformer(np.nan_to_num)))
    server.until_states({"2": "serving"})
    assert server.predict({"age": None}) == {"prediction": [pytest.approx(0)]}


@pytest.mark.parametrize(
    ("cells", "problem"),
    [
        ({"joined": "2/12/2024"}, "send dates like 2024-01-31"),
        ({"joined": "2024-02-30"}, 'column "joined" has an invalid date'),
        ({"age": np.inf}, 'column "age": .* is too large'),
    ],
)
def test_error_from_a_step_that_reads_dates_names_the_cause(load, cells, problem):
    model, rows = estimators.fitted("function-of-dates")
    with load(model) as api, pytest.raises(cortex.HTTPError, match=problem):
        api.predict(estimators.as_json(rows)[0] | cells)
