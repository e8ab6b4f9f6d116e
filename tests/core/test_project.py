"""A project's `.env`, its dependencies, and where its files are put."""

import importlib.util
import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cortex.core.project import export_dotenv
from cortex.lib.errors import SpecError
from cortex.lib.storage.expiry import find_unused
from tests.support import models

TEXT = r"""# a comment
A=1
export B="two words"  # another

C='$A stays'
D=$A/${B}:${ABSENT:-fallback}
E=pa$$word$ABSENT
F="\$A"
G=
"""
VALUES = {
    "A": "1",
    "B": "two words",
    "C": "$A stays",
    "D": "1/two words:fallback",
    "E": "pa$$word$ABSENT",
    "F": "$A",
    "G": "",
}


def exported(tmp_path, data, **environ):
    (tmp_path / ".env").write_bytes(data)
    export_dotenv(tmp_path / ".env", environ)
    return environ


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_dotenv_values_are_read_as_a_shell_reads_them(tmp_path, encoding, newline):
    assert exported(tmp_path, TEXT.replace("\n", newline).encode(encoding), A="old") == VALUES


def test_other_lines_are_named_and_never_shown_or_run(tmp_path, caplog):
    data = b"A=$(date)\n\nnot a secret line\nCORTEX_X=1\nB=2\n"
    assert exported(tmp_path, data) == {"A": "$(date)", "B": "2"}
    assert [message.partition(".env")[2][:15] for message in caplog.messages] == [
        ":3: passed over",
        ":4: passed over",
    ]
    assert "secret" not in caplog.text.replace(str(tmp_path), "")


def test_small_file_cannot_stand_for_a_huge_value(tmp_path):
    with pytest.raises(SpecError, match="over 100,000 characters"):
        exported(tmp_path, b"A=aa\n" + b"A=$A$A$A$A\n" * 30)


@given(st.binary(max_size=30) | st.text("A=$'\"\\{}\n\0 #", max_size=20).map(str.encode))
def test_any_file_gives_only_what_can_be_set(tmp_path, data):
    for name, value in exported(tmp_path, data).items():
        assert name and "=" not in name and "\0" not in name + value


def test_dotenv_is_exported_before_the_predictor_is_imported(project, serve):
    predictor = """
        import os, vendored
        SEEN = [os.environ[name] for name in "AB"]

        class PythonPredictor:
            def predict(self):
                return SEEN
    """
    spec = "- {name: a, predictor: {path: predictor.py, env: {A: spec, B: spec, C: }}}"
    assert serve(
        project(spec, predictor, {".env": "B=file\nPYTHONPATH=lib", "lib/vendored.py": ""})
    ).predict({}) == ["spec", "file"]


SPEC = "- {name: a, kind: RealtimeAPI, predictor: {type: python, path: predictor.py}}"
PREDICTOR = """
    import only_here

    class PythonPredictor:
        def predict(self):
            return [only_here.VERSION, open("ran.txt").read()]
"""
OFFLINE = {"PIP_NO_INDEX": "1", "PIP_CONFIG_FILE": "/dev/null", "PIP_FIND_LINKS": "wheels"}


def wheel(name, version, needs="Summary: none"):
    info = f"{name}-{version}.dist-info"
    files = {
        f"{name}.py": f"VERSION = {version}",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    return {f"wheels/{name}-{version}-py3-none-any.whl": models.zipped(files)}


def test_dependencies_install_when_asked_and_once(project, serve, refused):
    files = {
        "requirements.txt": "\ufeff-r more.txt\r\n",
        "more.txt": "only_here==1",
        "dependencies.sh": 'printf "$WORD" >> ran.txt\r\n',
        ".env": "WORD=ran",
        **wheel("only_here", 1, "Requires-Dist: numpy"),
        **wheel("only_here", 2),
        **wheel("protobuf", 3),
    }
    folder = project(SPEC, PREDICTOR, files)
    log = refused(folder)
    assert "has dependencies.sh and requirements.txt, which is acted on only with --install" in log
    assert not (folder / "ran.txt").exists()

    assert serve(folder, "--install", env=OFFLINE).predict({}) == [1, "ran"]
    again = serve(folder, env=OFFLINE | {"CORTEX_INSTALL": "true"})
    assert (again.predict({}), "unchanged" in again.log) == ([1, "ran"], True)
    assert not any(find_unused(folder.parent / "cache", math.inf))  # as both servers use it
    (folder / "ran.txt").unlink()  # as in a fresh clone
    assert serve(folder, "--install", env=OFFLINE).predict({}) == [1, "ran"]
    (folder / "more.txt").write_text("only_here==2\nprotobuf==3")  # not the server's concern here
    assert serve(folder, "--install", env=OFFLINE).predict({}) == [2, "ranran"]
    importlib.invalidate_caches()
    assert importlib.util.find_spec("only_here") is None  # the server's environment is untouched


def test_failure_stops_the_start_and_is_not_taken_for_done(project, refused):
    folder = project(SPEC, PREDICTOR, {"requirements.txt": "numpy==1", **wheel("numpy", 1)})
    for _ in range(2):
        log = refused(folder, "--install", env=OFFLINE)
        assert "numpy>=1.26" in log
        assert "error: installing requirements.txt failed with status 1" in log


def test_fetched_project_shows_at_project_dir_and_is_never_stale(bucket, serve, tmp_path):
    predictor = f"""
        import shutil

        class PythonPredictor:
            def predict(self):
                shutil.copy("{tmp_path}/mnt/data.txt", "{tmp_path}/mnt/copy.txt")
                return [open("copy.txt").read(), open("data.txt").read()]
    """
    spec = {"name": "a", "id": "a1", "project_key": "p.zip", "predictor": {"path": "p.py"}}
    url = bucket.put("spec.json", json.dumps(spec).encode())
    for text in ("old", "new"):
        bucket.put("p.zip", models.zipped({"p.py": predictor, "data.txt": text}))
        assert serve(f"--spec={url}", f"--project-dir={tmp_path}/mnt").predict({}) == [text, text]
