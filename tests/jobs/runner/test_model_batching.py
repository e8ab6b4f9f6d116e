"""A job puts many rows to a model at once only where the server would batch them."""

import numpy as np
import pytest
from onnx import helper

from tests.support import models


@pytest.mark.parametrize(("batching", "scale"), [("auto", 1), ("on", 200)])
def test_one_large_value_changes_other_rows_only_on_the_owners_word(job_project, batching, scale):
    """y = x / max(1, the largest x of the run), and one row in twenty is large."""
    nodes = [
        helper.make_node("ReduceMax", ["x"], ["top"]),
        helper.make_node("Max", ["top", "one"], ["scale"]),
        helper.make_node("Div", ["x", "scale"], ["y"]),
    ]
    inputs, outputs = [models.tensor("x", shape=["N"])], [models.tensor("y")]
    (job_project.folder / "m.onnx").write_bytes(
        models.graph(nodes, inputs, outputs, one=np.float32(1))
    )
    job_project.spec(f"batching: {batching}", code="predictor: {model: m.onnx}")
    values = [0, 1, 0.5, 200, *[0] * 16]
    job = job_project.submit([{"x": x} for x in values], "--batch-size", 20)
    assert job.wait() == 0, job.log
    found = [each["result"]["y"] for each in job_project.results()]
    assert found == pytest.approx([0, 1 / scale, 0.5 / scale, 1, *[0] * 16])
    assert ('the operator "ReduceMax"' in job.log) == (batching == "auto")
