"""A running server hosts Seldon classes, and answers Seldon's callers for any predictor."""

import gzip
import json
import math
import socket
import struct
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import flatbuffers
import numpy as np
import pytest
from google.protobuf.json_format import MessageToDict, ParseDict
from onnx import helper
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from cortex.lib.protos.messages import POOL, message
from tests.support import models
from tests.support.process import TIMEOUT, Process, eventually
from tests.support.server import CORTEX, Server
from tests.support.statsd import StatsdSink

PREDICTIONS = "/api/v1.0/predictions"
ROWS = {"data": {"names": ["a", "b"], "ndarray": [[1, 2]]}}
# [[1.0, 2.0]], named a and b, as seldon-core 0.2.5 encodes it.
FRAME = bytes.fromhex(
    "ac0000001000000000000a000a000000090004000a0000001400000000010e00120000000c0000000b000400"
    "0e00000024000000000000010c000000000006000800040006000000c800000008000c000400080008000000"
    "3c0000000c00000008000c000800040008000000080000001800000002000000000000000000f03f00000000"
    "0000004002000000010000000200000002000000100000000400000001000000620000000100000061000000"
)

MODEL = """
    import logging

    import flask
    import numpy as np
    from seldon_core.flask_utils import SeldonMicroserviceException
    from seldon_core.metrics import create_counter, create_gauge, create_timer
    from seldon_core.user_model import SeldonComponent, SeldonResponse

    class Teapot(Exception):
        pass

    class Model(SeldonComponent):
        model_error_handler = flask.Blueprint("errors", __name__)

        @model_error_handler.app_errorhandler(Teapot)
        def brew(error):
            return flask.jsonify(tea=str(error)), 418

        def __init__(self, factor, is_loud):
            self.made, self.calls, self.seen = [factor, is_loud], 0, None

        def load(self):
            logging.getLogger("model").info("loading with %s", self.made)

        def predict(self, X, names, meta=None):
            self.calls += 1
            tags = (meta or {}).get("tags", {})
            if "run" in tags:
                return eval(tags.pop("run"))
            if "raise" in tags:
                raise eval(tags["raise"])
            return X

        def send_feedback(self, X, names, reward, truth, routing=None):
            self.seen = [X.tolist(), str(X.dtype), names, reward, truth.tolist(), routing]

        def transform_input(self, X, names):
            return X * self.made[0]

        def route(self, X, names):
            return int(X.sum()) if names else "left"

        def aggregate(self, Xs, names):
            return np.sum(Xs, axis=0)

        def init_metadata(self):
            return {"platform": "own", "inputs": [{"name": "x", "datatype": "FP32", "shape": [2]}]}
"""


@contextmanager
def started(folder, files, *arguments, **env):
    models.write_files(folder, files)
    settings = {
        "CORTEX_HOST": "127.0.0.1",
        "CORTEX_SERVING_PORT": 0,
        "CORTEX_CACHE_DIR": folder / ".cache",
        "CORTEX_STATE_DIR": folder / ".state",
        "CORTEX_ENGINE": None,
        "TMPDIR": folder,
    }
    with StatsdSink() as statsd:
        settings["CORTEX_STATSD"] = statsd.address
        with Server(arguments, settings | env, cwd=folder) as server:
            yield server.ready()


def rest(server, given, path=PREDICTIONS, status=200):
    response = server.post(path, data=json.dumps(given))
    assert response.status_code == status, response.text + server.log
    return response.json()


def proto(service, name, given):
    kind = POOL.FindServiceByName(f"seldon.protos.{service}").methods_by_name[name].input_type
    return f"seldon.protos.{service}", name, ParseDict(given, message(kind.full_name)())


def grpc(server, given, service="Model", name="Predict", **options):
    return MessageToDict(server.grpc.call(*proto(service, name, given), **options))


def running(code, given=ROWS):
    return given | {"meta": {"tags": {"run": code}}}


