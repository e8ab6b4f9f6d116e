"""`/invocations` and `/ping`, as MLflow's clients and SageMaker call them."""

import subprocess
import sys

import numpy as np
import pytest

from tests.support import models
from tests.support.in_process import answer
from tests.support.process import free_port
from tests.support.server import ROOT
from tests.support.shared_server import shared_server

PEOPLE = models.echo(
    models.tensor("age", "int64", [None, 1]), models.tensor("city", "O", [None, 1])
)
SPLIT = {"columns": ["city", "age"], "data": [["Oslo, N", 31], ["Bern", 45]]}
RECORDS = [{"city": "Oslo, N", "age": 31}, {"city": "Bern", "age": 45}]
CSV = '\ufeffcity,age\r\n"Oslo, N",31\r\nBern,45\r\n'.encode()
AS_CSV = {"Content-Type": "text/csv"}
KEY = {"Authorization": "Bearer " + "k" * 32}
ECHO = """
class PythonPredictor:
    def predict(self, payload, query_params):
        if payload == "fail":
            raise KeyError("secret")
        return dict(query_params) or (repr(payload) if type(payload) is bytes else payload)
"""
TYPED = """
from dataclasses import dataclass

@dataclass
class Person:
    zip: str
    age: int

class PythonPredictor:
    def predict(self, payload: Person):
        return {"zip": payload.zip, "next": payload.age + 1}
"""


def test_model_with_no_code(model_app):
    client = model_app(PEOPLE)
    rows = [{"age_out": 31, "city_out": "Oslo, N"}, {"age_out": 45, "city_out": "Bern"}]
    columns = {"age_out": [[31], [45]], "city_out": [["Oslo, N"], ["Bern"]]}
    for body in ({"dataframe_split": SPLIT}, {"dataframe_records": RECORDS, "params": {"k": 1}}):
        assert client.post("/invocations", json=body).json == {"predictions": rows}
    for body in ({"instances": RECORDS}, {"inputs": [[31, "Oslo, N"], [45, "Bern"]]}):
        assert client.post("/invocations", json=body).json == {"predictions": columns}
    assert client.post("/invocations", data=CSV, headers=AS_CSV).json == {"predictions": rows}
    reply = client.post("/invocations", data=CSV, headers=AS_CSV | {"Accept": "text/csv"})
    assert (reply.mimetype, reply.text) == ("text/csv", '31,"Oslo, N"\n45,Bern\n')
    assert client.post("/predict", data=CSV, headers=AS_CSV).json == columns
    assert answer(client, {"dataframe_split": SPLIT}) == columns
    assert answer(client, {"dataframe_records": RECORDS}) == rows


