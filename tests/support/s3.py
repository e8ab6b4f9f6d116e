"""Runs a real S3 server on loopback: MinIO, or moto where MinIO is not installed."""

import os
import shutil

import boto3
import pytest
from botocore.config import Config

from tests.support.process import Process, free_port
from tests.support.server import ROOT


class S3Server(Process):
    """The S3 server's process, with a `client` for a test's own calls."""

    def __init__(self, folder):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        search = [str(ROOT / ".tools/minio/bin"), str(ROOT / ".tools/moto/bin"), os.environ["PATH"]]
        search = os.pathsep.join(search)
        minio, moto = shutil.which("minio", path=search), shutil.which("moto_server", path=search)
        self.is_minio = minio is not None
        if minio:
            address = ["--address", f"127.0.0.1:{self.port}", "--certs-dir", folder / "certs"]
            settings = {
                "MINIO_UPDATE": "off",
                "MINIO_CALLHOME_ENABLE": "off",
                "MINIO_BROWSER": "off",
                "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
                "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
            }
            super().__init__([minio, "server", folder / "data", *address], settings)
        elif moto:
            settings = {"MOTO_EC2_LOAD_DEFAULT_AMIS": "false"}
            super().__init__([moto, "-H", "127.0.0.1", "-p", self.port], settings)
        else:
            pytest.fail("no S3 server is installed; `make test` installs one")

    def __enter__(self):
        self.expect(r"API: http|Running on http")
        config = Config(retries={"mode": "standard", "max_attempts": 10})
        self.client = boto3.client("s3", endpoint_url=self.url, config=config)
        return self


class Bucket:
    """A new bucket on the S3 server."""

    def __init__(self, server, name):
        self.client = server.client
        self.name = name
        self.url = f"s3://{name}"
        self.client.create_bucket(Bucket=name)

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)
        return f"{self.url}/{key}"

    def objects(self, prefix):
        listed = self.client.list_objects_v2(Bucket=self.name, Prefix=prefix).get("Contents", [])
        return {
            key: self.client.get_object(Bucket=self.name, Key=key)["Body"].read()
            for key in (item["Key"] for item in listed)
        }
