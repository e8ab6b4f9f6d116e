"""The steps of examples/retraining: the gate stops one bad model, and a shadow another."""

import runpy
import shutil

from tests.support.server import ROOT


def test_gate_stops_swapped_labels_and_the_shadow_a_skewed_model(tmp_path, serve):
    leftovers = shutil.ignore_patterns("models", "captures")
    folder = shutil.copytree(ROOT / "examples/retraining", tmp_path / "iris", ignore=leftovers)
    train, send = (runpy.run_path(str(folder / f"{x}.py"))[x] for x in ("train", "send"))
    train("1")
    server = serve(folder)
    url = f"http://127.0.0.1:{server.port}/predict"

    train("2", "swapped")
    assert 'response.species: expected "versicolor", got "virginica"' in server.error_of("2")
    train("3", "skewed")
    server.until_states({"1": "serving", "2": "failed", "3": "shadow"})
    assert send(url).endswith("from version 1")
    assert "rollout.min_agreement is 0.97" in server.error_of("3")
    train("4")
    server.until_states({"1": "serving", "2": "failed", "3": "rejected", "4": "shadow"})
    send(url)
    server.until_states({"2": "failed", "3": "rejected", "4": "serving"})
