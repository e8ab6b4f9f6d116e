"""MinIO on loopback, as the only S3 that this process and its servers know."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from urllib.request import urlopen

import boto3

from benchmarks.models.waiting import until
from benchmarks.processes import end, free_port

_TOOLS = Path(__file__).parents[2] / ".tools/minio/bin"
_USER, _PASSWORD = "testing", "testing123"


def endpoint(port):
    return f"http://127.0.0.1:{port}"


class Bucket:
    name = "models"

    def __init__(self, port):
        self.port = port
        self._client = boto3.Session().client("s3", endpoint_url=endpoint(port))

    def create(self):
        self._client.create_bucket(Bucket=self.name)

    def url(self, prefix):
        return f"s3://{self.name}/{prefix}"

    def put(self, key, data):
        self._client.put_object(Bucket=self.name, Key=key, Body=data)

    def put_all(self, objects):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(self.put, objects, objects.values()))

    def fetch_all(self, prefix, folder):
        folder.mkdir()
        pages = self._client.get_paginator("list_objects_v2")
        for key in pages.paginate(Bucket=self.name, Prefix=prefix).search("Contents[].Key"):
            self._client.download_file(self.name, key, str(folder / key.removeprefix(prefix)))

    def remove(self, key):
        self._client.delete_object(Bucket=self.name, Key=key)

    def count(self, prefix):
        """The least that a poll could do: a listing, page by page."""
        pages = self._client.get_paginator("list_objects_v2")
        return sum(x["KeyCount"] for x in pages.paginate(Bucket=self.name, Prefix=prefix))


@contextmanager
def minio(folder):
    """Gives an empty bucket."""
    if not (program := shutil.which("minio") or shutil.which("minio", path=_TOOLS)):
        sys.exit("these runs need MinIO; put it on PATH, or run `make s3-server` with micromamba")
    port = free_port()
    _forget_other_accounts(port)
    settings = {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "MINIO_UPDATE": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_ROOT_USER": _USER,
        "MINIO_ROOT_PASSWORD": _PASSWORD,
    }
    words = [program, "server", folder / "data", "--address", f"127.0.0.1:{port}"]
    process = subprocess.Popen(
        [*words, "--certs-dir", folder / "certs"],
        env=settings,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        until(lambda: _is_ready(port), "MinIO to start")
        bucket = Bucket(port)
        bucket.create()
        yield bucket
    finally:
        end(process)


def _forget_other_accounts(port):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID=_USER,
        AWS_SECRET_ACCESS_KEY=_PASSWORD,
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ENDPOINT_URL=endpoint(port),
    )


def _is_ready(port):
    try:
        with urlopen(f"{endpoint(port)}/minio/health/cluster", timeout=10):
            return True
    except OSError:
        return False
