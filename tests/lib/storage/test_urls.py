from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cortex.lib.storage import urls
from cortex.lib.storage.archive import is_archive

NAMES = st.text("ab .%?#@:+&=é2F", min_size=1, max_size=8).filter(lambda name: name.strip("."))
QUERIES = st.just("") | st.text("ab/?#@.%=&", max_size=8).map("?".__add__)
FOLDERS = st.sampled_from(["/d", "s3://b", "gs://b/d", "az://c/d", "hf://o/r@v1"])
SCRAPS = st.sampled_from([*"/:@?#[]\\%. \n\ud800a1", "//", "https", "http", "s3", "hf", "::1"])


@pytest.mark.parametrize(
    "url",
    [
        "predictor.py:Class",
        "/models/a:/b",
        "S3://b/k?#%",
        "gs://b",
        "az://c/m",
        "hf://o/r@refs/pr/1/m.onnx",
        "https://me:p%2F@host:8443/a b?c",
        "http://localhost/m",
        "http://127.0.0.2:1/m",
        "http://[::1]:1/m",
    ],
)
def test_place_that_can_be_read(url):
    assert urls.problem(url) is None
    assert urls.is_remote(url) == ("://" in url)
    assert urls.is_s3(url) == url.startswith("S3")


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("ftp://me:secret@host/m", "Models come from a local path, s3://, gs://, az://, hf:// or"),
        ("runs:/1/model", "runs:/ is not supported; give the place where MLflow"),
        ("models:/iris/1", "MLflow"),
        ("abfs://c/m", "write az://container/blob"),
        ("gcs://b/m", "write gs://bucket/key"),
        ("file:///m", "file:// is not supported; write the path alone"),
        ("htps://host/m", "write https://host/file"),
        ("s3:b/m", "names no bucket; write s3://bucket/key"),
        ("gs:///m", "names no bucket"),
        ("hf://gpt2", "names no repository"),
        ("s3://id:secret@b/m", "in the environment"),
        ("az://c/m?sv=1&sig=secret", "AZURE_STORAGE_SAS_TOKEN"),
        ("https:/host/m?secret", "is not a URL"),
        ("https://host:port/m", "is not a URL"),
        ("https://me:a/secret@host/m", "percent-escape"),
        ("https://me:secret?secret@host/m", "percent-escape"),
        ("http://host\\@127.0.0.1/m", "is not a URL"),
        ("http://host/m?secret", "use https://"),
        ("http://localhost.example/m", "use https://"),
        ("http://127.0.0.1@host/m", "use https://"),
    ],
)
def test_problem_gives_the_way_out(url, advice):
    assert advice in urls.problem(url)
    assert "secret" not in urls.problem(url)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:pw@host:1/a@b?key=x", "https://***@host:1/a@b?***"),
        ("https://token@host#x", "https://***@host#***"),
        ("s3://b/what?#", "s3://b/what?#"),
        ("hf://o/r@v1/m", "hf://o/r@v1/m"),
        ("/a@b?c", "/a@b?c"),
    ],
)
def test_url_is_shown_without_its_secrets(url, shown):
    assert urls.shown(url) == shown


@pytest.mark.parametrize(
    ("url", "parent", "name"),
    [
        ("/m", "/", "m"),
        ("s3://b/", "s3://b", "b"),
        ("s3://b/d/a%20b?c/", "s3://b/d", "a%20b?c"),
        ("gs://b/m", "gs://b", "m"),
        ("https://me:pw@host?a/b", "https://me:pw@host?a/b", "host"),
        ("https://host/d/a%20b.zip?c=/d", "https://host/d?c=/d", "a b.zip"),
        ("https://host/o/..%2Fm.onnx", "https://host/o", "m.onnx"),
    ],
)
def test_parent_and_basename(url, parent, name):
    assert (urls.parent(url), urls.basename(url)) == (parent, name)


def test_resolve():
    assert urls.resolve("/d", "HTTPS://host/a/../B?c//d") == "https://host/a/../B?c//d"
    assert urls.resolve("https://host/a?k=/..", "../../b c") == "https://host/b%20c?k=/.."
    assert urls.resolve("gs://b/a", "../m") == "gs://b/m"
    assert urls.resolve("gs://b/a", "/m") == "/m"


def test_archive_is_known_by_its_path():
    assert is_archive("https://host/m%2EZIP?a=b") and is_archive("s3://b/m?a=b.zip")
    assert not is_archive("https://host/m?a=b.zip") and not is_archive("s3://b/m.zip?a")


@given(FOLDERS, NAMES)
def test_keys_stay_as_written(folder, name):
    url = urls.join(folder, name)
    assert url == f"{folder}/{name}" == urls.resolve(folder, name)
    assert (urls.parent(url), urls.basename(url)) == (folder, name)


@given(NAMES, QUERIES)
def test_web_url_comes_apart_as_it_was_joined(name, query):
    folder = f"https://host/a%20b{query}"
    url = urls.join(folder, name)
    assert (urls.parent(url), urls.basename(url), urls.problem(url)) == (folder, name, None)
    assert urls.resolve(folder, name) == url


@given(NAMES, QUERIES, st.sampled_from(["https", "http", "ftp"]))
def test_secrets_are_never_shown(password, query, scheme):
    url = f"{scheme}://me:{quote(password, safe='@:')}secret@host/m{query or '?'}secret"
    assert urls.shown(url) == urls.shown(urls.shown(url)) == f"{scheme}://***@host/m?***"


@given(st.sampled_from(["", "https://", "http://", "hf://"]), st.lists(SCRAPS, max_size=8))
def test_any_text_is_judged_without_a_crash(start, scraps):
    url = start + "".join(scraps)
    urls.shown(url)
    if urls.problem(url) is None:
        assert "/" not in urls.basename(url)
        assert urls.scheme(urls.parent(url)) == urls.scheme(url)
