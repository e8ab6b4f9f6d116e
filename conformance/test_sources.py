"""hf:// against the Hub, and gs:// and az:// against emulators on loopback.

Every library is given an emulator's credentials or none, so that it looks for no others.
"""

import base64
import hashlib
import json
import shutil
import socket
import sys
import uuid
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import requests
from msgspec.structs import replace

from cortex.lib.errors import (
    AccessDenied,
    NotInStorage,
    ObjectChanged,
    StorageError,
    StorageUnavailable,
)
from cortex.lib.storage import download, urls
from cortex.lib.storage.stores import Stores
from tests.lib.storage.test_contract import *  # noqa: F403
from tests.support import models
from tests.support.process import Process, eventually, free_port
from tests.support.server import ROOT
from tests.support.web import Site

MINILM = "hf://Xenova/all-MiniLM-L6-v2"
QUANTIZED_SHA256 = "afdb6f1a0e45b715d0bb9b11772f032c399babd23bfc31fed1c170afc848bdb1"
AZURE_KEY = base64.b64encode(b"only for the emulator").decode()


def program(name, folder, advice):
    return shutil.which(name, path=folder) or shutil.which(name) or pytest.skip(advice)


def await_port(port, process):
    def is_open():
        assert process.popen.poll() is None, process.log
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    eventually(is_open)


@pytest.fixture(scope="module")
def gcs_emulator(tmp_path_factory):
    advice = "needs the conformance extra"
    pytest.importorskip("gcsfs", reason=advice)
    command, port = (
        program("gcp-storage-emulator", Path(sys.executable).parent, advice),
        free_port(),
    )
    options = ["start", "--host", "127.0.0.1", "--port", port, "--in-memory", "--quiet"]
    with Process([command, *options], cwd=tmp_path_factory.mktemp("gcs")) as process:
        await_port(port, process)
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(scope="module")
def azurite(tmp_path_factory):
    pytest.importorskip("adlfs", reason="needs the conformance extra")
    folder, port = ROOT / ".tools/azurite/node_modules/.bin", free_port()
    command = program("azurite-blob", folder, "needs npm install --prefix .tools/azurite azurite")
    options = ["--blobHost", "127.0.0.1", "--blobPort", port, "--inMemoryPersistence", "--silent"]
    with Process(
        [command, *options, "--disableTelemetry", "--skipApiVersionCheck"],
        {"AZURITE_ACCOUNTS": f"account:{AZURE_KEY}"},
        cwd=tmp_path_factory.mktemp("azurite"),
    ) as process:
        await_port(port, process)
        yield f"http://127.0.0.1:{port}"


def point_at(endpoint, monkeypatch, key=AZURE_KEY):
    """Both clouds' libraries. It gives Azure's connection string."""
    connection = f"AccountName=account;AccountKey={key};BlobEndpoint={endpoint}/account"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection)
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", endpoint)
    return connection


@pytest.fixture(params=["gs", "az"])
def place(request, monkeypatch):
    """A new bucket's URL, and a way to write there."""
    name = f"b{uuid.uuid4().hex}"
    endpoint = request.getfixturevalue("gcs_emulator" if request.param == "gs" else "azurite")
    connection = point_at(endpoint, monkeypatch)
    if request.param == "az":
        from azure.storage.blob import ContainerClient

        container = ContainerClient.from_connection_string(connection, name)
        container.create_container()

        def put(url, data, **options):
            container.upload_blob(urls.split(url)[1], data, overwrite=True, **options)
    else:
        requests.post(f"{endpoint}/storage/v1/b", json={"name": name}).raise_for_status()

        def put(url, data):
            # In one request it cannot take an empty file.
            start = f"{endpoint}/upload/storage/v1/b/{name}/o?uploadType=resumable"
            upload = requests.post(start, json={"name": urls.split(url)[1]}).headers["Location"]
            span = f"0-{len(data) - 1}" if data else "*"
            headers = {
                "Content-Range": f"bytes {span}/{len(data)}",
                "Content-Type": "application/octet-stream",
            }
            requests.put(upload, data, headers=headers).raise_for_status()

    return f"{request.param}://{name}", put


@pytest.fixture
def root(place):
    return place[0]


@pytest.fixture
def put(place):
    return place[1]


def test_listing_is_fresh_and_has_no_markers(storage, put, root):
    for name in ("m/", "m/empty/", "m/a"):
        put(f"{root}/{name}", b"")
    if root.startswith("az"):
        put(f"{root}/m/folder", b"", metadata={"hdi_isfolder": "true"})
    (first,) = storage.walk(f"{root}/m")
    put(f"{root}/m/a", b"a")
    put(f"{root}/m/b", b"b")
    changed, added = sorted(storage.walk(root), key=lambda entry: entry.name)
    assert (changed.tag != first.tag, added.name) == (True, "m/b")


def test_file_comes_in_parts(put, root, cache, monkeypatch):
    monkeypatch.setattr(download, "PART_BYTES", 100)
    put(f"{root}/m.bin", bytes(range(256)))
    assert cache.fetch_file(f"{root}/m.bin").read_bytes() == bytes(range(256))


@pytest.mark.parametrize("workers", [1, 2])
def test_newest_version_is_served(put, root, serve, project, workers):
    for version in (9, 10):
        put(f"{root}/m/{version}/model.onnx", models.times(version))
    spec = f"predictor: {{models: {{path: '{root}/m'}}, processes_per_replica: {workers}}}"
    assert serve(project(spec)).predict([1]) == {"y": [10]}


