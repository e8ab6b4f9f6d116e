import random
import tempfile
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cortex.lib.errors import StorageError
from cortex.lib.storage import archive, urls
from tests.support.models import read_files, tarred, zipped

FILES = {"a.txt": b"one", "deep/é b.bin": random.Random(0).randbytes(2000)}
PACKERS = [zipped, tarred, lambda files: tarred(files, ""), lambda files: tarred(files, "xz")]


def unpacked(data):
    with tempfile.TemporaryDirectory() as scratch:
        path, folder = Path(scratch, "pack"), Path(scratch, "inner/out")
        path.write_bytes(data)
        folder.mkdir(parents=True)
        try:
            archive.unpack(path, folder, "pack")
        finally:
            assert {x for x in read_files(Path(scratch)) if "inner/out/" not in x} == {"pack"}
        return read_files(folder)


@pytest.mark.parametrize("pack", PACKERS)
def test_files_come_out_and_junk_does_not(pack):
    assert unpacked(pack(FILES | {"__MACOSX/._a.txt": b"", ".DS_Store": b""})) == FILES


def test_windows_separators():
    assert unpacked(zipped({"deep\\b": b"x"})) == {"deep/b": b"x"}


@pytest.mark.parametrize("pack", [zipped, tarred])
@pytest.mark.parametrize("name", ["../out.txt", "a/../../out.txt", "/out.txt"])
def test_name_cannot_leave_the_folder(pack, name):
    with pytest.raises(StorageError, match="points outside its folder"):
        unpacked(pack({name: b"x"}))


def test_link_inside_a_tar_becomes_a_copy():
    assert unpacked(tarred({"blob": b"x"}, links={"model": "blob"})) == {
        "blob": b"x",
        "model": b"x",
    }


@pytest.mark.parametrize("target", ["..", "../../pack", "link"])
def test_other_links_are_refused(target):
    with pytest.raises(StorageError, match=r"^pack"):
        unpacked(tarred({"link/out.txt": b"x"}, links={"link": target}))


def test_link_in_a_zip_is_refused():
    link = zipfile.ZipInfo("link")
    link.external_attr = 0o120777 << 16
    with pytest.raises(StorageError, match='"link" is a link'):
        unpacked(zipped({link: b"target"}))


@pytest.mark.parametrize("pack", [zipped, tarred])
def test_size_and_count_are_bounded(pack, monkeypatch):
    monkeypatch.setattr(archive, "ALWAYS_ALLOWED_BYTES", 2**20)
    monkeypatch.setattr(archive, "MAX_FILES", 3)
    with pytest.raises(StorageError, match=r"unpacks to more than 1\.05 MB"):
        unpacked(pack({"zeros": bytes(2 * 2**20)}))
    with pytest.raises(StorageError, match="more than 3 files"):
        unpacked(pack(dict.fromkeys("abcd", b"")))


def test_tar_cut_between_two_files_is_not_whole():
    with pytest.raises(StorageError, match="not a whole zip or tar"):
        unpacked(tarred(FILES, "")[:1024])


@given(st.sampled_from([zipped(FILES), tarred(FILES), tarred(FILES, "bz2")]), st.data())
def test_damage_never_gives_altered_content(whole, data):
    at = data.draw(st.integers(0, len(whole) - 1))
    rest = whole[at + 1 :] if data.draw(st.booleans()) else b""
    try:
        files = unpacked(whole[:at] + bytes([whole[at] ^ 0x10]) + rest)
    except StorageError:
        return
    assert files == FILES


NAMES = st.lists(st.sampled_from(["a", "b", ".", "..", "", "x" * 300]), max_size=3).map("/".join)


@given(st.lists(NAMES, max_size=3), st.dictionaries(NAMES, NAMES, max_size=3), st.booleans())
def test_any_members_and_links_unpack_inside_or_are_refused(names, links, as_zip):
    files = dict.fromkeys(filter(None, names), b"content")
    try:
        found = unpacked(zipped(files) if as_zip else tarred(files, "", links))
    except StorageError:
        return
    assert set(found.values()) <= {b"content"}


@given(st.text("a./\\\0 ", max_size=12))
def test_safe_relative_path_stays_inside(name):
    try:
        inside = urls.safe_relative_path(name, "source")
    except StorageError:
        return
    assert Path("/absent/root") in Path("/absent/root", inside).resolve().parents
