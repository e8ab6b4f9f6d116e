"""Behaviour that only the fast engine has. Tests with the `engine` fixture cover the rest."""

from tests.support import models

FAST = ("--engine", "Fast")


def test_start_names_the_extra_that_is_missing(scripted, refused, tmp_path):
    hiding = {"sitecustomize.py": "import sys; sys.modules['uvloop'] = None"}
    env = {"PYTHONPATH": models.write_files(tmp_path / "site", hiding)}
    assert "install cortex-serve[fast]" in refused(scripted(), *FAST, env=env)


def test_it_loads_no_flask_and_names_the_keys_that_are_for_waitress(project, serve):
    predictor = "import sys\nclass PythonPredictor:\n  def predict(self): return list(sys.modules)"
    spec = "predictor: {path: predictor.py, config: {waitress_ident: mine}}"
    server = serve(project(spec, predictor), *FAST)
    assert 'not acted on by the fast engine: "waitress_ident"' in server.log
    assert {"flask", "httptools"} & set(server.predict({})) == {"httptools"}