def test_missing_bucket(storage, root):
    with pytest.raises(NotInStorage):
        storage.stat(f"{root}x/m")


def test_wrong_azure_key(azurite, monkeypatch):
    point_at(azurite, monkeypatch, base64.b64encode(b"wrong").decode())
    with pytest.raises(AccessDenied, match="AZURE_STORAGE_ACCOUNT_KEY"):
        Stores().of("az://c").stat("az://container/m")


def test_azure_with_no_account(monkeypatch):
    pytest.importorskip("adlfs")
    for name in ("CONNECTION_STRING", "ACCOUNT_NAME"):
        monkeypatch.delenv(f"AZURE_STORAGE_{name}", raising=False)
    with pytest.raises(StorageError, match="needs a storage account"):
        Stores().of("az://c")


@pytest.fixture(params=["gs://bucket/m", "az://container/m", "hf://owner/name/m"])
def url(request):
    for library in ("gcsfs", "adlfs", "huggingface_hub"):
        pytest.importorskip(library, reason="needs the conformance extra")
    return request.param


def storage_at(endpoint, url, monkeypatch):
    from huggingface_hub import constants

    point_at(endpoint, monkeypatch)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    return Stores().of(url)


@pytest.mark.parametrize(
    ("status", "kind"),
    [
        (401, (AccessDenied, NotInStorage)),  # the Hub's answer for an unknown repository
        (403, AccessDenied),
        (404, NotInStorage),
        (429, StorageUnavailable),
        (502, StorageUnavailable),
        (503, StorageUnavailable),
    ],
)
def test_each_librarys_errors_are_understood(url, monkeypatch, status, kind):
    with Site(tls=False) as site, pytest.raises(kind):
        site.answer = lambda request: (status, {}, b"")
        storage_at(site.url, url, monkeypatch).stat(url)


def test_endpoint_that_is_down_is_an_outage(url, monkeypatch):
    with socket.socket() as closed, pytest.raises(StorageUnavailable):
        closed.bind(("127.0.0.1", 0))
        storage_at(f"http://127.0.0.1:{closed.getsockname()[1]}", url, monkeypatch).stat(url)


def test_unknown_authority_is_no_outage(url, monkeypatch):
    with Site() as site, pytest.raises(StorageError, match="SSL_CERT_FILE"):
        storage_at(site.url, url, monkeypatch).stat(url)


def test_origin_is_the_endpoint_and_no_secret(url, monkeypatch):
    origins = {storage_at(f"http://127.0.0.1:{x}", url, monkeypatch).origin() for x in (1, 2)}
    assert len(origins) == 2 and AZURE_KEY not in str(origins)


@pytest.mark.parametrize("url", ["hf://owner/name/m"], indirect=True)
def test_new_commit_is_seen_and_never_mixed_in(url, monkeypatch):
    commits = {"a" * 40: b"old"}

    def hub(request):
        path, head = unquote(urlsplit(request.path).path), max(commits)
        data = next((commits[sha] for sha in commits if sha in path), commits[head])
        if "/resolve/" in path:
            return 200, {}, data
        file = {"type": "file", "path": "m", "size": len(data), "oid": data.hex()}
        body = [file] if "/tree/" in path else {"id": "owner/name", "sha": head}
        return 200, {}, json.dumps(body).encode()

    with Site(tls=False) as site:
        site.answer = hub
        storage = storage_at(site.url, url, monkeypatch)
        old = storage.stat(url)
        site.seen.clear()
        assert (storage.stat(url), len(site.seen)) == (old, 1)
        commits["b" * 40] = b"new"
        assert b"".join(storage.read(old, 0, 3)) == b"old"
        (new,) = storage.walk("hf://owner/name")
        assert b"".join(storage.read(new, 0, 3)) == b"new"
        with pytest.raises(ObjectChanged):
            list(storage.read(old, 0, 3))


@pytest.fixture
def hub():
    pytest.importorskip("huggingface_hub", reason="needs the conformance extra")
    return Stores().of(MINILM)


def test_file_from_the_hub(hub, cache):
    url = f"{MINILM}/onnx/model_quantized.onnx"
    assert hashlib.sha256(cache.fetch_file(url).read_bytes()).hexdigest() == QUANTIZED_SHA256
    with pytest.raises(ObjectChanged):
        list(hub.read(replace(hub.stat(url), tag="another"), 0, 1))


@pytest.mark.parametrize("revision", ["", "@main"])
def test_folder_on_the_hub(hub, revision):
    top = MINILM + revision
    assert hub.stat(f"{top}/onnx/model_quantized.onnx") in hub.walk(f"{top}/onnx")
    assert {"config.json", "onnx/model.onnx"} <= {entry.name for entry in hub.walk(top)}
    assert list(hub.walk(f"{top}/onn")) == []
    for name in ("onnx", "absent"):
        with pytest.raises(NotInStorage):
            hub.stat(f"{top}/{name}")


def test_model_from_the_hub_is_served(hub, serve):
    server = serve(f"{MINILM}/onnx/model_quantized.onnx")
    row = {"input_ids": [101, 102], "attention_mask": [1, 1], "token_type_ids": [0, 0]}
    assert "last_hidden_state" in server.predict(row)
