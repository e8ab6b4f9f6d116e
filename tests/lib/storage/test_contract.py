"""What every Storage does."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from cortex.lib.errors import NotInStorage, ObjectChanged
from cortex.lib.storage.stores import Stores


@pytest.fixture(params=["local", "s3"])
def root(request, tmp_path):
    return request.getfixturevalue("bucket").url if request.param == "s3" else str(tmp_path)


@pytest.fixture
def storage(root):
    return Stores().of(root)


def content(storage, entry, start=0, stop=None):
    return b"".join(storage.read(entry, start, entry.size if stop is None else stop))


@pytest.mark.parametrize("name", ["plain", "a b+c%20?#é.bin"])
@pytest.mark.parametrize("data", [b"", b"0123456789"])
def test_what_is_written_is_read_and_listed(storage, root, name, data):
    storage.write(f"{root}/d/{name}", data)
    entry = storage.stat(f"{root}/d/{name}")
    assert (entry.name, entry.size, content(storage, entry)) == (name, len(data), data)
    assert list(storage.walk(f"{root}/d")) == [entry]


def test_range(storage, root):
    storage.write(f"{root}/f", b"0123456789")
    assert content(storage, storage.stat(f"{root}/f"), 3, 7) == b"3456"


@pytest.mark.parametrize("slash", ["", "/"])
def test_walk_leaves_out_neighbours(storage, root, slash):
    for name in ("m/1/a", "m/1/deep/b", "m/10/a", "m/1-old/a"):
        storage.write(f"{root}/{name}", b"x")
    assert sorted(entry.name for entry in storage.walk(f"{root}/m/1{slash}")) == ["a", "deep/b"]


def test_nothing_there(storage, root):
    storage.write(f"{root}/folder/f", b"x")
    assert list(storage.walk(f"{root}/absent")) == []
    for name in ("absent", "folder"):
        with pytest.raises(NotInStorage, match=name):
            storage.stat(f"{root}/{name}")


def test_replaced_file_is_not_read_as_the_old_one(storage, root):
    storage.write(f"{root}/f", b"old")
    entry = storage.stat(f"{root}/f")
    storage.write(f"{root}/f", b"new")
    assert storage.stat(f"{root}/f").tag != entry.tag
    with pytest.raises(ObjectChanged):
        content(storage, entry)


def test_listing_goes_past_one_page(storage, root):
    names = [f"{number:04}" for number in range(1005)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: storage.write(f"{root}/many/{name}", b""), names))
    assert sorted(entry.name for entry in storage.walk(f"{root}/many")) == names
