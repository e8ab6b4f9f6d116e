"""Starting and stopping."""

import json
import shlex
import socket
import subprocess
import sys

import pytest

from tests.support import models
from tests.support.process import free_port
from tests.support.server import ROOT


def printed_curl(server):
    return json.loads(subprocess.check_output(shlex.split(server.expect(r"(curl .*)\n")[1])))


def test_example_answers_the_line_that_it_prints(serve):
    server = serve(cwd=ROOT / "examples/iris", env={"CORTEX_HOST": None})
    assert printed_curl(server) == {
        "species": "setosa",
        "probability": pytest.approx(0.98, abs=0.01),
    }


def test_model_with_no_code_just_works(serve, tmp_path):
    models.write_files(tmp_path, {"it's.onnx": models.echo(models.tensor("it's $HOME", shape=[2]))})
    assert printed_curl(serve("it's.onnx", cwd=tmp_path)) == {"it's $HOME_out": [0, 0]}


def test_model_with_no_code_ignores_an_example_that_is_for_a_predictor(serve):
    assert "error" not in printed_curl(serve(ROOT / "examples/iris/model.onnx"))


def test_flag_beats_variable_beats_file(project, serve):
    in_file, in_variable, in_flag = free_port(), free_port(), free_port()
    spec = f"predictor: {{model: m.onnx}}\nnetworking: {{local_port: {in_file}}}"
    folder = project(spec, files={"m.onnx": models.times(1)})
    assert serve(folder, env={"CORTEX_SERVING_PORT": None}).port == in_file
    assert serve(folder, env={"CORTEX_SERVING_PORT": in_variable}).port == in_variable
    assert (
        serve(folder, f"--port={in_flag}", env={"CORTEX_SERVING_PORT": in_variable}).port == in_flag
    )


@pytest.mark.parametrize(
    ("arguments", "status", "problem"),
    [
        ([], 1, "holds no cortex.yaml and no model"),
        (["absent.onnx"], 1, "absent.onnx does not exist"),
        (["ftp://example.test/m.onnx"], 1, "ftp:// is not supported"),
        (["--port", "http"], 2, "Invalid value for '--port'"),
        (["--statsd", "8125"], 2, "expected HOST:PORT"),
    ],
)
def test_wrong_start_is_one_clear_message(refused, arguments, status, problem):
    log = refused(*arguments, status=status)
    assert problem in log
    assert "Traceback" not in log


def test_model_in_another_format_is_not_misread_as_a_spec(refused, tmp_path):
    models.write_files(tmp_path, {"model.pt": models.zipped({"model/data.pkl": "."})})
    assert "export the model to ONNX, or load it in a PythonPredictor" in refused(
        tmp_path / "model.pt"
    )


def test_port_in_use(refused):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        log = refused(ROOT / "examples/iris", "--port", taken.getsockname()[1])
    assert "address already in use; choose another --port" in log


def test_importing_the_package_loads_nothing_else():
    code = "import sys; before = set(sys.modules); import cortex; print(*set(sys.modules) - before)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    expected = {"cortex", "cortex.lib", "cortex.lib.errors", "cortex.version"}
    assert set(loaded) - {"collections.abc"} == expected


def test_supervisor_imports_nothing_heavy_and_starts_no_thread():
    """Its workers are forked from it."""
    code = (
        "import sys, threading, cortex.serve.start; "
        "heavy = {'numpy', 'onnxruntime', 'grpc', 'boto3', 'flask', 'google.protobuf'}; "
        "print(sorted(heavy & set(sys.modules)), threading.active_count())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[] 1"


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's TCP_INFO")
def test_listen_backlog_can_be_set(project, serve):
    predictor = """
        import contextlib, os, socket, struct

        class PythonPredictor:
            def predict(self):
                for number in range(3, 64):
                    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(number)) as each:
                        if each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                            info = each.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 32)
                            return struct.unpack_from("I", info, 28)[0]
    """
    folder = project("predictor: {path: predictor.py}", predictor)
    assert serve(folder, env={"CORTEX_SO_MAX_CONN": 77}).predict({}) == 77