@contextmanager
def frames(server):
    """Yield a function that sends a frame, and reads the reply with the library's own reader."""
    address = "127.0.0.1", server.side_port("FlatBuffers")
    with (
        socket.create_connection(address, TIMEOUT) as connection,
        connection.makefile("rb") as file,
    ):

        def exchange(frame):
            connection.sendall(frame)
            if not (length := file.read(4)):
                return None
            return decoded(file.read(*struct.unpack("<i", length)))

        yield exchange


def decoded(data):
    kinds = flatbuffers.number_types

    def child(table, slot):
        return flatbuffers.Table(data, table.Indirect(table.Pos + table.Offset(4 + 2 * slot)))

    root = flatbuffers.Table(data, struct.unpack_from("<I", data)[0])
    status = child(root, 1)
    if (code := status.GetSlot(4, 0, kinds.Int32Flags)) != 200:
        assert status.GetSlot(10, 0, kinds.Int8Flags) == 1
        return code, status.String(status.Pos + status.Offset(6)).decode()
    assert root.GetSlot(10, 0, kinds.Uint8Flags) == 1
    tensor = child(default := child(root, 4), 1)
    start, count = default.Vector(default.Offset(4)), default.VectorLen(default.Offset(4))
    shape = tensor.GetVectorAsNumpy(kinds.Int32Flags, tensor.Offset(4))
    values = tensor.GetVectorAsNumpy(kinds.Float64Flags, tensor.Offset(6))
    names = [default.String(start + 4 * at).decode() for at in range(count)]
    return names, values.reshape(shape).tolist()


