"""A table with gaps and text gets the estimator's own answers on every protocol."""

import json
import pickle
import shlex

import jsonschema
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction import DictVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from tests.support.grpc_caller import PREDICTIONS, V2
from tests.support.shared_server import shared_server

FRAME = pd.DataFrame(
    {
        "unused": [9, 8, 7, 6],
        "age": [31.0, np.nan, 45.0, 27.0],
        "home city": ["Oslo", "Bern", np.nan, "Oslo"],
        "plan": [1, 2, 2, 3],
    }
)
ROWS = json.loads(FRAME.to_json(orient="values"))
RECORDS = json.loads(FRAME.to_json(orient="records"))
NUMBERS = FRAME[["age", "plan"]]
FEATURES = [{"city": "Oslo", "n": 1}, {"city": "Bern", "n": 2}, {"city": "Oslo", "n": 4}, {"n": 3}]
TARGET = [1.0, 5.0, 2.0, 9.0]


def pipeline(numbers, texts, last):
    encoder = OneHotEncoder(handle_unknown="ignore")
    return make_pipeline(
        make_column_transformer((SimpleImputer(), numbers), (encoder, texts)), last
    )


FITTED = {
    "frame": (pipeline(["age"], ["home city", "plan"], Ridge()), FRAME),
    "mixed": (pipeline([1], [2], Ridge()), FRAME.to_numpy()),
    "matrix": (make_pipeline(SimpleImputer(), Ridge()), NUMBERS.to_numpy()),
    "records": (make_pipeline(DictVectorizer(), Ridge()), FEATURES),
}
EXPECTED = {name: x.fit(rows, TARGET).predict(rows) for name, (x, rows) in FITTED.items()}
PAIR = pd.DataFrame({"a": [1.0, 2.0, 3.0, 5.0], "b": [4.0, 1.0, 7.0, 2.0]})
ONLY_B = make_pipeline(make_column_transformer((SimpleImputer(), ["b"])), Ridge()).fit(PAIR, TARGET)
CLASSIFIER = pipeline(["age"], ["home city"], LogisticRegression()).fit(FRAME, list("abab"))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    estimators = {name: x for name, (x, _) in FITTED.items()} | {"classifier": CLASSIFIER}
    estimators |= {"pair": Ridge().fit(PAIR, TARGET), "only_b": ONLY_B}
    files = {f"m/{name}/m.pkl": pickle.dumps(x) for name, x in estimators.items()}
    files["cortex.yaml"] = "predictor: {models: {dir: m}}"
    with shared_server(tmp_path_factory, files, "--allow-pickle") as server:
        yield server


def check(model, predictions, rows=slice(None)):
    np.testing.assert_allclose(predictions, EXPECTED[model][rows], rtol=1e-9)


def v2_column(name, series):
    """Return a column as MLServer's pandas codec writes it: as JSON, unless all is text."""
    cells = json.loads(series.to_json(orient="values"))
    column = {"name": name, "shape": [len(cells), 1], "data": cells}
    if series.dtype.kind in "if":
        return column | {"datatype": "INT64" if series.dtype.kind == "i" else "FP64"}
    if None in cells:
        column |= {"data": list(map(json.dumps, cells)), "parameters": {"content_type": "pd_json"}}
    return column | {"datatype": "BYTES"}


def v2_frame(frame):
    inputs = [v2_column(name, series) for name, series in frame.items()]
    return {"inputs": inputs, "parameters": {"content_type": "pd"}}


def v2_tensor(datatype, rows):
    shape = list(np.array(rows, object).shape)
    return {"inputs": [{"name": "input-0", "datatype": datatype, "shape": shape, "data": rows}]}


def with_nulls(frame):
    return json.loads(frame.to_json(orient="values"))


