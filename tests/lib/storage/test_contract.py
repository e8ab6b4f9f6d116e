"""What every Storage does. conformance/test_sources.py runs these on gs:// and az:// too."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from cortex.lib.errors import NotInStorage, ObjectChanged
from cortex.lib.storage import urls
from cortex.lib.storage.stores import Stores


@pytest.fixture(params=["local", "s3", "https"])
def root(request, tmp_path):
    if request.param == "local":
        return str(tmp_path)
    return request.getfixturevalue("bucket" if request.param == "s3" else "site").url


@pytest.fixture
def storage(root):
    return Stores().of(root)


@pytest.fixture
def put(request, root, storage):
    return request.getfixturevalue("site").put if urls.is_web(root) else storage.write


def needs_folders(root):
    if urls.is_web(root):
        pytest.skip("a web server lists no folders")


def content(storage, entry, start=0, stop=None):
    return b"".join(storage.read(entry, start, entry.size if stop is None else stop))


@pytest.mark.parametrize("name", ["plain", "a b+c%20?#é.bin"])
@pytest.mark.parametrize("data", [b"", b"0123456789"])
def test_what_is_written_is_read_and_listed(storage, put, root, name, data):
    url = urls.join(f"{root}/d", name)
    put(url, data)
    entry = storage.stat(url)
    assert (entry.name, entry.size, content(storage, entry)) == (name, len(data), data)
    assert urls.is_web(root) or list(storage.walk(f"{root}/d")) == [entry]


def test_range(storage, put, root):
    put(f"{root}/f", b"0123456789")
    assert content(storage, storage.stat(f"{root}/f"), 3, 7) == b"3456"


@pytest.mark.parametrize("slash", ["", "/"])
def test_walk_leaves_out_neighbours(storage, put, root, slash):
    needs_folders(root)
    for name in ("m/1/a", "m/1/deep/b", "m/10/a", "m/1-old/a"):
        put(f"{root}/{name}", b"x")
    assert sorted(entry.name for entry in storage.walk(f"{root}/m/1{slash}")) == ["a", "deep/b"]


def test_nothing_there(storage, put, root):
    put(f"{root}/folder/f", b"x")
    assert urls.is_web(root) or list(storage.walk(f"{root}/absent")) == []
    for name in ("absent", "folder"):
        with pytest.raises(NotInStorage, match=name):
            storage.stat(f"{root}/{name}")


def test_replaced_file_is_not_read_as_the_old_one(storage, put, root):
    put(f"{root}/f", b"old")
    entry = storage.stat(f"{root}/f")
    put(f"{root}/f", b"new")
    assert storage.stat(f"{root}/f").tag != entry.tag
    with pytest.raises(ObjectChanged):
        content(storage, entry)


def test_listing_goes_past_one_page(storage, put, root):
    needs_folders(root)
    names = [f"{number:04}" for number in range(1005)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: put(f"{root}/many/{name}", b""), names))
    assert sorted(entry.name for entry in storage.walk(f"{root}/many")) == names


def test_of_many_who_create_a_file_one_succeeds(storage, root):
    if urls.is_remote(root) and not urls.is_s3(root):
        pytest.skip("jobs keep their state on disk or in S3")
    url, contents = f"{root}/d/f", [b"%d" % n for n in range(8)]
    assert storage.fetch(url) is None
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda data: storage.create(url, data), contents))
    assert (sum(won), storage.fetch(url)) == (1, contents[won.index(True)])
    assert [entry.url for entry in storage.starting_with(f"{root}/d/")] == [url]
