import base64
import gzip
import logging
import random
import socket
import time
from email.utils import formatdate

import pytest

from cortex.compat.cortex.downloader import Downloads, Item, run_downloads
from cortex.lib.errors import (
    AccessDenied,
    NotInStorage,
    ObjectChanged,
    StorageError,
    StorageUnavailable,
)
from cortex.lib.storage import download, web
from cortex.lib.storage.stores import Stores
from cortex.lib.storage.web import WebStorage
from tests.support import models
from tests.support.web import Site

DATA = random.Random(0).randbytes(5000)
SERVER_KINDS = {
    "plain": {},
    "no ranges": {"ranges": False},
    "capped ranges": {"range_cap": 700},
    "weak etag": {"etag": 'W/"{}"', "dated": False},
    "weak etag that misses changes": {"etag": 'W/"same"'},
    "only a date": {"etag": None},
    "no validator": {"etag": None, "dated": False},
    "no length": {"length": False},
    "no length or ranges": {"length": False, "ranges": False},
    "gzip": {"gzip": True},
    "nothing at all": {"etag": None, "dated": False, "length": False, "ranges": False},
}


@pytest.fixture(params=SERVER_KINDS)
def any_site(request, site):
    vars(site).update(SERVER_KINDS[request.param])
    return site


@pytest.fixture
def storage(no_retry_waits):
    return Stores().of("https://")


def content(storage, entry, start=0, stop=None):
    return b"".join(storage.read(entry, start, entry.size if stop is None else stop))


def failure(kind, storage, url):
    """The message, which must keep the URL's secrets."""
    with pytest.raises(StorageError) as caught:
        storage.stat(url.replace("://", "://me:secret@") + "?signature=secret")
    assert type(caught.value) is kind
    assert "secret" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("data", [b"", DATA], ids=["empty", "full"])
def test_file_is_read_from_any_server(any_site, storage, data):
    entry = storage.stat(any_site.put("a%20b.onnx?signature=x", data))
    assert (entry.name, entry.size, content(storage, entry)) == ("a b.onnx", len(data), data)
    assert content(storage, entry, 1000, 3000) == data[1000:3000]
    assert {each.path for each in any_site.seen} == {"/a%20b.onnx?signature=x"}


def test_change_of_the_same_size_is_never_read_as_the_old_file(any_site, storage):
    entry = storage.stat(any_site.put("m", DATA))
    any_site.put("m", DATA[::-1])
    with pytest.raises(ObjectChanged):
        next(piece for piece in storage.read(entry, 0, entry.size) if piece)
    assert content(storage, storage.stat(entry.url)) == DATA[::-1]


def test_poll_needs_no_body(any_site, storage):
    entry = storage.stat(any_site.put("m", DATA))
    any_site.cuts = [0] * 10
    assert storage.stat(entry.url) == entry


def test_file_with_no_validator_is_hashed_again_in_time(site):
    site.etag, site.dated, now = None, False, 0
    storage = WebStorage(clock=lambda: now)
    entry = storage.stat(site.put("m", b"old"))
    assert storage.stat(site.put("m", b"new")) == entry
    now += web.REHASH_SECONDS
    assert storage.stat(entry.url).tag != entry.tag
    assert storage.stat(site.put("m", b"longer")).size == 6


def test_date_that_is_always_the_present_is_no_validator(site, storage):
    def answer(request):
        now = time.time() + 60 * len(site.seen)
        request.date_time_string = lambda: formatdate(now, usegmt=True)
        return 200, {"Last-Modified": request.date_time_string()}, DATA

    site.answer = answer
    entry = storage.stat(f"{site.url}/m")
    assert (storage.stat(entry.url), content(storage, entry)) == (entry, DATA)


def test_endless_body_is_given_up(site, storage, monkeypatch):
    monkeypatch.setattr(web, "MAX_HASHED_BYTES", 1000)
    site.length = False
    assert "goes on past 1 kB" in failure(StorageError, storage, site.put("m", DATA))


@pytest.mark.parametrize(("ranges", "requests"), [(True, 5), (False, 1)])
def test_parts_are_asked_only_of_a_server_with_ranges(site, cache, monkeypatch, ranges, requests):
    monkeypatch.setattr(download, "PART_BYTES", 1000)
    site.ranges = ranges
    assert cache.fetch_file(site.put("m", DATA)).read_bytes() == DATA
    assert len(site.seen) == 1 + requests


