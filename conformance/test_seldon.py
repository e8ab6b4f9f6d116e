"""A class gives the same replies under Cortex Serve as under seldon-core's own server."""

import json
import subprocess
from contextlib import ExitStack
from pathlib import Path

import grpc
import pytest
from google.protobuf.json_format import ParseDict

from conformance.environments import program
from cortex.lib.protos.messages import POOL, message
from tests.support import models
from tests.support.process import TIMEOUT
from tests.support.server import Server
from tests.support.statsd import StatsdSink

HERE = Path(__file__).with_name("seldon")
PARAMETERS = [("factor", "2", "INT"), ("label", "x", "STRING"), ("is_on", "No", "BOOL")]
VARIABLES = {
    "Full": {
        "PREDICTIVE_UNIT_PARAMETERS": json.dumps(
            [{"name": name, "value": value, "type": kind} for name, value, kind in PARAMETERS]
        ),
        "PREDICTIVE_UNIT_ID": "node",
        "PREDICTIVE_UNIT_IMAGE": "registry:5000/image:2",
        "MODEL_METADATA": "platform: given\ncustom: {by: us}",
    },
    "Plain": {},
    "Raw": {},
}

ROWS = {"data": {"names": ["a", "b"], "ndarray": [[1, 2]]}}
TENSOR = {"data": {"tensor": {"shape": [2, 1], "values": [1, 0.1]}}}
META = {"puid": "p", "requestPath": {"before": "image"}, "routing": {"node": 1}}
META["metrics"] = [{"key": "earlier", "type": "GAUGE", "value": 1}]
PAYLOADS = [
    *(ROWS, TENSOR, {"strData": "é"}, {"binData": "AP8="}, {"jsonData": {"a": [1, None]}}),
    *({"data": {"ndarray": x}} for x in ([], [0.5], [["a", 1]], [True], [[None, 1]])),
]
RESULTS = (
    *("float32", "non-finite", "integers", "booleans", "strings", "list", "records", "empty"),
    *("dict", "text", "bytes", "number", "tuple", "none", "response", "bad metric", "refusal"),
    *("failure", "teapot"),
)
FEEDBACK = {"request": ROWS, "response": {"meta": META}, "reward": 0.5, "truth": TENSOR}
METHODS = {
    "/predict": ("Model", "Predict"),
    "/api/v1.0/predictions": ("Seldon", "Predict"),
    "/send-feedback": ("Generic", "SendFeedback"),
    "/transform-input": ("Transformer", "TransformInput"),
    "/transform-output": ("OutputTransformer", "TransformOutput"),
    "/route": ("Router", "Route"),
    "/aggregate": ("Combiner", "Aggregate"),
}


def asking_for(result, payload):
    """Return a message whose tags choose a result from `RESULTS` in seldon/Full.py."""
    return payload | {"meta": META | {"tags": {"give": result, "v": "asked"}}}


CASES = [
    *(("/predict", payload) for payload in (*PAYLOADS, {})),
    *(("/predict", asking_for("arguments", payload)) for payload in PAYLOADS),
    *(
        ("/api/v1.0/predictions", asking_for(x, payload))
        for x in RESULTS
        for payload in PAYLOADS[:3]
    ),
    *(("/send-feedback", x) for x in (FEEDBACK, {"request": TENSOR | {"meta": META}}, {})),
    *((f"/transform-{x}put", asking_for("", each)) for x in ("in", "out") for each in PAYLOADS[:3]),
    *(("/route", asking_for("", x)) for x in (ROWS, TENSOR, {"data": {"ndarray": [0]}})),
    ("/aggregate", {"seldonMessages": [asking_for("a", ROWS), asking_for("b", ROWS)]}),
]


