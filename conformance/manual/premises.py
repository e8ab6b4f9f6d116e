"""What each page takes its reader to have already, beside a clone."""

import json
import shutil

import numpy as np
from onnx import helper

from conformance.manual.reading import blocks
from tests.support import models, publishing
from tests.support.models import write_files
from tests.support.server import ROOT

ECHO = {"predictor.py": "class PythonPredictor:\n    def predict(self, payload): return payload"}


def first(page, language):
    return blocks(ROOT / page, language)[0][1]


def product(matrix):
    matrix, node = np.float32(matrix), helper.make_node("MatMul", ["x", "k"], ["y"])
    x, y = (models.tensor(name, shape=["N", n]) for name, n in zip("xy", matrix.shape, strict=True))
    return models.graph([node], [x], [y], k=matrix)


def any_project(shell, bucket):
    """Its model takes four numbers."""
    files = {
        "cortex.yaml": "name: churn\npredictor: {models: {path: model.onnx}}",
        "model.onnx": product(np.eye(4)),
        "requests.jsonl": publishing.lines({"request": [1, 2, 3, 4]}),
    }
    shell.folder = write_files(shell.folder.parent / "churn", files)


def in_clone(files):
    return lambda shell, bucket: write_files(shell.folder, files)


def run_python(page):
    def run(shell, bucket):
        status, output = shell.run(f"python {write_files(shell.folder, code) / 'page.py'}")
        assert status == 0, output

    code = {"page.py": first(page, "python")}
    return run


def saved_model(shell, place):
    assert shell.run("python examples/tensorflow/train.py")[0] == 0
    shutil.copytree(shell.folder / "examples/tensorflow/models", shell.folder / place)


def readme(shell, bucket):
    files = {
        "cortex.yaml": first("README.md", "yaml"),
        "predictor.py": first("README.md", "python"),
        "model.onnx": (model := product([[0.01], [0.1]])),
        "examples.jsonl": first("README.md", "json"),
        ".cortexignore": "/*/",
    }
    write_files(shell.folder, files)
    bucket.put("churn/1/model.onnx", model)
    run_python("docs/pickles.md")(shell, bucket)
    saved_model(shell, "saved_model")


def asynchronous(shell, bucket):
    spec = "async: true\npredictor: {models: {path: m.onnx}}"
    write_files(shell.folder, {"cortex.yaml": spec, "m.onnx": product(3 * np.eye(2))})


def bench(shell, bucket):
    clone = shell.folder
    any_project(shell, bucket)
    (shell.folder / "examples").symlink_to(clone / "examples")
    shell.run("cortex serve")


def examples(shell, bucket):
    from sklearn.datasets import load_sample_images

    shutil.copy(load_sample_images().filenames[0], shell.folder / "photo.jpg")


def jobs(shell, bucket):
    write_files(shell.folder, ECHO | {"cortex.yaml": first("docs/jobs.md", "yaml")})


def kubernetes(shell, bucket):
    any_project(shell, bucket)
    assert shell.run(f"spec=$(cortex push {bucket.url}/ml)")[0] == 0


def mlserver(shell, bucket):
    for name in ("runtimes.py", "sum/model-settings.json"):
        text = (ROOT / "conformance/mlserver_models" / name).read_bytes()
        write_files(shell.folder / "models", {name: text})


def ovms(shell, bucket):
    from conformance.ovms import networks

    config = {"model_config_list": [{"config": {"name": "m", "base_path": "m"}}]}
    write_files(shell.folder, networks.dense("m/1/") | {"config.json": json.dumps(config)})


def rollouts(shell, bucket):
    spec = publishing.spec(top="rollout: {mode: canary}").replace("name: m", "name: iris")
    files = {"cortex.yaml": spec} | publishing.inside("m/1", publishing.version(1))
    shell.variables["CORTEX_ADMIN_KEY"] = "key"
    write_files(shell.folder, files)
    shell.run("cortex serve")


def running(shell, bucket):
    model = bucket.put("model.onnx", product([[1]]))
    spec = {"spec_version": 1, "name": "topics", "predictor": {"models": {"path": model}}}
    bucket.put("apis/topics/spec.json", json.dumps(spec))


def tf_serving(shell, bucket):
    saved_model(shell, "m")
    config = 'model_config_list { config { name: "m" base_path: "m" } }'
    write_files(shell.folder, {"models.config": config})


CORTEX_FILE = "- {name: my-api, kind: RealtimeAPI, predictor: {type: python, path: predictor.py}}"
SELDON_CLASS = """
    class MyModel:
        def __init__(self, k):
            self.k = k

        def predict(self, X, names):
            return X * self.k
"""
PREMISES = {
    "README.md": readme,
    "examples/README.md": examples,
    "docs/async.md": asynchronous,
    "docs/bench.md": bench,
    "docs/cortex.md": in_clone(ECHO | {"cortex.yaml": CORTEX_FILE}),
    "docs/jobs.md": jobs,
    "docs/kubernetes.md": kubernetes,
    "docs/mlserver.md": mlserver,
    "docs/ovms.md": ovms,
    "docs/payloads.md": in_clone({"predictor.py": first("docs/payloads.md", "python")}),
    "docs/pickles.md": run_python("docs/pickles.md"),
    "docs/python.md": run_python("docs/python.md"),
    "docs/rollouts.md": rollouts,
    "docs/running.md": running,
    "docs/seldon.md": in_clone({"MyModel.py": SELDON_CLASS}),
    "docs/tf-serving.md": tf_serving,
    **{f"docs/{x}.md": any_project for x in ("deploying", "engines", "images", "operations")},
    "docs/protocols.md": any_project,
}
