"""Downloads are whole, shared between processes, and repeated only for what has changed."""

import fcntl
import os
import pty
import random
import shutil
import struct
import subprocess
import termios
import threading

import pytest

from cortex.lib.errors import NotInStorage, StorageError, StorageUnavailable
from cortex.lib.storage import download
from cortex.lib.storage.local import LocalStorage, translate_os_errors
from cortex.lib.storage.stores import Entry
from tests.support import models
from tests.support.server import CORTEX

DATA = random.Random(0).randbytes(5 * 2**20)


@pytest.fixture
def no_retries(monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")


def test_large_file_comes_in_ranges_at_once(bucket, proxy, cache, monkeypatch):
    monkeypatch.setattr(download, "PART_BYTES", 2 * 2**20)
    together = threading.Barrier(3, timeout=60)

    def hold_until_all_have_come(request):
        if request.is_download:
            together.wait()

    proxy.fault = hold_until_all_have_come
    assert cache.fetch_file(bucket.put("big", DATA)).read_bytes() == DATA
    assert sorted(each.headers["range"] for each in proxy.seen if each.is_download) == [
        "bytes=0-2097151",
        "bytes=2097152-4194303",
        "bytes=4194304-5242879",
    ]


def test_broken_transfer_resumes(bucket, proxy, cache):
    faults = iter(["cut"])
    proxy.fault = lambda request: next(faults, None) if request.is_download else None
    assert cache.fetch_file(bucket.put("big", DATA)).read_bytes() == DATA
    assert not proxy.seen[-1].headers["range"].startswith("bytes=0-")


def test_object_replaced_during_a_download_is_never_mixed(bucket, proxy, cache):
    def replace_midway(request):
        if request.is_download and len(proxy.downloads) == 2:
            bucket.put("big", DATA[::-1])
        return "cut" if request.is_download and len(proxy.downloads) == 1 else None

    proxy.fault = replace_midway
    assert cache.fetch_file(bucket.put("big", DATA)).read_bytes() == DATA[::-1]


def test_only_changed_files_are_fetched_again(bucket, proxy, cache):
    for name in "abc":
        bucket.put(f"m/{name}", name.encode())
    first = cache.fetch_folder(f"{bucket.url}/m")
    proxy.seen.clear()
    assert cache.fetch_folder(f"{bucket.url}/m/") == first
    bucket.put("m/b", b"B")
    bucket.client.delete_object(Bucket=bucket.name, Key="m/c")
    assert models.read_files(cache.fetch_folder(f"{bucket.url}/m")) == {"a": b"a", "b": b"B"}
    assert proxy.downloads == ["m/b"]
    assert models.read_files(first) == {"a": b"a", "b": b"b", "c": b"c"}, "still in use"


@pytest.mark.parametrize("damage", ["file", "record"])
def test_damaged_copy_is_fetched_again(bucket, cache, damage):
    url = bucket.put("f", b"whole")
    path = cache.fetch_file(url)
    (path if damage == "file" else path.parents[2] / "current.json").write_bytes(b"{")
    again = cache.fetch_file(url)
    assert again != path
    assert again.read_bytes() == b"whole"


def test_outage_without_a_whole_copy_fails(bucket, proxy, cache, no_retries):
    url = bucket.put("f", b"whole")
    cache.fetch_file(url).write_bytes(b"cut")
    proxy.fault = lambda request: "drop"
    with pytest.raises(StorageUnavailable):
        cache.fetch_file(url)


def test_deleted_object_is_not_served_from_the_cache(bucket, cache):
    url = bucket.put("f", b"x")
    cache.fetch_file(url)
    bucket.client.delete_object(Bucket=bucket.name, Key="f")
    with pytest.raises(NotInStorage):
        cache.fetch_file(url)


def test_processes_starting_together_fetch_once(bucket, proxy, launch):
    url = bucket.put("model.onnx", models.times(2))
    proxy.fault = lambda request: "stall" if request.is_download else None
    first = launch(url)
    assert proxy.stalled.wait(60)
    second = launch(url)
    second.expect("waiting for another process")
    proxy.resume.set()
    assert [each.ready().predict([1]) for each in (first, second)] == [{"y": [2]}] * 2
    assert proxy.downloads == ["model.onnx"]


def test_killed_download_is_never_taken_for_whole(
    bucket, proxy, launch, refused, tmp_path, no_retries
):
    url = bucket.put("model.onnx", models.times(2))
    proxy.fault = lambda request: "stall" if request.is_download else None
    victim = launch(url)
    assert proxy.stalled.wait(60)
    victim.popen.kill()
    victim.wait()
    assert list(tmp_path.glob("cache/**/model.onnx"))
    proxy.fault = lambda request: "drop"
    assert "cannot reach S3" in refused(url, status=75)
    proxy.fault = lambda request: None
    assert launch(url).ready().predict([1]) == {"y": [2]}
    assert len(list(tmp_path.glob("cache/**/model.onnx"))) == 1


def test_old_copy_leaves_the_disk_once_no_server_uses_it(bucket, serve, tmp_path):
    for factor in (2, 3):
        server = serve(bucket.put("model.onnx", models.times(factor)))
        assert server.predict([1]) == {"y": [factor]}
        server.stop()
    assert len(list(tmp_path.glob("cache/**/model.onnx"))) == 1


def test_download_larger_than_the_disk_is_refused_before_it_starts(tmp_path):
    entry = Entry("f", "unread", shutil.disk_usage(tmp_path).total + 1, "")
    with pytest.raises(StorageError, match=r"m needs .* of disk space.*set --cache-dir"):
        download.download(LocalStorage(), [entry], tmp_path, "m")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_disk_that_fills_up_says_so():
    expected = "cache: no space left on device; free some space"
    with (
        pytest.raises(StorageError, match=expected),
        translate_os_errors("cache"),
        open("/dev/full", "wb", 0) as file,
    ):
        file.write(b"x")


def test_progress_bar_shows_on_a_terminal_only(bucket, refused, tmp_path):
    url = bucket.put("model.onnx", DATA)  # not a model, so each start ends by itself
    assert "%|" not in refused(url)
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    command = [CORTEX, "serve", url, "--port", "0", "--cache-dir", tmp_path / "other"]
    with subprocess.Popen(command, stderr=terminal):
        os.close(terminal)
        shown = b""
        while b"error" not in shown:
            shown += os.read(screen, 4096)
    os.close(screen)
    assert b"%|" in shown
