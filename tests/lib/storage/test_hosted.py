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
from cortex.lib.storage.hosted import HostedStorage
from cortex.lib.storage.stores import Entry, Stores


class FakeStorage(HostedStorage):
    service = "the service"
    access_advice = "ask for a role"

    def __init__(self):
        super().__init__()
        self.files = {}
        self.faults = []

    def origin(self):
        return "its endpoint"

    def _stat(self, path):
        if self.faults:
            raise self.faults.pop()
        return Entry(path, f"gs://{path}", len(self.files[path]), self.files[path].hex())

    def _list(self, path):
        return [self._stat(name) for name in self.files if name.startswith(path)]

    def _read(self, path, tag, start, stop):
        if path not in self.files:
            raise FileNotFoundError
        return self.files[path][start:stop] if self._stat(path).tag == tag else None


@pytest.fixture
def storage(no_retry_waits):
    return FakeStorage()


def having(error, **attributes):
    vars(error).update(attributes)
    return error


def test_walk_leaves_out_neighbours_and_markers(storage):
    storage.files = dict.fromkeys(["b/m/1", "b/m/1/", "b/m/1/d/", "b/m/1/d/a", "b/m/10/a"], b"")
    assert [(x.name, x.url) for x in storage.walk("gs://b/m/1/")] == [("d/a", "gs://b/m/1/d/a")]
    for folder in ("gs://b", "gs://b/m/1/"):
        with pytest.raises(NotInStorage):
            storage.stat(folder)


@pytest.mark.parametrize("files", [{}, {"b/m": b"wxyz"}])
def test_change_between_parts_ends_the_read(storage, monkeypatch, files):
    monkeypatch.setattr(hosted, "PART_BYTES", 2)
    storage.files = {"b/m": b"abcd"}
    parts = storage.read(storage.stat("gs://b/m"), 0, 4)
    assert next(parts) == b"ab"
    storage.files = files
    with pytest.raises(ObjectChanged):
        next(parts)


def test_part_of_another_size_is_refused(storage):
    storage.files, storage._read = {"b/m": b"ab"}, lambda *_: b"unpacked"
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
def test_error_gives_advice(storage, error, kind, advice):
    storage.faults = [error] * 3
    with pytest.raises(kind, match=advice) as caught:
        storage.stat("gs://b/m")
    assert type(caught.value) is kind


def test_transient_failure_is_retried(storage):
    storage.files, storage.faults = {"b/m": b"a"}, [ConnectionError()] * 2
    assert storage.stat("gs://b/m").size == 1


def test_call_that_hangs_is_an_outage(storage, monkeypatch):
    monkeypatch.setattr(hosted, "STAT_SECONDS", 0.01)
    released = threading.Event()
    storage._stat = lambda path: released.wait()
    with pytest.raises(StorageUnavailable, match="TimeoutError"):
        storage.stat("gs://b/m")
    released.set()


def test_write_is_refused(storage):
    with pytest.raises(StorageError, match="hf:// is read-only"):
        storage.write("hf://o/r/m", b"")


@pytest.mark.parametrize(
    ("url", "library"),
    [
        ("gs://b/m", "gcsfs.core"),
        ("az://c/m", "adlfs"),
        ("hf://o/r", "huggingface_hub"),
    ],
)
def test_missing_library_names_the_extra(monkeypatch, url, library):
    monkeypatch.setitem(sys.modules, library, None)
    extra = "huggingface" if url.startswith("hf") else "fsspec"
    with pytest.raises(StorageError, match=rf"pip install 'cortex-serve\[{extra}\]'"):
        Stores().of(url)
