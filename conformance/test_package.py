"""The built package, with only its core dependencies."""

import os

from tests.support.server import ROOT


def test_wheel_serves_the_example(wheel, install, serve):
    server = serve(ROOT / "examples/iris", command=[install(wheel)], env={"PATH": os.defpath})
    flower = {"sepal_length": 6.7, "sepal_width": 3.0, "petal_length": 5.9, "petal_width": 2.3}
    assert server.predict(flower)["species"] == "virginica"
    assert server.stop() == 0
