"""However user code fails, the caller is answered and nothing stays behind."""

import pytest

pytestmark = pytest.mark.usefixtures("engine")

PREDICTOR = """
    import gc, sys, weakref

    class Unspeakable(Exception):
        def __str__(self):
            raise RuntimeError

    class Leaving:
        def __array__(self, *_, **__):
            sys.exit(1)

    class PythonPredictor:
        def __init__(self, config):
            self.held = weakref.WeakSet()

        def predict(self, payload):
            gc.disable()
            if payload == "count":
                return len(self.held)
            self.held.add(result := Leaving())
            if payload == "exit":
                return result
            raise {"unspeakable": Unspeakable, "raise": ValueError}[payload]
"""
BATCHED = (
    PREDICTOR
    + """
        def predict_batch(self, payloads):
            return list(map(self.predict, payloads))
"""
)


@pytest.mark.parametrize("predictor", [PREDICTOR, BATCHED], ids=["alone", "batched"])
def test_failed_call_is_freed_without_the_collector(project, serve, predictor):
    server = serve(project("predictor: {path: predictor.py}", predictor))
    assert {server.post(json=x).status_code for x in ["raise", "exit"] * 5} == {500}
    assert server.predict("count") <= 1  # the last may not have been let go yet


def test_exception_whose_str_fails_is_still_answered(project, serve):
    server = serve(project('compat: "0.13"\npredictor: {path: predictor.py}', PREDICTOR))
    assert server.post(json="unspeakable").status_code == 500