@pytest.mark.parametrize(
    ("model", "body"),
    [
        ("frame", v2_frame(FRAME.iloc[:, ::-1].assign(id=1))),
        ("mixed", v2_frame(FRAME)),
        ("matrix", v2_frame(NUMBERS)),
        ("frame", v2_tensor("BYTES", ROWS)),
        ("mixed", v2_tensor("BYTES", ROWS)),
        ("matrix", v2_tensor("FP64", with_nulls(NUMBERS))),
        ("records", v2_tensor("BYTES", list(map(json.dumps, FEATURES)))),
    ],
)
def test_open_inference(server, model, body):
    check(model, server.predict(body, f"/v2/models/{model}/infer")["outputs"][0]["data"])


def test_open_inference_with_nulls_among_text(server):
    inputs = [v2_column(name, series) for name, series in FRAME.items()]
    inputs[2] = {
        "name": "home city",
        "datatype": "BYTES",
        "shape": [4],
        "data": [x[2] for x in ROWS],
    }
    check(
        "frame", server.predict({"inputs": inputs}, "/v2/models/frame/infer")["outputs"][0]["data"]
    )


def test_open_inference_takes_columns_for_a_matrix_only_from_a_frame(server):
    reply = server.post("/v2/models/matrix/infer", json={"inputs": v2_frame(NUMBERS)["inputs"]})
    assert 'missing input "input"' in reply.json()["error"]


@pytest.mark.parametrize("model", ["frame", "mixed"])
def test_open_inference_over_grpc(server, model):
    def column(name, datatype, shape, data, parameters={}):  # noqa: B006
        cells = [np.nan if x is None else x.encode() if type(x) is str else x for x in data]
        typed = {key: {"string_param": x} for key, x in parameters.items()}
        contents = {f"{datatype.lower()}_contents": cells}
        about = {"name": name, "datatype": datatype, "shape": shape}
        return about | {"contents": contents, "parameters": typed}

    request = {
        "model_name": model,
        "inputs": [column(**each) for each in v2_frame(FRAME)["inputs"]],
        "parameters": {"content_type": {"string_param": "pd"}},
    }
    check(model, server.grpc.call(V2, "ModelInfer", request).outputs[0].contents.fp64_contents)


@pytest.mark.parametrize(
    ("model", "body"),
    [
        ("frame", {"instances": RECORDS}),
        ("frame", {"instances": ROWS}),
        ("frame", {"inputs": ROWS}),
        ("frame", {"inputs": {x: with_nulls(FRAME[[x]]) for x in FRAME}}),
        ("mixed", {"instances": ROWS}),
        ("matrix", {"instances": with_nulls(NUMBERS)}),
        ("records", {"instances": FEATURES}),
        ("records", {"inputs": {"input": FEATURES}}),
    ],
)
def test_tf_serving(server, model, body):
    (predictions,) = server.predict(body, f"/v1/models/{model}:predict").values()
    check(model, predictions)


def test_tf_serving_over_grpc(server):
    shape = {"dim": [{"size": 2}, {"size": 1}]}
    inputs = {
        "age": {"dtype": 2, "tensor_shape": shape, "double_val": [31, np.nan]},
        "home city": {"dtype": 7, "tensor_shape": shape, "string_val": [b"Oslo", b"Bern"]},
        "plan": {"dtype": 9, "tensor_shape": shape, "int64_val": [1, 2]},
    }
    reply = server.grpc.call(
        PREDICTIONS, "Predict", {"model_spec": {"name": "frame"}, "inputs": inputs}
    )
    check("frame", reply.outputs["prediction"].double_val, slice(2))


@pytest.mark.parametrize(
    ("model", "data"),
    [
        ("frame", {"names": list(FRAME)[::-1], "ndarray": [row[::-1] for row in ROWS]}),
        ("frame", {"ndarray": ROWS}),
        ("mixed", {"names": list(FRAME), "ndarray": ROWS}),
        ("matrix", {"ndarray": with_nulls(NUMBERS)}),
        ("records", {"names": ["city", "n"], "ndarray": with_nulls(pd.DataFrame(FEATURES))}),
    ],
)
def test_seldon(server, model, data):
    reply = server.predict({"data": data}, f"/api/v1.0/predictions?model={model}")
    check(model, reply["data"]["ndarray"])


