"""A job cuts ZipMap off a graph, and nobody can tell from the answers."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from cortex.lib.client.files import ModelFiles
from cortex.lib.client.onnx import OnnxModel
from cortex.lib.client.settings import RuntimeSettings
from cortex.lib.tensor.results import MapRows
from tests.support.models import graph, tensor

FEED = {"x": np.float32([[0.1, 0.2, 0.7], [3, 2, 1]])}


def zipping(labels):
    """Return a model that gives x * k, with k = 1, as a map for each row."""
    is_text = isinstance(labels[0], str)
    named = {"classlabels_strings" if is_text else "classlabels_int64s": labels}
    nodes = [
        helper.make_node("Mul", ["x", "k"], ["same"]),
        helper.make_node("ZipMap", ["same"], ["odds"], domain="ai.onnx.ml", **named),
    ]
    key = TensorProto.STRING if is_text else TensorProto.INT64
    kind = helper.make_map_type_proto(key, helper.make_tensor_type_proto(TensorProto.FLOAT, None))
    odds = helper.make_value_info("odds", helper.make_sequence_type_proto(kind))
    return graph(nodes, [tensor("x", shape=["N", 3])], [odds], k=np.ones(3, np.float32))


def load(path, **settings):
    files = ModelFiles((path.name,), path.parent, "source", "place")
    return OnnxModel(path, files, RuntimeSettings(**settings))


@pytest.mark.parametrize(
    ("labels", "is_cut"), [(["é", 'b"%s', "Z"], True), ([10, -1, 0], True), ([1, 2, 1], False)]
)
def test_cut_graph_has_the_signature_and_answers_of_the_whole(tmp_path, labels, is_cut):
    (path := tmp_path / "m.onnx").write_bytes(zipping(labels))
    whole, cut = load(path), load(path, runs_by_column=True)
    assert cut.signature == whole.signature
    assert repr(cut.run(FEED)) == repr(whole.run(FEED))
    assert isinstance(cut.run_by_column(FEED)[0], MapRows) == is_cut


def test_graph_with_weights_in_another_file_still_runs(tmp_path):
    model, path = onnx.load_from_string(zipping([1, 2, 3])), tmp_path / "m.onnx"
    onnx.save(model, path, save_as_external_data=True, location="k.bin", size_threshold=0)
    assert load(path, runs_by_column=True).run(FEED)[0][1] == {1: 3, 2: 2, 3: 1}


def test_job_writes_what_the_server_replies(job_project, model_app):
    model, rows = zipping(["é", 'b"%s', "Z"]), [{"x": row} for row in FEED["x"].tolist()]
    (job_project.folder / "m.onnx").write_bytes(model)
    job = job_project.spec(code="predictor: {model: m.onnx}").submit(rows)
    assert job.wait() == 0, job.log
    replied = model_app(model).post("/predict", json=rows).json
    assert json.dumps([x["result"] for x in job_project.results()], sort_keys=True) == json.dumps(
        replied, sort_keys=True
    )


def test_predictor_in_a_job_has_the_whole_graph(job_project):
    (job_project.folder / "m.onnx").write_bytes(zipping([1, 2, 3]))
    (job_project.folder / "predictor.py").write_text(
        "class ONNXPredictor:\n"
        "    def __init__(self, onnx_client, config): self.client = onnx_client\n"
        "    def predict(self, payload): return self.client.session.run(None, payload)[0]\n"
    )
    job_project.spec(code="predictor: {type: onnx, path: predictor.py, model: m.onnx}")
    job = job_project.submit([{"x": [[3, 2, 1]]}])
    assert job.wait() == 0, job.log
    assert job_project.results() == [{"row": 0, "result": [{"1": 3, "2": 2, "3": 1}]}]
