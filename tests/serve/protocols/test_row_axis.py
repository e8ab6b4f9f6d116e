"""Outputs are cut into records only along an axis that is known to hold the rows."""

import json

import numpy as np
import pytest
from onnx import helper
from skl2onnx import to_onnx
from sklearn.ensemble import RandomForestClassifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.tree import DecisionTreeClassifier

from tests.compat.seldon.test_codecs import request_frame
from tests.compat.seldon.test_serving import frames
from tests.support.grpc_caller import PREDICTIONS
from tests.support.models import graph, tensor
from tests.support.server import CORTEX
from tests.support.shared_server import shared_server

ROWS = [[1.0, 2.0, 3.0], [4.0, 5.0, 6.0], [7.0, 8.0, 9.0]]
STACK = [
    helper.make_node("Neg", ["x"], ["minus"]),
    helper.make_node("Unsqueeze", ["x", "first"], ["a"]),
    helper.make_node("Unsqueeze", ["minus", "first"], ["b"]),
    helper.make_node("Concat", ["a", "b"], ["y"], axis=0),
]


def model(nodes, takes, gives):
    outputs = [tensor(name, shape=shape) for name, shape in gives.items()]
    return graph(nodes, [tensor("x", shape=takes)], outputs, first=np.int64([0]))


def exported(classifier):
    classifier.fit(ROWS, [[0, 1], [1, 2], [2, 0]])
    return to_onnx(classifier, np.float32(ROWS), options={"zipmap": False}).SerializeToString()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    transpose = [helper.make_node("Transpose", ["x"], ["y"])]
    sums = [helper.make_node("ReduceSum", ["x", "first"], ["y"], keepdims=0)]
    two = [*STACK, helper.make_node("Identity", ["x"], ["same"])]
    graphs = {
        "named": model(two, ["N", 3], {"same": ["N", 3], "y": [2, "N", 3]}),
        "single": model(STACK, ["N", 3], {"y": [2, "N", 3]}),
        "unnamed": model(two, [None, 3], {"same": [None, 3], "y": [2, None, 3]}),
        "undeclared": model(STACK, None, {"y": None}),
        "open": model(transpose, [None, None], {"y": [None, None]}),
        "transposed": model(transpose, ["N", 3], {"y": [3, "N"]}),
        "kept": model([helper.make_node("Neg", ["x"], ["y"])], [None, None], {"y": [None, None]}),
        "sums": model(sums, ["N", 3], {"y": [3]}),
        "forest": exported(RandomForestClassifier(2)),
        "sequence": exported(MultiOutputClassifier(DecisionTreeClassifier())),
    }
    files = {f"m/{name}/m.onnx": each for name, each in graphs.items()}
    files["cortex.yaml"] = "predictor: {models: {dir: m}}"
    with shared_server(tmp_path_factory, files) as server:
        yield server


def both_targets(row):
    return [row, [-x for x in row]]


@pytest.mark.parametrize("count", [1, 2, 3])
def test_each_record_gets_its_own_values_from_the_axis_that_is_named_as_the_rows(server, count):
    rows = ROWS[:count]
    expected = [{"same": row, "y": both_targets(row)} for row in rows]
    assert server.predict([{"x": row} for row in rows], "/predict?model=named") == expected
    reply = server.predict({"instances": rows}, "/v1/models/named:predict")
    assert reply == {"predictions": expected}
    reply = server.predict({"instances": rows}, "/v1/models/single:predict")
    assert reply == {"predictions": [both_targets(row) for row in rows]}
    reply = server.predict({"inputs": rows}, "/v1/models/single:predict")
    assert reply == {"outputs": np.stack([rows, np.negative(rows)]).tolist()}


@pytest.mark.parametrize(
    ("name", "count"),
    [("unnamed", 2), ("undeclared", 2), ("open", 3), ("sums", 3), ("forest", 2), ("sequence", 2)],
)
def test_first_axis_that_only_happens_to_be_as_long_as_the_records_is_refused(server, name, count):
    rows = ROWS[:count]
    for reply in (
        server.post(f"/predict?model={name}", json=[{"x": row} for row in rows]),
        server.post(f"/v1/models/{name}:predict", json={"instances": rows}),
    ):
        assert reply.status_code == 400
        assert f"one row for each of the {count} sent; send " in reply.json()["error"]
    assert server.predict({"x": rows}, f"/predict?model={name}")


def test_square_output_is_cut_if_the_graph_shows_where_its_rows_are(server):
    records = server.predict([{"x": row} for row in ROWS], "/predict?model=kept")
    assert records == [{"y": both_targets(row)[1]} for row in ROWS]


def test_classify_and_regress_give_each_example_its_own_values_or_refuse(server):
    body = {"examples": [{"x": row} for row in ROWS]}
    results = server.predict(body, "/v1/models/transposed:classify")["results"]
    assert [[score for _, score in each] for each in results] == ROWS
    for path in ("open:classify", "sums:regress"):
        assert "one row for each" in server.post(f"/v1/models/{path}", json=body).json()["error"]
    examples = [{"features": {"feature": {"x": {"float_list": {"value": x}}}}} for x in ROWS]
    request = {"model_spec": {"name": "sums"}, "input": {"example_list": {"examples": examples}}}
    assert "one row for each" in server.grpc.refusal(PREDICTIONS, "Regress", request)[1]


def test_job_that_is_told_to_batch_gives_each_row_its_own_values(launch, project, tmp_path):
    files = {"m.onnx": model(STACK, ["N", 3], {"y": [2, "N", 3]})}
    files["in.jsonl"] = "".join(f"{row}\n" for row in ROWS[:2])
    folder = project("predictor: {models: {path: m.onnx}}\nbatching: on", files=files)
    places = f"--input={folder}/in.jsonl", f"--output={tmp_path}/out"
    assert launch(folder, *places, command=(CORTEX, "job", "submit")).wait() == 0
    (results,) = tmp_path.glob("out/results-*")
    values = [json.loads(line)["result"]["y"] for line in results.read_text().splitlines()]
    assert np.reshape(values, (2, 2, 3)).tolist() == [both_targets(row) for row in ROWS[:2]]


def test_predictors_matrix_for_each_target_is_not_cut_into_rows(serve, project):
    code = """
        class PythonPredictor:
            def predict(self, payload):
                return {"same": payload, "y": [payload, -payload]}
    """
    server = serve(
        project("name: p\npredictor: {path: predictor.py}", code), "--flatbuffers-port=0"
    )
    reply = server.post("/v1/models/p:predict", json={"instances": ROWS[:2]})
    assert reply.json()["error"].startswith('output "y" has the shape [2, 2, 3]')
    frame = request_frame(np.array(ROWS[:2]), [])
    with frames(server) as exchange:
        _, problem = exchange(len(frame).to_bytes(4, "little") + frame)
    assert 'output "y" has the shape [2, 2, 3]' in problem
