"""Creates the files that each page expects its reader to have, beside a clone."""

import json
import shutil

import numpy as np
from onnx import helper

from conformance.manual.reading import blocks
from tests.support import models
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
    """Moves to a project named "churn", whose model takes four numbers."""
    files = {
        "cortex.yaml": "name: churn\npredictor: {models: {path: model.onnx}}",
        "model.onnx": product(np.eye(4)),
    }
    shell.folder = write_files(shell.folder.parent / "churn", files)


def in_clone(files):
    return lambda shell, bucket: write_files(shell.folder, files)


def run_python(shell, code):
    write_files(shell.folder, {"page.py": code})
    status, output = shell.run("python page.py")
    assert status == 0, output


def with_pickle(shell, bucket):
    run_python(shell, first("docs/tabular.md", "python"))


def saved_model(shell, place):
    assert shell.run("python examples/tensorflow/train.py")[0] == 0
    shutil.copytree(shell.folder / "examples/tensorflow/models", shell.folder / place)


def tutorial(shell, bucket):
    """Saves the page's three files where its reader is told to."""
    files = {"predictor.py": "python", "cortex.yaml": "yaml", "examples.jsonl": "json"}
    texts = {name: first("docs/tutorial.md", language) for name, language in files.items()}
    write_files(shell.folder / "flowers", texts)


def predictors(shell, bucket):
    examples = blocks(ROOT / "docs/predictors.md", "python")
    write_files(shell.folder, {"predictor.py": examples[0][1]})
    run_python(shell, examples[-1][1])


def flask(shell, bucket):
    with_pickle(shell, bucket)
    write_files(shell.folder, {"predictor.py": blocks(ROOT / "docs/flask.md", "python")[1][1]})


def storage(shell, bucket):
    bucket.put("churn/1/model.onnx", product([[1]]))


def asynchronous(shell, bucket):
    spec = "async: true\npredictor: {models: {path: m.onnx}}"
    write_files(shell.folder, {"cortex.yaml": spec, "m.onnx": product(3 * np.eye(2))})


def examples(shell, bucket):
    from sklearn.datasets import load_sample_images

    shutil.copy(load_sample_images().filenames[0], shell.folder / "photo.jpg")


def jobs(shell, bucket):
    write_files(shell.folder, ECHO | {"cortex.yaml": first("docs/jobs.md", "yaml")})


def mlserver(shell, bucket):
    for name in ("runtimes.py", "sum/model-settings.json"):
        text = (ROOT / "conformance/mlserver_models" / name).read_bytes()
        write_files(shell.folder / "models", {name: text})


def ovms(shell, bucket):
    from conformance.ovms import networks

    config = {"model_config_list": [{"config": {"name": "m", "base_path": "m"}}]}
    write_files(shell.folder, networks.dense("m/1/") | {"config.json": json.dumps(config)})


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
SETUPS = {
    "examples/README.md": examples,
    "docs/cortex.md": in_clone(ECHO | {"cortex.yaml": CORTEX_FILE}),
    "docs/deploying.md": any_project,
    "docs/flask.md": flask,
    "docs/jobs.md": jobs,
    "docs/mlserver.md": mlserver,
    "docs/operations.md": any_project,
    "docs/ovms.md": ovms,
    "docs/predictors.md": predictors,
    "docs/protocols.md": any_project,
    "docs/queues.md": asynchronous,
    "docs/seldon.md": in_clone({"MyModel.py": SELDON_CLASS}),
    "docs/storage.md": storage,
    "docs/tabular.md": with_pickle,
    "docs/tensorflow.md": lambda shell, bucket: saved_model(shell, "saved_model"),
    "docs/tf-serving.md": tf_serving,
    "docs/tutorial.md": tutorial,
}
