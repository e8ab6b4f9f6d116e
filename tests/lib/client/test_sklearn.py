import io
import pickle

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.cluster import KMeans
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import LinearSVC

import cortex
from tests.support import publishing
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
        (dumped(LinearRegression()), "has not been fitted"),
        (dumped(LinearRegression())[:40], "cannot be loaded .* check that it is whole"),
        (b"c__main__\nMine\n.", "of the script that wrote it"),
        (b"cabsent.part\nMine\n.", "install absent"),
    ],
    ids=range(5),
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