class TestNewClass:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        parameters = [
            {"name": "factor", "value": "3", "type": "INT"},
            {"name": "is_loud", "value": "Off", "type": "BOOL"},
        ]
        with started(
            tmp_path_factory.mktemp("new"),
            {"Model.py": MODEL},
            *("Model", "--flatbuffers-port", "0", "--parameters", json.dumps(parameters)),
            MODEL_METADATA="name: given\ncustom: {by: us}",
        ) as server:
            yield server

    def test_is_built_with_its_parameters_and_loaded(self, server):
        assert "loading with [3, False]" in server.log

    @pytest.mark.parametrize("call", [rest, grpc])
    @pytest.mark.parametrize(
        "payload",
        [
            {"data": {"names": ["t:0", "t:1"], "ndarray": [[1, 2.5]]}},
            {"data": {"names": ["t:0", "t:1"], "ndarray": [["a", "é"]]}},
            {"data": {"names": ["t:0"], "tensor": {"shape": [2, 1], "values": [1, 0.1]}}},
            {
                "data": {
                    "names": ["t:0", "t:1"],
                    "tftensor": {
                        "dtype": "DT_INT8",
                        "tensorShape": {"dim": [{"size": "1"}, {"size": "2"}]},
                        "tensorContent": "AQI=",
                    },
                }
            },
            {"strData": "é\n"},
            {"binData": "AP8="},
            {"jsonData": {"a": [1, None, {"b": True}]}},
        ],
    )
    def test_every_form_comes_back(self, server, call, payload):
        meta = {"puid": "p1", "tags": {"v": "a"}, "requestPath": {"before": "image"}}
        assert call(server, payload | {"meta": meta}) == payload | {"meta": meta}

    def test_custom_data_comes_back(self, server):
        given = message("seldon.protos.SeldonMessage")(
            customData={"type_url": "x/y", "value": b"z"}
        )
        assert server.grpc.call("seldon.protos.Seldon", "Predict", given).customData.value == b"z"

    def test_arguments_are_as_seldon_gave_them(self, server):
        show = running("{'got': [str(X.dtype), names, X.flags.writeable]}")
        assert rest(server, show)["jsonData"]["got"] == ["int64", ["a", "b"], True]
        assert grpc(server, show)["jsonData"]["got"] == ["float64", ["a", "b"], True]
        mixed = rest(server, {"data": {"ndarray": ["a", 1]}})
        assert mixed == {"data": {"names": [], "ndarray": ["a", "1"]}, "meta": {}}

    def test_a_message_is_found_however_it_is_sent(self, server):
        text, wanted = json.dumps(ROWS), rest(server, ROWS)
        form = {"Content-Type": "application/x-www-form-urlencoded"}
        for response in (
            server.post(data={"json": text, "isDefault": "true"}),
            server.post(data=text, headers=form),
            server.post(data=b"\xef\xbb\xbf" + text.encode() + b"\r\n"),
            server.post(data=gzip.compress(text.encode()), headers={"Content-Encoding": "gzip"}),
            server.post(json={"Data": {"NDArray": [[1, 2]]}, "meta": None}),
            server.post(files={"data": (None, json.dumps(ROWS["data"]))}),
            server.post("/api/v0.1/predictions", params={"json": text}),
            server.request("GET", "/predict", params={"json": text}),
        ):
            assert response.json() == wanted

    def test_no_other_sites_page_predicts_on_loopback(self, server):
        query = {"json": json.dumps(ROWS)}
        for method in ("GET", "POST"):
            page = {"Origin": "https://other.example"}
            response = server.request(method, "/predict", params=query, headers=page)
            assert (response.status_code, "cors.origins" in response.text) == (403, True)
            assert "Access-Control-Allow-Origin" not in response.headers
        image = {"Sec-Fetch-Site": "cross-site"}
        assert server.request("GET", "/predict", params=query, headers=image).status_code == 403

    def test_a_form_carries_files_and_text(self, server):
        parts = {"binData": ("x.bin", b"\0\xff"), "meta": (None, '{"puid": "p"}')}
        assert server.post(files=parts).json() == {"binData": "AP8=", "meta": {"puid": "p"}}
        assert server.post(files={"strData": (None, "{x")}).json()["strData"] == "{x"

    @pytest.mark.parametrize(
        ("body", "status", "words"),
        [
            ("", 400, "there is no message"),
            ("other=1", 400, "there is no message"),
            ("json={", 400, 'the field "json": malformed JSON'),
            ("json=%ff", 400, "not UTF-8"),
            ("[1]", 400, "expected an object"),
            ("{}", 400, "no payload"),
            ('{"data": {"array": [1]}}', 400, "has no array"),
            ('{"data": {"ndarray": [[1], [1, 2]]}}', 400, "data.ndarray at [1]: is a list of 2"),
            ('{"data": {"tensor": {"shape": [3], "values": [1]}}}', 400, "holds 3 values"),
            ('{"data": {"tensor": {"shape": ["1"], "values": ["n/a"]}}}', 400, 'got "n/a"'),
            ('{"data": {"tensor": {"shape": [-2], "values": []}}}', 400, "negative size"),
            ('{"data": {"tensor": {"shape": [0, 1e12], "values": []}}}', 413, "tensor_elements"),
            ('{"data": {"tftensor": {"dtype": "DT_WRONG"}}}', 400, "not a tensorflow.TensorProto"),
            ('{"binData": "*"}', 400, "expected base64"),
            ('{"strData": "", "meta": {"tags": []}}', 400, "meta.tags: expected an object"),
            pytest.param(
                json.dumps({"data": {"ndarray": ["x" * 100_000, *[1] * 1000]}}),
                *(413, "as wide as the widest"),
                id="one wide cell",
            ),
        ],
    )
    def test_bad_input_is_named(self, server, body, status, words):
        response = server.post(data=body)
        found = response.json()["status"]
        assert response.status_code == status
        assert words in found.pop("info")
        assert found == {"status": 1, "code": -1, "reason": "MICROSERVICE_BAD_DATA"}

    def test_declared_shapes_count_together(self, server):
        def padded(size):
            shape = {"dim": [{"size": size}]}
            return {"data": {"tftensor": {"dtype": "DT_UINT8", "tensorShape": shape}}}

        assert (
            server.grpc.refusal(*proto("Model", "Predict", padded(2**40)))[0]
            == "RESOURCE_EXHAUSTED"
        )
        rest(server, [padded(2**20)] * 65, "/aggregate", 413)

    def test_numbers_stay_what_they_are(self, server):
        odd = running("np.float32([np.nan, np.inf, -np.inf, 0.5])")
        assert repr(rest(server, odd)["data"]["ndarray"]) == "[nan, inf, -inf, 0.5]"
        assert math.isnan(rest(server, running("{'x': np.float32('nan')}"))["jsonData"]["x"])
        words = {"data": {"tensor": {"shape": [2], "values": ["-Infinity", 1]}}}
        assert rest(server, words)["data"]["tensor"]["values"] == [-math.inf, 1]
        assert grpc(server, words)["data"] == words["data"]
        large = [2**53 + 1, 0.5]
        assert rest(server, {"data": {"ndarray": large}})["data"]["ndarray"] == large
        for code in ("np.int64([2**53 + 1])", "{'x': 2**53 + 1}"):
            name, details = server.grpc.refusal(*proto("Model", "Predict", running(code)))
            assert (name, "9007199254740993" in details) == ("INTERNAL", True)

    @pytest.mark.parametrize(
        ("key", "code", "status", "reason", "info"),
        [
            ("raise", "SeldonMicroserviceException('no', 409, reason='OURS')", 409, "OURS", "no"),
            ("raise", "SeldonMicroserviceException('no')", 400, "MICROSERVICE_BAD_DATA", "no"),
            ("raise", "TypeError('once')", 500, "MICROSERVICE_INTERNAL_ERROR", "once"),
            ("run", "1.5", 400, "MICROSERVICE_BAD_DATA", "1.5, of type float"),
            ("run", "SeldonResponse(X, None, [{}])", 500, "MICROSERVICE_BAD_METRIC", "got {}"),
        ],
    )
    def test_failures_have_seldons_form(self, server, key, code, status, reason, info):
        def calls():
            return rest(server, running("[self.calls]"))["data"]["ndarray"][0]

        before, given = calls(), ROWS | {"meta": {"tags": {key: code}}}
        found = rest(server, given, status=status)["status"]
        assert (found["reason"], info in found["info"], calls()) == (reason, True, before + 2)
        name = {400: "INVALID_ARGUMENT", 409: "ABORTED", 500: "INTERNAL"}[status]
        assert server.grpc.refusal(*proto("Model", "Predict", given)) == (name, found["info"])

    def test_its_own_error_handler_answers(self, server):
        given = ROWS | {"meta": {"tags": {"raise": "Teapot('green')"}}}
        assert rest(server, given, status=418) == {"tea": "green"}

    def test_custom_metrics_are_sent_back_and_exported(self, server):
        metrics = "[create_counter('hits', 2), create_gauge('depth', 7), create_timer('wait', 250)]"
        reply = rest(server, running(f"SeldonResponse(X, {{'t': 1}}, {metrics})"))
        assert reply["meta"]["tags"] == {"t": 1}
        assert reply["meta"]["metrics"][0] == {"key": "hits", "type": "COUNTER", "value": 2}
        found = {x.partition('{method="predict"')[0]: n for x, n in server.metrics().items()}
        assert [found[name] for name in ("hits_total", "depth", "wait_sum")] == [2, 7, 0.25]

    def test_feedback_reaches_the_class(self, server):
        feedback = {"request": ROWS, "reward": 0.5, "truth": {"data": {"ndarray": [1]}}}
        feedback["response"] = {"meta": {"routing": {"0": 1}}}
        seen = running("{'seen': self.seen}")
        reply = rest(server, feedback, "/api/v1.0/feedback")
        assert reply == {"data": {"names": [], "ndarray": []}, "meta": {}}
        assert rest(server, seen)["jsonData"]["seen"] == [
            [[1, 2]],
            "float64",
            ["a", "b"],
            0.5,
            [1],
            1,
        ]
        grpc(server, {"reward": 2}, "Generic", "SendFeedback")
        assert rest(server, seen)["jsonData"]["seen"] == [[], "float64", [], 2, [], None]
        assert server.metrics()['seldon_api_model_feedback_reward_total{method="feedback"}'] == 2.5
        assert '"rewards"' in rest(server, {"rewards": 1}, "/send-feedback", 400)["status"]["info"]

    @pytest.mark.parametrize(
        ("path", "service", "name", "given", "wanted"),
        [
            ("/transform-input", "Transformer", "TransformInput", ROWS, [[3, 6]]),
            ("/transform-output", "OutputTransformer", "TransformOutput", ROWS, [[1, 2]]),
            ("/route", "Router", "Route", ROWS, [[3]]),
            ("/aggregate", "Combiner", "Aggregate", {"seldonMessages": [ROWS] * 2}, [[2, 4]]),
        ],
    )
    def test_the_other_operations(self, server, path, service, name, given, wanted):
        reply = rest(server, given, path)
        assert reply["data"]["ndarray"] == wanted
        assert grpc(server, given, service, name) == grpc(server, given, "Generic", name) == reply

    def test_a_route_must_be_an_int(self, server):
        assert '"left"' in rest(server, {"data": {"ndarray": [1]}}, "/route", 400)["status"]["info"]

    def test_aggregate_merges_meta(self, server):
        listed = [ROWS | {"meta": {"puid": x, "tags": {x: 1, "last": x}}} for x in "ab"]
        meta = {"puid": "a", "tags": {"a": 1, "b": 1, "last": "b"}}
        assert rest(server, listed, "/aggregate")["meta"] == meta
        assert "1 to 1000" in rest(server, [], "/aggregate", 400)["status"]["info"]

    def test_health_and_metadata(self, server):
        def get(path):
            return server.request("GET", path)

        assert get("/health/ping").text == "pong"
        assert get("/api/v1.0/health/status").json() == {"strData": "healthy", "meta": {}}
        assert get("/metadata").json() == {
            "name": "given",
            "versions": [""],
            "platform": "own",
            "inputs": [{"name": "x", "datatype": "FP32", "shape": [2]}],
            "outputs": [],
            "custom": {"by": "us"},
        }
        assert grpc(server, {}, "Model", "Metadata")["inputs"][0]["shape"] == ["2"]
        assert grpc(server, {"name": "node"}, "Seldon", "ModelMetadata")["name"] == "given"
        assert len(get("/seldon.json").json()["paths"]) == 6
        assert "use POST" in get(PREDICTIONS).json()["status"]["info"]

    def test_it_answers_other_protocols(self, server):
        inputs = [{"name": x, "datatype": "INT64", "shape": [2], "data": [1, 2]} for x in "ab"]
        (output,) = server.predict({"inputs": inputs}, "/v2/models/Model/infer")["outputs"]
        assert (output["shape"], output["data"]) == ([2, 2], [1, 1, 2, 2])
        rows = server.predict({"instances": [[1.5, 2]]}, "/v1/models/Model:predict")
        assert rows == {"predictions": [[1.5, 2]]}

    def test_flatbuffers_go_on_until_one_fails(self, server):
        with frames(server) as exchange:
            assert exchange(FRAME) == exchange(FRAME) == (["t:0", "t:1"], [[1, 2]])
            assert exchange(b"\4\0\0\0junk") == (
                500,
                "the frame is cut short, or is not a SeldonRPC",
            )
            assert exchange(b"") is None
        for length, words in ((-1, "length is -1"), (2**31 - 1, "max_body_size")):
            with frames(server) as exchange:
                assert words in exchange(struct.pack("<i", length))[1]


