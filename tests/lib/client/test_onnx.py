import sys
from pathlib import Path

import pytest

from cortex.lib.client.onnx import CPU, CUDA, choose_providers
from cortex.lib.errors import ModelError
from tests.support import models
from tests.support.in_process import answer


def test_gpu_is_used_when_the_runtime_has_one():
    gpu_build = ["TensorrtExecutionProvider", CUDA, CPU]
    assert choose_providers([], gpu_build) == [(CUDA, {}), (CPU, {})]
    assert choose_providers([], ["AzureExecutionProvider", CPU]) == [(CPU, {})]
    assert choose_providers([("cuda", {"device_id": "1"})], gpu_build) == [
        (CUDA, {"device_id": "1"})
    ]


def test_model_that_falls_back_to_the_cpu_says_so(serve, project, tmp_path):
    gpu_build = f"import onnxruntime as ort; ort.get_available_providers = lambda: {[CUDA, CPU]}"
    site = models.write_files(tmp_path / "site", {"sitecustomize.py": gpu_build})
    folder = project("predictor: {models: {dir: m}}", files={"m/a/m.onnx": models.times(2)})
    server = serve(folder, env={"PYTHONPATH": site, "ORT_DISABLE_TELEMETRY": 1})
    assert f'runs on the CPU: "{CUDA}" did not start' in server.log
    assert f"on {CPU}, for a" in server.log
    assert [each["provider"] for each in server.model("a")["versions"]] == [CPU]


OWN_SESSION = """
    import onnxruntime

    class ONNXPredictor:
        def __init__(self, onnx_client, config):
            self.client = onnx_client

        def predict(self, payload, query_params):
            onnxruntime.InferenceSession("m/0/m.onnx").run(None, {"x": [1.0]})
            return {"y": self.client.predict(payload, query_params["model"])[0]}
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
@pytest.mark.parametrize("code", [None, OWN_SESSION], ids=["no code", "predictor with a session"])
def test_threads_do_not_grow_with_the_number_of_models(serve, project, code):
    spec = "predictor: {models: {dir: m}, compute_threads: 3%s}" % (
        ", path: predictor.py" * bool(code)
    )
    files = {f"m/{at}/m.onnx": models.times(at) for at in range(40)}
    server = serve(project(spec, code, files), env={"OMP_NUM_THREADS": None})
    for at in range(40):
        assert server.predict([1], f"/predict?model={at}") == {"y": [at]}
    pid = server.popen.pid
    (worker,) = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    assert len(list(Path(f"/proc/{worker}/task").iterdir())) < 40


def test_providers_are_a_setting(model_app):
    assert answer(model_app(models.times(2), "providers: cpu"), [1]) == {"y": [2]}
    with pytest.raises(ModelError, match=r'has no "abacus", only .*"CPUExecutionProvider"'):
        model_app(models.times(2), "providers: [abacus]")


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "m.onnx seems to be empty"),
        (models.times(2)[:40], "cannot load m.onnx: it is cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "to be a Git LFS pointer"),
    ],
    ids=["empty", "cut", "pointer"],
)
def test_file_that_is_no_model(model_app, content, problem):
    with pytest.raises(ModelError, match=problem):
        model_app(content)
