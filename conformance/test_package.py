"""The built package, with only its core dependencies."""

import os

from cortex.serve.console.page import PAGE_ROUTES
from tests.support.server import ROOT
from tests.support.tf_serving import times

PREDICTOR = """
    from cortex_internal.lib.log import logger
    from starlette.responses import JSONResponse

    class TensorFlowPredictor:
        def __init__(self, tensorflow_client):
            self.client = tensorflow_client

        def predict(self, payload):
            return JSONResponse(self.client.predict(payload))
"""


def test_wheel_serves_the_example_and_a_cortex_project(wheel, install, serve, project, tf_serving):
    installed = {"command": [install(wheel)], "env": {"PATH": os.defpath}}
    server = serve(ROOT / "examples/iris", **installed)
    flower = {"sepal_length": 6.7, "sepal_width": 3.0, "petal_length": 5.9, "petal_width": 2.3}
    assert server.predict(flower)["species"] == "virginica"
    assert {server.status(x) for x in (*PAGE_ROUTES, "/console/api", "/openapi.json")} == {200}
    assert (installed["command"][0].parents[1] / "py.typed").exists()
    assert server.stop() == 0

    folder = project("- {name: a, predictor: {type: tensorflow, path: predictor.py}}", PREDICTOR)
    port = tf_serving.start({"model": {1: times(2)}}).port
    assert serve(folder, f"--tf-serve-port={port}", **installed).predict({"x": [1]}) == {"y": [2]}