class TestRawHooks:
    CODE = """
        import os
        from pathlib import Path

        from seldon_core.user_model import SeldonNotImplementedError

        from .words import HELLO

        def hidden(method):
            return lambda *arguments, **named: method(*arguments, **named)

        class Raw:
            def predict_raw(self, message):
                if isinstance(message, (dict, list)):
                    return message
                from google.protobuf.struct_pb2 import ListValue
                from seldon_core.proto import prediction_pb2 as pb

                assert isinstance(message, pb.SeldonMessage)
                (values := ListValue()).append(HELLO)
                meta = pb.Meta(metrics=[pb.Metric(key="built", type="GAUGE", value=4)])
                return pb.SeldonMessage(data=pb.DefaultData(ndarray=values), meta=meta)

            def send_feedback_raw(self, feedback):
                return feedback.truth

            def transform_input_grpc(self, message):
                return {"strData": "grpc"}

            def transform_input_raw(self, message):
                raise SeldonNotImplementedError("try the next")

            @hidden
            def transform_input(self, X, names):
                return "plain"

            def health_status_raw(self):
                return {"strData": "fine"}

            def init_metadata(self):
                return {"versions": 1}

            def custom_service(self):
                Path(f"service-{os.getpid()}").touch()
    """

    @pytest.fixture(scope="class")
    @classmethod
    def folder(cls, tmp_path_factory):
        return tmp_path_factory.mktemp("whole")

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, folder):
        with started(
            folder,
            {"pkg/mod.py": cls.CODE, "pkg/words.py": "HELLO = 'hello'"},
            *("pkg.mod.Raw", "--workers", "2"),
            INCLUDE_METRICS_IN_CLIENT_RESPONSE="false",
            PREDICTIVE_UNIT_ID="node",
            PREDICTIVE_UNIT_IMAGE="image:2",
            CORTEX_ENGINE="fast",
        ) as server:
            yield server

    def test_rest_gets_any_json_and_may_choose_the_status(self, server):
        assert rest(server, [{"any": "thing"}]) == [{"any": "thing"}]
        assert rest(server, {"status": {"code": 404}}, status=404) == {"status": {"code": 404}}
        rest(server, {"status": {"code": -1, "status": 1}}, status=500)
        assert rest(server, {"meta": {"metrics": [{"key": "k", "value": 1}]}}) == {"meta": {}}

    def test_grpc_gets_a_message_and_may_build_one(self, server):
        assert grpc(server, {}) == {"data": {"ndarray": ["hello"]}, "meta": {}}
        ((series, value),) = [x for x in server.metrics().items() if x[0].startswith("built{")]
        assert 'model_image="image",model_name="node",model_version="2"' in series
        assert value == 4

    def test_raw_feedback_is_a_protobuf_over_rest_too(self, server):
        assert rest(server, {"truth": {"strData": "so"}}, "/send-feedback") == {"strData": "so"}

    def test_hooks_are_tried_in_order(self, server):
        assert grpc(server, ROWS, "Generic", "TransformInput") == {"strData": "grpc"}
        reply = rest(server, ROWS, "/transform-input")
        assert (reply["strData"], reply["meta"]["requestPath"]) == ("plain", {"node": "image:2"})
        assert "no route method" in rest(server, ROWS, "/route", 400)["status"]["info"]
        assert server.request("GET", "/health/status").json() == {"strData": "fine"}

    def test_other_protocols_cannot_express_it(self, server):
        assert (
            "no plain predict"
            in rest(server, {"inputs": 1}, "/v1/models/Raw:predict", 501)["error"]
        )

    def test_wrong_metadata_fails_alone(self, server):
        response = server.request("GET", "/metadata")
        found = response.json()["status"]
        assert (response.status_code, found["reason"]) == (500, "MICROSERVICE_BAD_METADATA")
        assert "versions" in found["info"]

    def test_custom_service_runs_once_and_ends_with_the_server(self, server, folder):
        eventually(lambda: any(folder.glob("service-*")))
        assert len(list(folder.glob("service-*"))) == 1
        assert server.stop() == 0
        assert server.has_no_writers()