@pytest.fixture(scope="module", params=list(VARIABLES))
def servers(request, tmp_path_factory):
    """Yield seldon-core's server and ours, which run the same class."""
    name, scratch = request.param, tmp_path_factory.mktemp("seldon")
    with ExitStack() as stack:
        env = VARIABLES[name] | {
            "PYTHONDONTWRITEBYTECODE": 1,
            "CORTEX_SERVING_PORT": 0,
            "CORTEX_STATSD": stack.enter_context(StatsdSink()).address,
            "CORTEX_CACHE_DIR": scratch / "cache",
            "CORTEX_STATE_DIR": scratch / "state",
        }
        reference = program("seldon"), HERE / "reference.py"
        pair = [
            stack.enter_context(Server([name], env, command, cwd=HERE))
            for command in (reference, Server.COMMAND)
        ]
        stack.callback(pair[0].stop)
        yield [each.ready() for each in pair]


def over_rest(server, path, given):
    response = server.post(path, json=given)
    body = response.json()
    if path == "/send-feedback":  # Seldon's leaves out the fields that have their defaults
        return response.status_code, ParseDict(body, message("seldon.protos.SeldonMessage")())
    if body.get("status", {}).get("info") not in (None, "no", "it broke"):
        body["status"]["info"] = "the server's own words"
    return response.status_code, json.dumps(
        json.loads(json.dumps(body), parse_int=float), sort_keys=True
    )


def over_grpc(server, service, name, given):
    service = f"seldon.protos.{service}"
    kind = POOL.FindServiceByName(service).methods_by_name[name].input_type.full_name
    try:
        return str(server.grpc.call(service, name, ParseDict(given, message(kind)())))
    except grpc.RpcError as error:
        return error.code()


def test_rest_replies_are_the_same(servers):
    for path, given in CASES:
        expected, got = (over_rest(server, path, given) for server in servers)
        assert got == expected, (path, given)


def test_grpc_replies_are_the_same_but_for_the_code_of_a_failure(servers):
    calls = [(*METHODS[path], given) for path, given in CASES]
    for call in (*calls, ("Model", "Metadata", {}), ("Seldon", "ModelMetadata", {"name": "node"})):
        expected, got = (over_grpc(server, *call) for server in servers)
        if expected == grpc.StatusCode.UNKNOWN:
            assert got.name in ("INVALID_ARGUMENT", "ABORTED", "INTERNAL"), call
        else:
            assert got == expected, call


def test_forms_and_look_ups_are_the_same(servers):
    text = json.dumps(ROWS)
    for method, path, options in (
        ("POST", "/predict", {"data": {"json": text}}),
        ("GET", "/predict", {"params": {"json": text}}),
        ("POST", "/predict", {"files": {"strData": (None, "é"), "meta": (None, '{"puid": "p"}')}}),
        ("POST", "/api/v0.1/predictions", {"files": {"strData": ("x.txt", "é".encode())}}),
        ("GET", "/health/status", {}),
        ("GET", "/api/v1.0/metadata", {}),
    ):
        expected, got = (server.request(method, path, **options) for server in servers)
        assert (got.status_code, got.json()) == (expected.status_code, expected.json()), path
    assert {server.request("GET", "/health/ping").text for server in servers} == {"pong"}


def client_replies(server):
    ports = map(str, (server.port, server.side_port("gRPC")))
    output = subprocess.check_output(
        [program("seldon"), HERE / "client.py", *ports], timeout=TIMEOUT
    )
    return json.loads(output.splitlines()[-1])


def test_seldons_client_gets_the_same_replies(servers, request):
    expected, got = map(client_replies, servers)
    assert got == expected
    if request.node.callspec.params["servers"] == "Full":
        assert None not in got.values()


def test_seldons_client_calls_a_model_with_no_code(serve, project):
    spec = "predictor: {models: {path: m.onnx}}\nprotocols: {predict: seldon}"
    folder = project(spec, files={"m.onnx": models.identity("float32", ["N", 2])})
    replies = client_replies(serve(folder, "--grpc-port", "0"))
    for call in ("rest predict", "rest gateway", "grpc predict", "grpc gateway"):
        assert replies[f"{call} tensor"]["data"]["tensor"] == {"shape": [1, 2], "values": [1, 2]}
        assert replies[f"{call} ndarray"]["data"]["ndarray"] == [[1, 2]]
    assert replies["rest feedback"] == replies["grpc feedback"] is not None
