import pytest
from hypothesis import given
from hypothesis import strategies as st

from cortex.lib.errors import SpecError
from cortex.lib.project.dotenv_file import export_dotenv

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
def test_values(tmp_path, encoding, newline):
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


def test_it_is_set_before_the_predictor_is_imported(project, serve):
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