def test_an_old_class_runs_by_the_old_rules(tmp_path):
    code = """
        from seldon_core.microservice import SeldonMicroserviceException

        class Old:
            class_names, feature_names = ["sum"], ["x", "y"]

            def predict(self, X, features_names):
                if isinstance(X, str):
                    return X + str(features_names)
                if not X.any():
                    raise SeldonMicroserviceException("zeros", 409)
                return X.sum(axis=1, keepdims=True) if X.ndim > 1 else X.sum()

            def send_feedback(self, X, names, routing, reward, truth):
                self.seen = [routing, reward]

            def tags(self):
                return {"seen": self.seen} if hasattr(self, "seen") else None
    """
    env = {"MODEL_NAME": "Old", "API_TYPE": "FBS", "PREDICTIVE_UNIT_SERVICE_PORT": 0}
    with started(tmp_path, {"Old.py": code}, **env) as server:
        with frames(server) as exchange:
            assert exchange(FRAME) == (["sum"], [[3]])
        reply = rest(server, ROWS | {"meta": {"puid": "p"}}, "/predict")
        assert reply == {"data": {"names": ["sum"], "ndarray": [[3]]}, "meta": {}}
        assert rest(server, {"data": {"ndarray": [1, 2]}})["data"] == {"names": [], "ndarray": 3}
        assert rest(server, {"binData": "AAE="})["binData"] == "AAE=None"
        assert rest(server, {"data": {"ndarray": [0]}}, status=400)["status"]["info"] == "zeros"
        assert rest(server, ROWS, "/transform-input")["data"]["names"] == ["x", "y"]
        feedback = {"reward": 2, "response": {"meta": {"routing": {"0": 1}}}}
        assert rest(server, feedback, "/send-feedback") == {}
        assert grpc(server, ROWS)["meta"] == {"tags": {"seen": [1, 2]}}