@pytest.mark.parametrize(
    ("model", "frame"),
    [("frame", FRAME), ("mixed", FRAME), ("matrix", NUMBERS), ("records", pd.DataFrame(FEATURES))],
)
def test_csv_and_split(server, model, frame):
    as_csv = {"data": frame.to_csv(), "headers": {"Content-Type": "text/csv"}}
    as_split = {"json": {"dataframe_split": json.loads(frame.to_json(orient="split"))}}
    for body in (as_csv, as_split):
        check(model, server.post(f"/predict?model={model}", **body).json()["prediction"])
        check(model, server.post(f"/invocations?model={model}", **body).json()["predictions"])


def test_invocations_give_only_the_labels_of_a_classifier(server):
    reply = server.predict({"dataframe_records": RECORDS}, "/invocations?model=classifier")
    assert reply == {"predictions": CLASSIFIER.predict(FRAME).tolist()}


@pytest.mark.parametrize("model", FITTED)
def test_metadata_lists_every_input(server, model):
    names = ["age", "home city", "plan"] if model == "frame" else ["input"]
    inputs = server.request("GET", f"/v2/models/{model}").json()["inputs"]
    assert [each["name"] for each in inputs] == names
    metadata = server.request("GET", f"/v1/models/{model}/metadata").json()["metadata"]
    signature = metadata["signature_def"]["signature_def"]["serving_default"]
    assert sorted(signature["inputs"]) == names


def test_openapi_allows_nulls_and_tables(server):
    operation = server.request("GET", "/openapi.json").json()["paths"]["/predict"]["post"]
    content = operation["requestBody"]["content"]
    assert "text/csv" in content
    for body in (RECORDS, RECORDS[2], {"dataframe_split": {"columns": list(FRAME), "data": ROWS}}):
        jsonschema.validate(body, content["application/json"]["schema"])


@pytest.mark.parametrize(
    ("model", "body"), [("frame", RECORDS), ("mixed", ROWS), ("records", FEATURES)]
)
def test_console_snippets_work(server, model, body):
    draft = {"url": "http://server", "body": json.dumps(body), "model": model}
    snippets = server.predict(draft, "/console/snippets")
    for name in ("V2", "TF Serving"):
        words = shlex.split(snippets[name].replace("\\\n", ""))
        outputs = server.post(words[1].removeprefix(draft["url"]), data=words[-1]).json()["outputs"]
        check(model, outputs[0]["data"] if name == "V2" else outputs)


def test_one_column_under_a_wrong_name_is_not_taken_for_a_row(server):
    column = {"name": "A", "datatype": "FP64", "shape": [2], "data": [1, 2]}
    reply = server.post("/v2/models/pair/infer", json={"inputs": [column]})
    assert 'missing input "b"' in reply.json()["error"]
    reply = server.post("/v1/models/pair:predict", json={"inputs": {"c": [1, 2]}})
    assert 'missing input "a", "b"' in reply.json()["error"]


def test_two_instances_are_not_taken_for_one_row(server):
    reply = server.post("/v1/models/pair:predict", json={"instances": [1, 2]})
    assert reply.json()["error"] == 'instance 0: expected the inputs "a", "b", got 1'


def test_seldon_matches_the_only_used_column_in_any_case(server):
    data = {"names": ["B", "A"], "ndarray": PAIR[["b", "a"]].to_numpy().tolist()}
    reply = server.predict({"data": data}, "/api/v1.0/predictions?model=only_b")
    np.testing.assert_allclose(np.ravel(reply["data"]["ndarray"]), ONLY_B.predict(PAIR))
