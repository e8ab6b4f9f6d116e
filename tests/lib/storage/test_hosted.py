"""What gs://, az:// and hf:// share. conformance/test_sources.py tries the real libraries."""

import ssl
import sys
import threading

import pytest

from cortex.lib.errors import (
    AccessDenied,
    NotInStorage,
    ObjectChanged,
    StorageError,
    StorageUnavailable,
)
from cortex.lib.storage import hosted
from cortex.lib.storage.hosted import Blob, HostedStorage
from cortex.lib.storage.stores import Stores


class Service:
    name = "the service"
    access_advice = "ask for a role"

    def __init__(self):
        self.files = {}
        self.faults = []

    def origin(self):
        return "its endpoint"

    def stat(self, path):
        if self.faults:
            raise self.faults.pop()
        return Blob(path, len(self.files[path]), self.files[path].hex())

    def below(self, path):
        return [self.stat(name) for name in self.files if name.startswith(path)]

    def read(self, blob, start, stop):
        if blob.path not in self.files:
            raise FileNotFoundError
        return self.files[blob.path][start:stop] if self.stat(blob.path) == blob else None


@pytest.fixture
def service():
    return Service()


@pytest.fixture
def storage(service):
    return HostedStorage(service, sleep=lambda seconds: None)


def having(error, **attributes):
    vars(error).update(attributes)
    return error


def test_walk_leaves_out_neighbours_and_markers(service, storage):
    service.files = dict.fromkeys(["b/m/1", "b/m/1/", "b/m/1/d/", "b/m/1/d/a", "b/m/10/a"], b"")
    assert [(x.name, x.url) for x in storage.walk("gs://b/m/1/")] == [("d/a", "gs://b/m/1/d/a")]
    for folder in ("gs://b", "gs://b/m/1/"):
        with pytest.raises(NotInStorage):
            storage.stat(folder)


@pytest.mark.parametrize("files", [{}, {"b/m": b"wxyz"}])
def test_change_between_parts_ends_the_read(service, storage, monkeypatch, files):
    monkeypatch.setattr(hosted, "PART_BYTES", 2)
    service.files = {"b/m": b"abcd"}
    parts = storage.read(storage.stat("gs://b/m"), 0, 4)
    assert next(parts) == b"ab"
    service.files = files
    with pytest.raises(ObjectChanged):
        next(parts)


def test_part_of_another_size_is_refused(service, storage):
    service.files, service.read = {"b/m": b"ab"}, lambda *_: b"unpacked"
    with pytest.raises(StorageError, match="expected 2 bytes, got 8"):
        list(storage.read(storage.stat("gs://b/m"), 0, 2))


@pytest.mark.parametrize(
    ("error", "kind", "advice"),
    [
        (FileNotFoundError(), NotInStorage, "check the path"),
        (PermissionError(), AccessDenied, "ask for a role"),
        (having(Exception(), code=401), AccessDenied, "ask for a role"),
        (having(Exception(), status_code=429), StorageUnavailable, "try later"),
        (ConnectionResetError(), StorageUnavailable, "cannot reach the service at its endpoint"),
        (having(ssl.SSLError(), verify_message="expired"), StorageError, "SSL_CERT_FILE"),
        (ValueError("bad https://host/m?sig=secret"), StorageError, r"m\?\*\*\*; check"),
    ],
)
def test_error_gives_advice(service, storage, error, kind, advice):
    service.faults = [error] * 3
    with pytest.raises(kind, match=advice) as caught:
        storage.stat("gs://b/m")
    assert type(caught.value) is kind


def test_passing_failure_is_retried(service, storage):
    service.files, service.faults = {"b/m": b"a"}, [ConnectionError()] * 2
    assert storage.stat("gs://b/m").size == 1


def test_call_that_hangs_is_an_outage(service, storage, monkeypatch):
    monkeypatch.setattr(hosted, "STAT_SECONDS", 0.01)
    released = threading.Event()
    service.stat = lambda path: released.wait()
    with pytest.raises(StorageUnavailable, match="TimeoutError"):
        storage.stat("gs://b/m")
    released.set()


def test_write_is_refused(storage):
    with pytest.raises(StorageError, match="hf:// is read-only"):
        storage.write("hf://o/r/m", b"")


@pytest.mark.parametrize(
    ("url", "ours", "theirs"),
    [
        ("gs://b/m", "gcs", "gcsfs.core"),
        ("az://c/m", "azure_blobs", "adlfs"),
        ("hf://o/r", "hugging_face", "huggingface_hub"),
    ],
)
def test_missing_library_names_the_extra(monkeypatch, url, ours, theirs):
    monkeypatch.delitem(sys.modules, f"cortex.lib.storage.{ours}", raising=False)
    monkeypatch.setitem(sys.modules, theirs, None)
    with pytest.raises(StorageError, match=r"pip install 'cortex-serve\[fsspec\]'"):
        Stores().of(url)