def classifier(name):
    """Return a model whose label is the column with the greatest value."""
    nodes = [
        helper.make_node("ArgMax", [name], ["label"], axis=1, keepdims=0),
        helper.make_node("Identity", [name], ["scores"]),
    ]
    outputs = [models.tensor("label", "int64", ["N"]), models.tensor("scores", shape=["N", 2])]
    return models.graph(nodes, [models.tensor(name, shape=["N", 2])], outputs)


class TestModelsWithNoCode:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        columns = [("age_years", "int64"), ("city", "object")]
        files = {
            "cortex.yaml": "predictor: {models: {dir: all}}",
            "all/times/1/model.onnx": models.times(2),
            "all/classes/1/model.onnx": classifier("x"),
            "all/table/1/model.onnx": models.echo(*(models.tensor(*x, ["N", 1]) for x in columns)),
            "all/ids/1/model.onnx": models.identity("int64"),
        }
        with started(tmp_path_factory.mktemp("no_code"), files, "--grpc-port", "0") as server:
            yield server

    def ask(self, server, model, given, status=200):
        return rest(server, given, f"{PREDICTIONS}?model={model}", status)

    def test_one_output_is_data_with_the_same_numbers_everywhere(self, server):
        given = {"data": {"tensor": {"shape": [1], "values": [0.1]}}, "meta": {"puid": "p"}}
        wanted = {"shape": [1], "values": [float(np.float32(0.2))]}
        reply = self.ask(server, "times&version=1", given)
        assert reply == {"data": {"names": [], "tensor": wanted}, "meta": {"puid": "p"}}
        assert grpc(server, given, metadata=[("x-model", "times")])["data"]["tensor"] == wanted
        assert self.ask(server, "times", {"jsonData": {"x": [0.1]}})["data"]["tensor"] == wanted
        self.ask(server, "times&version=2", given, 404)
        assert "choose one" in rest(server, given, status=400)["status"]["info"]

    def test_several_outputs_are_json_data(self, server):
        assert self.ask(server, "classes", ROWS)["jsonData"] == {"label": [1], "scores": [[1, 2]]}

    def test_columns_are_matched_by_name(self, server):
        data = {"names": ["City", "spare", "age years"], "ndarray": [["Oslo", None, 31]]}
        wanted = {"age_years_out": [[31]], "city_out": [["Oslo"]]}
        assert self.ask(server, "table", {"data": data})["jsonData"] == wanted
        assert grpc(server, {"data": data}, metadata=[("x-model", "table")])["jsonData"] == wanted
        unnamed = self.ask(server, "table", {"data": data | {"names": []}}, 400)
        assert 'expected 2 values, for "age_years", "city"' in unnamed["status"]["info"]

    def test_a_large_integer_is_exact_or_refused(self, server):
        given = {"data": {"ndarray": [2**53 + 1]}}
        assert self.ask(server, "ids", given)["data"]["ndarray"] == [2**53 + 1]
        chosen = {"metadata": [("x-model", "ids")]}
        assert "lost digits" in server.grpc.refusal(*proto("Model", "Predict", given), **chosen)[1]
        tensor = {"dtype": "DT_INT64", "tensorShape": {}, "int64Val": [str(2**53 + 1)]}
        reply = grpc(server, {"data": {"tftensor": tensor}}, **chosen)
        assert reply["data"]["tftensor"]["int64Val"] == tensor["int64Val"]

    def test_what_needs_no_hook_is_answered(self, server):
        assert rest(server, {"reward": 1}, "/send-feedback")["meta"] == {}
        assert rest(server, ROWS, "/transform-input") == ROWS | {"meta": {}}
        assert "only a Seldon class" in rest(server, ROWS, "/route", 501)["status"]["info"]
        assert server.request("GET", "/health/status").json()["strData"] == "healthy"
        metadata = server.request("GET", "/metadata?model=times").json()
        assert metadata["versions"] == ["1"]
        assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1]}]
        assert server.predict([1], "/predict?model=times") == {"y": [2]}