@pytest.mark.parametrize(
    ("path", "body", "status", "code", "message"),
    [
        ("", {"inputs": [], "instances": []}, 400, "BAD_REQUEST", "expected one of"),
        ("", {"inputs": RECORDS, "params": 1}, 400, "BAD_REQUEST", '"params": expected an object'),
        ("", {"dataframe_records": [{"age": 1}]}, 400, "BAD_REQUEST", 'missing column "city"'),
        ("?version=9", {"inputs": RECORDS}, 404, "RESOURCE_DOES_NOT_EXIST", "9"),
    ],
)
def test_errors(model_app, path, body, status, code, message):
    reply = model_app(PEOPLE).post(f"/invocations{path}", json=body)
    assert (reply.status_code, reply.json["error_code"]) == (status, code)
    assert message in reply.json["message"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    files = {"cortex.yaml": "predictor: {path: predictor.py}", "predictor.py": ECHO}
    with shared_server(tmp_path_factory, files, env={"CORTEX_API_KEYS": "k" * 32}, grpc=False) as x:
        yield x


def test_predictor_gets_a_table_as_records(server):
    def invoke(headers={}, **body):  # noqa: B006
        return server.post("/invocations", headers=KEY | headers, **body).json()

    assert invoke(json={"dataframe_split": SPLIT}) == {"predictions": RECORDS}
    assert invoke(AS_CSV, data=CSV) == {"predictions": RECORDS}
    assert invoke(AS_CSV, data="1,a\n2.5,") == {"predictions": [[1, "a"], [2.5, None]]}
    assert invoke(json={"inputs": {"x": [1]}}) == {"predictions": {"x": [1]}}
    assert invoke(json={"prompt": "hi"}) == {"prompt": "hi"}
    assert invoke(json={"x": 1}) == {"predictions": {"x": 1}}
    params = {"inputs": 1, "params": {"k": 2, "mode": "fast"}}
    assert invoke(json=params) == {"predictions": {"k": "2", "mode": "fast"}}
    assert server.post(data="a\n1", headers=KEY | AS_CSV).json() == repr(b"a\n1")
    failure = invoke(json={"inputs": "fail"})
    assert failure["error_code"] == "INTERNAL_ERROR"
    assert "secret" not in failure["message"]


def test_csv_reply_has_each_key_in_one_column(server):
    body = {"inputs": [{"a": 1, "b": 2}, {"b": 4, "a": 3}, {"b": 6}]}
    reply = server.post("/invocations", json=body, headers=KEY | {"Accept": "text/csv"})
    assert reply.text == "1,2\n3,4\n,6\n"


def test_params_have_limits(server):
    body = {"inputs": 1, "params": dict.fromkeys(range(1001), 0)}
    assert server.post("/invocations", json=body, headers=KEY).status_code == 413
    deep = '{"inputs": 1, "params": {"a": %s}}' % ("[" * 300 + "]" * 300)
    assert server.post("/invocations", data=deep, headers=KEY).status_code == 400


def test_invocations_need_the_key_and_are_counted_but_ping_is_open(server):
    reply = server.post("/invocations", json={"inputs": 1})
    assert (reply.status_code, reply.json()["error_code"]) == (401, "UNAUTHENTICATED")
    assert server.status("/ping") == 200
    server.until('cortex_requests_total{code="401"}', 1)


def test_predictor_of_one_record(serve, project):
    server = serve(project("predictor: {path: predictor.py}", TYPED))
    reply = server.post("/invocations", data="age,zip\n31,10115", headers=AS_CSV)
    assert reply.json() == {"predictions": [{"zip": "10115", "next": 32}]}
    reply = server.post("/invocations", data="Age,ZIP,2024\n31,10115,5", headers=AS_CSV)
    assert reply.json() == {"predictions": [{"zip": "10115", "next": 32}]}
    reply = server.post("/invocations", data="age,zip\n31,1\n45,2", headers=AS_CSV)
    assert "one row in each request" in reply.json()["message"]


@pytest.mark.parametrize(
    ("has_spec", "names_folder", "factor"), [(False, True, 2), (True, True, 2), (True, False, 3)]
)
def test_entry_point_under_sagemaker(serve, tmp_path, has_spec, names_folder, factor):
    files = {"model/model.onnx": models.times(2), "own.onnx": models.times(3)}
    models.write_files(tmp_path, files)
    env = {
        "CORTEX_SERVING_PORT": "not a port",
        "SAGEMAKER_BIND_TO_PORT": str(free_port()),
        "TMPDIR": str(tmp_path),
        "SM_MODEL_DIR": str(tmp_path / "model") if names_folder else None,
        "CORTEX_API_SPEC": str(tmp_path / "own.onnx") if has_spec else None,
    }
    server = serve("serve", command=[ROOT / "cortex/serve/run.sh"], env=env)
    assert server.status("/ping") == 200
    health_check = [sys.executable, "-I", ROOT / "cortex/serve/health.py"]
    subprocess.run(health_check, env={key: x for key, x in env.items() if x}, check=True)
    reply = server.post("/invocations", json={"inputs": [1.5]}, headers={"Accept": "text/csv"})
    assert np.float32(reply.text) == 1.5 * factor