def test_download_that_breaks_off_is_resumed(any_site, storage, tmp_path):
    data = random.Random(0).randbytes(3 * 2**20 if any_site.range_cap is None else 5000)
    entry = storage.stat(any_site.put("m", data))
    any_site.cuts = [(any_site.range_cap or len(data)) * 3 // 4]
    download.download(storage, [entry], tmp_path, "m")
    assert (tmp_path / "m").read_bytes() == data


@pytest.mark.parametrize("settings", [{"gzip": True}, {"extra": {"Content-Encoding": "gzip"}}])
def test_tar_gz_keeps_its_own_compression(site, storage, settings):
    vars(site).update(settings)
    packed = gzip.compress(DATA)
    assert content(storage, storage.stat(site.put("m.tar.gz", packed))) == packed


@pytest.mark.parametrize(
    ("headers", "problem"),
    [
        ({"Content-Encoding": "br"}, 'Content-Encoding "br"'),
        ({"Content-Encoding": "gzip"}, "is not the gzip"),
        ({"Content-Type": "text/html; charset=utf-8"}, "is a web page"),
    ],
)
def test_what_is_not_the_file_is_refused(site, storage, headers, problem):
    site.extra = headers
    assert problem in failure(StorageError, storage, site.put("m", b"<!doctype html>"))


def test_file_that_is_only_labelled_a_page_is_read(site, storage):
    site.extra = {"Content-Type": "text/html"}
    assert content(storage, storage.stat(site.put("m", b"\x08\x07"))) == b"\x08\x07"


def test_removed_file_has_changed(site, storage):
    entry = storage.stat(site.put("m", DATA))
    site.files.clear()
    with pytest.raises(ObjectChanged):
        content(storage, entry)


@pytest.mark.parametrize(
    ("status", "kind"),
    [
        (204, StorageError),
        (400, StorageError),
        (401, AccessDenied),
        (403, AccessDenied),
        (404, NotInStorage),
        (429, StorageUnavailable),
        (503, StorageUnavailable),
    ],
)
def test_status_decides_the_kind_of_error(site, storage, status, kind):
    site.answer = lambda request: (status, {}, b"")
    assert str(status) in failure(kind, storage, f"{site.url}/m")


def test_transient_failure_is_retried(site, storage):
    answers = iter([(503, {}, b"")] * 2)
    site.answer = lambda request: next(answers, None)
    assert storage.stat(site.put("m", DATA)).size == len(DATA)


def test_server_that_asks_for_a_wait_is_not_asked_again(site, refused):
    site.answer = lambda request: (429, {"Retry-After": "90"}, b"")
    assert "not asked again for 90 s" in refused(f"{site.url}/m.onnx", status=75)
    assert len(site.seen) == 1


@pytest.mark.parametrize("listens", [False, True])
def test_server_that_is_down_or_silent_is_an_outage(storage, monkeypatch, listens):
    monkeypatch.setattr(web, "TIMEOUTS", (0.05, 0.05))
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listens:
            server.listen()
        failure(StorageUnavailable, storage, f"http://127.0.0.1:{server.getsockname()[1]}/m")


@pytest.mark.parametrize("fault", ["unknown authority", "other name", "no bundle", "bad bundle"])
def test_certificate_fault_says_what_to_do(site, storage, monkeypatch, tmp_path, fault):
    url = site.put("m", DATA)
    if fault == "unknown authority":
        monkeypatch.delenv("REQUESTS_CA_BUNDLE")
    elif fault == "other name":
        url = url.replace("127.0.0.1", "localhost")
    elif fault == "no bundle":
        (tmp_path / "authority.pem").unlink()
    else:
        (tmp_path / "authority.pem").write_text("no certificate")
    assert "set REQUESTS_CA_BUNDLE" in failure(StorageError, storage, url)


def test_redirect_sends_the_password_only_to_its_own_origin(site, storage):
    with Site(tls=False) as home:
        places = {"/m": f"{home.url}/next", "/next": site.put("real", DATA)}
        home.answer = lambda request: (302, {"Location": places[request.path]}, b"")
        entry = storage.stat(home.url.replace("://", "://me:p%40ss@") + "/m")
        assert (entry.name, content(storage, entry)) == ("m", DATA)
    login = "Basic " + base64.b64encode(b"me:p@ss").decode()
    assert {each.headers["Authorization"] for each in home.seen} == {login}
    assert {each.headers["Authorization"] for each in site.seen} == {None}


def test_redirect_never_leaves_https(site, storage):
    with Site(tls=False) as plain:
        site.answer = lambda request: (302, {"Location": plain.put("m?key=secret", DATA)}, b"")
        assert "is not followed" in failure(StorageError, storage, f"{site.url}/m")
    assert not plain.seen


@pytest.mark.parametrize(
    ("place", "problem"),
    [("m", "more than 10 times"), ("file:///m", "not followed"), ("https://[", "malformed")],
)
def test_bad_redirect(site, storage, place, problem):
    site.answer = lambda request: (307, {"Location": place}, b"")
    assert problem in failure(StorageError, storage, f"{site.url}/m")


def test_plain_http_goes_through_no_proxy(storage, monkeypatch):
    with Site(tls=False) as plain, Site(tls=False) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert storage.stat(plain.put("m", DATA)).size == len(DATA)
    assert not proxy.seen


def test_there_are_no_folders_and_no_writes(site, storage):
    with pytest.raises(NotInStorage, match="names one file or archive"):
        list(storage.walk(f"{site.url}/m"))
    with pytest.raises(StorageError, match="read-only"):
        storage.write(f"{site.url}/m", b"")


def test_external_weights_come_with_the_same_token(site, serve, tmp_path):
    for name, data in models.with_external_weights(2).items():
        site.put(f"a%20b/{name}", data)
    server = serve(f"{site.url}/a%20b/model.onnx?token=x")
    assert server.predict([1]) == {"y": [2]}
    assert "token=x" not in server.log + server.request("GET", "/models").text
    assert all(each.path.endswith("?token=x") for each in site.seen)


def test_downloader_unzips_and_keeps_secrets(site, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("cortex"), "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, "cortex")
    url = site.put("m.zip?key=secret", models.zipped({"a/b": "b"}))
    item = Item(url, str(tmp_path / "to"), unzip=True, item_name="the model")
    run_downloads(Downloads([item]), Stores())
    assert models.read_files(tmp_path / "to") == {"a/b": b"b"}
    site.put(url, b"damaged")
    with pytest.raises(StorageError, match=r"m.zip\?\*\*\* is not a whole"):
        run_downloads(Downloads([item]), Stores())
    assert "m.zip" in caplog.text and "secret" not in caplog.text
