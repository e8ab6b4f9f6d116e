"""`cortex download`."""

import base64
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cortex.compat.cortex.downloader import read_downloads, run_downloads
from cortex.lib.errors import SpecError, StorageError
from cortex.lib.storage.stores import Stores
from tests.support import models
from tests.support.process import Process
from tests.support.server import CORTEX
from tests.support.tf_serving import export


def encoded(value):
    return base64.urlsafe_b64encode(json.dumps(value).encode()).decode()


@pytest.fixture
def fetched(tmp_path):
    def fetched(source, **options):
        item = {"from": source, "to": str(tmp_path / "to"), **options}
        run_downloads(read_downloads(encoded([item]).rstrip("=")), Stores())
        return models.read_files(tmp_path / "to")

    return fetched


def test_command_and_its_log(bucket, tmp_path):
    items = [
        {
            "from": bucket.put("p.zip", models.zipped({"a/b.py": "b"})),
            "to": str(tmp_path),
            "unzip": True,
            "item_name": "the project code",
            "hide_from_log": True,
            "hide_unzipping_log": True,
        },
        {"from": bucket.put("m.onnx", b"m"), "to": str(tmp_path), "item_name": "the model"},
    ]
    argument = encoded({"download_args": items, "last_log": "pulling the image"})
    with Process([CORTEX, "download", f"--download={argument}"]) as process:
        assert process.wait() == 0
    assert models.read_files(tmp_path) == {"a/b.py": b"b", "m.onnx": b"m"}
    assert [line.partition("INFO ")[2] for line in process.log.splitlines()] == [
        "downloading the project code",
        f"downloading the model from {bucket.url}/m.onnx",
        "pulling the image",
    ]


def test_exit_statuses(bucket, tmp_path):
    absent = encoded([{"from": f"{bucket.url}/absent", "to": str(tmp_path)}])
    for argument, status, problem in (("{}", 2, "expected URL-safe base64"), (absent, 1, "absent")):
        with Process([CORTEX, "download", f"--download={argument}"]) as process:
            assert process.wait() == status
        assert problem in process.log and "Traceback" not in process.log


def test_tree_replaces_an_earlier_run_and_leaves_its_neighbours(bucket, fetched):
    bucket.put("old/m/stale", b"s")
    bucket.put("m/sub/a", b"a")
    bucket.put("m2/b", b"b")
    assert fetched(f"{bucket.url}/old/m/") == {"m/stale": b"s"}
    assert fetched(f"{bucket.url}/m") == {"m/sub/a": b"a"}


def test_unzip_keeps_other_files(bucket, fetched):
    for name in "ab":
        found = fetched(bucket.put("p.zip", models.zipped({f"d/{name}": name})), unzip=True)
    assert found == {"d/a": b"a", "d/b": b"b"}


@pytest.mark.parametrize(
    "files",
    [export(2, "export/"), export(2), export(2, "a/b/"), export(9, "9/") | export(2, "10/")],
)
def test_any_zip_layout_becomes_the_version(bucket, fetched, tmp_path, files):
    options = {"unzip": True, "tf_model_version_rename": str(tmp_path / "to/1")}
    for _ in range(2):
        found = fetched(bucket.put("m.zip", models.zipped(files)), **options)
        assert found == {"1/saved_model.pb": b"2", "1/variables/index": b"i"}


@pytest.mark.parametrize(
    ("files", "problem"),
    [({"a": "", "b": ""}, "expected one folder"), ({"a": "", "../b": ""}, "points outside")],
)
def test_bad_archive_leaves_nothing(bucket, fetched, tmp_path, files, problem):
    options = {"unzip": True, "tf_model_version_rename": str(tmp_path / "to/1")}
    with pytest.raises(StorageError, match=problem):
        fetched(bucket.put("m.zip", models.zipped(files)), **options)
    assert [path.name for path in tmp_path.rglob("*")] == ["to"]


@given(st.text(max_size=12) | st.binary(max_size=12).map(lambda x: base64.b64encode(x).decode()))
def test_any_argument_is_read_or_refused(text):
    try:
        assert not read_downloads(text).download_args
    except SpecError as error:
        assert "expected" in str(error)