def test_a_cortex_class_answers_and_flatbuffers_joins_its_outputs(tmp_path):
    code = """
        import sys

        class PythonPredictor:
            def __init__(self, config):
                pass

            def predict(self, payload):
                if isinstance(payload, str):
                    return eval(payload)
                return {"top": payload.argmax(axis=1), "word": ["w"], "scores": payload}
    """
    files = {"cortex.yaml": "predictor: {path: p.py}\nprotocols: {predict: seldon}", "p.py": code}
    with started(tmp_path, files, "--flatbuffers-port", "0") as server:
        with frames(server) as exchange:
            assert exchange(FRAME) == (["top", "scores:0", "scores:1"], [[1, 1, 2]])
        assert rest(server, ROWS, "/predict")["jsonData"]["scores"] == [[1, 2]]
        assert rest(server, {"strData": "1.5"})["data"]["tensor"] == {"shape": [1], "values": [1.5]}
        assert rest(server, {"strData": "b'a'"})["binData"] == "YQ=="
        assert (
            rest(server, {"strData": "str('google.protobuf' in sys.modules)"})["strData"] == "False"
        )
        assert "zero" not in rest(server, {"strData": "1 / 0"}, status=500)["status"]["info"]


def test_jaegers_settings_and_header_lead_to_spans_and_a_key_is_needed(tmp_path):
    spans = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            spans.extend(ExportTraceServiceRequest.FromString(body).resource_spans)
            self.send_response(200)
            self.end_headers()

    code = "class Traced:\n    def predict(self, X, names):\n        return X"
    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, args=(0.01,), daemon=True).start()
        with started(
            *(tmp_path, {"Traced.py": code}, "Traced.py", "--tracing"),
            OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{collector.server_port}",
            JAEGER_EXTRA_TAGS="path, headers",
            CORTEX_API_KEYS="secret",
        ) as server:
            assert "key" in rest(server, ROWS, status=401)["status"]["info"]
            assert server.grpc.refusal(*proto("Model", "Predict", ROWS))[0] == "UNAUTHENTICATED"
            assert server.status("/health/ping") == 200
            headers = {"uber-trace-id": "abc%3Ad%3A0%3A1", "X-API-Key": "secret"}
            assert server.post(json=ROWS, headers=headers).status_code == 200
            assert server.stop() == 0
        collector.shutdown()
    (span,) = spans[0].scope_spans[0].spans
    assert (int(span.trace_id.hex(), 16), int(span.parent_span_id.hex(), 16)) == (0xABC, 0xD)
    assert {x.key: x.value.string_value for x in span.attributes}["path"] == "/predict"
    assert "secret" not in str(span)
    assert 'string_value: "Traced"' in str(spans[0].resource)


def test_examples_are_seldon_messages(tmp_path):
    example = {"request": ROWS, "response": {"data": {"names": [], "ndarray": [4]}, "meta": {}}}
    files = {
        "Sum.py": "class Sum:\n    def predict(self, X, names):\n        return X.sum(axis=1)",
        "examples.jsonl": json.dumps(example),
    }
    env = {"CORTEX_CACHE_DIR": tmp_path / "cache"}
    with Process([CORTEX, "check", "Sum"], env, cwd=models.write_files(tmp_path, files)) as check:
        assert check.wait() == 1
    assert "response.data.ndarray[0]: expected 4, got 3" in check.log
