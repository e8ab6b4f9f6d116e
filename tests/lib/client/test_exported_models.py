"""Models from real training libraries answer over HTTP as ONNX Runtime does directly."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import cortex

random = np.random.default_rng(0)
X = random.normal(size=(120, 4)).astype(np.float32)
LABELS = (X[:, 0] + X[:, 1] > 0).astype(int) + (X[:, 2] > 1)
AMOUNTS = X @ np.float32([1, -2, 0.5, 3])


def export(library, task):
    target = LABELS if task == "classifier" else AMOUNTS
    if library == "scikit-learn":
        from skl2onnx import to_onnx
        from sklearn.ensemble import RandomForestClassifier
        from sklearn.linear_model import Ridge

        model = RandomForestClassifier(5, random_state=0) if task == "classifier" else Ridge()
        return to_onnx(model.fit(X, target), X[:1], target_opset=17)

    import onnxmltools
    from onnxmltools.convert.common.data_types import FloatTensorType

    types = [("X", FloatTensorType([None, 4]))]
    if library == "lightgbm":
        import lightgbm

        kind = lightgbm.LGBMClassifier if task == "classifier" else lightgbm.LGBMRegressor
        model = kind(n_estimators=5, verbose=-1, n_jobs=1).fit(X, target)
        return onnxmltools.convert_lightgbm(model, initial_types=types)

    import xgboost

    kind = xgboost.XGBClassifier if task == "classifier" else xgboost.XGBRegressor
    return onnxmltools.convert_xgboost(
        kind(n_estimators=5, n_jobs=1).fit(X, target), initial_types=types
    )


def directly(model, feed):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # as served below: trees are summed in the threads' order
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return dict(zip([x.name for x in session.get_outputs()], session.run(None, feed), strict=True))


@pytest.fixture
def served(project, serve):
    def served(model):
        spec = "predictor: {model: m.onnx, missing_values: nan, compute_threads: 1}"
        return serve(project(spec, files={"m.onnx": model.SerializeToString()}))

    return served


def assert_same(reply, outputs):
    assert list(reply) == list(outputs)
    for name, expected in outputs.items():
        if isinstance(expected, list):
            assert reply[name] == [{str(key): p for key, p in row.items()} for row in expected]
        else:
            np.testing.assert_array_equal(
                np.array(reply[name], expected.dtype), expected, strict=True
            )


@pytest.mark.parametrize("task", ["classifier", "regressor"])
@pytest.mark.parametrize("library", ["scikit-learn", "lightgbm", "xgboost"])
def test_exported_model(served, library, task):
    model = export(library, task)
    server = served(model)
    assert_same(server.predict(X.tolist()), directly(model, {"X": X}))
    assert_same(server.predict({"X": X[0].tolist()}), directly(model, {"X": X[:1]}))
    gap = directly(model, {"X": np.float32([[np.nan, 1, 2, 3]])})
    assert_same(server.predict([[None, 1, 2, 3]]), gap)
    assert not any(server.predict([]).values())
    assert "batching is off" not in server.log


def test_probabilities_as_maps(served):
    from skl2onnx import to_onnx
    from sklearn.linear_model import LogisticRegression

    classifier = LogisticRegression().fit(X[:, :2], LABELS > 0)
    classifier.classes_ = np.array([0, 1])
    reply = served(to_onnx(classifier, X[:1, :2], target_opset=17)).predict([[0, 0]])
    no, yes = classifier.predict_proba([[0, 0]])[0]
    assert reply == {
        "output_label": [int(yes > no)],
        "output_probability": [
            {"0": pytest.approx(no, abs=1e-6), "1": pytest.approx(yes, abs=1e-6)}
        ],
    }


def test_pipeline_over_text_and_number_columns(served):
    from skl2onnx import to_onnx
    from sklearn.compose import make_column_transformer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    cities = np.array(["Oslo", "Zürich", "00123"], object)[LABELS]
    frame = pd.DataFrame({"age": np.arange(120), "income (k)": X[:, 0], "home city": cities})
    frame = frame.astype({"home city": object})
    columns = make_column_transformer(
        (StandardScaler(), [1]),
        (OneHotEncoder(handle_unknown="ignore"), [2]),
        (StandardScaler(), [0]),
    )
    pipeline = make_pipeline(columns, LogisticRegression()).fit(
        frame, np.where(LABELS, "stay", "go")
    )
    model = to_onnx(pipeline, frame[:1], target_opset=17)
    names = [each.name for each in model.graph.input]
    assert names == ["age", "income__k_", "home_city"]
    feed = {name: frame[[column]].to_numpy() for name, column in zip(names, frame, strict=True)}
    expected = directly(model, feed)

    server = served(model)
    assert_same(server.predict(frame.to_dict("list")), expected)
    records = server.predict(frame.to_dict("records"))
    assert_same({name: [record[name] for record in records] for name in expected}, expected)
    assert [record["output_label"] for record in records] == list(pipeline.predict(frame))
    assert server.predict([]) == []
    assert "batching is off" not in server.log


def test_missing_value_reaches_a_graph_that_handles_it_and_no_other(project):
    from skl2onnx import to_onnx
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline

    def load(model):
        files = {"m.onnx": model.SerializeToString()}
        return cortex.load(project("predictor: {model: m.onnx}", files=files))

    frame = pd.DataFrame(X[:, :3], columns=["a", "b", "c"])
    columns = make_column_transformer((SimpleImputer(), ["a", "b"]), remainder="passthrough")
    pipeline = make_pipeline(columns, Ridge()).fit(frame, AMOUNTS)
    expected = pipeline.predict(frame[:1].assign(a=np.nan))
    with load(to_onnx(pipeline, frame[:1], target_opset=17)) as api:
        (answer,) = api.predict([frame.iloc[0].to_dict() | {"a": None}])
        assert answer["variable"] == pytest.approx(expected[0], abs=1e-5)
        with pytest.raises(cortex.HTTPError, match='"c": is null'):
            api.predict([frame.iloc[0].to_dict() | {"c": None}])
    with load(booster := export("lightgbm", "regressor")) as api:
        gap = directly(booster, {"X": np.float32([[np.nan, 1, 2, 3]])})
        assert_same(api.predict([[None, 1, 2, 3]]), gap)
