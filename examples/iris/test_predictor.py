"""Run it with pytest. No server is needed."""

from pathlib import Path

import pytest

import cortex


@pytest.fixture(scope="module")
def api():
    with cortex.load(Path(__file__).parent) as loaded:
        yield loaded


def test_long_petals_are_virginica(api):
    flower = {"sepal_length": 6.7, "sepal_width": 3.0, "petal_length": 5.9, "petal_width": 2.3}
    assert api.predict(flower)["species"] == "virginica"


def test_missing_measurement_is_named(api):
    with pytest.raises(cortex.HTTPError, match="sepal_width"):
        api.predict({"sepal_length": 6.7})
