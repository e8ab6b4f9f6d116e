"""Runs an SQS server on loopback: MiniStack, behind a proxy that adds the rules it lacks."""

import os
import uuid

import boto3
import pytest
import requests

from tests.support.process import TIMEOUT, Process, eventually, free_port
from tests.support.server import ROOT
from tests.support.sqs_rules import SqsRules


class SqsServer(Process):
    """The SQS server's process."""

    def __init__(self, folder):
        if not (command := ROOT / ".tools/ministack/bin/ministack").exists():
            pytest.fail("no SQS server is installed; `make test` installs one")
        self.port = free_port()
        self._direct_url = f"http://127.0.0.1:{self.port}"
        settings = dict.fromkeys(name for name in os.environ if name.startswith("AWS_")) | {
            "HOME": folder,
            "BIND_HOST": "127.0.0.1",
            "MINISTACK_HOST": "127.0.0.1",
            "GATEWAY_PORT": self.port,
            "SFTP_ENABLED": 0,
            "IOT_MTLS_ENABLED": 0,
            "DOCKER_HOST": f"unix://{folder}/none.sock",  # or it would tidy a real one's containers
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        super().__init__([command], settings)

    def __enter__(self):
        eventually(self._is_ready)
        self.rules = SqsRules(self.port)
        self.url = f"http://127.0.0.1:{self.rules.server_port}"  # for the product
        self.client = boto3.client("sqs", endpoint_url=self._direct_url)  # for a test's own calls
        return self

    def __exit__(self, *_):
        self.rules.shutdown()
        self.rules.server_close()
        super().__exit__()

    def _is_ready(self):
        assert self.popen.poll() is None, self.log
        try:
            return requests.get(f"{self._direct_url}/_ministack/health", timeout=TIMEOUT).ok
        except requests.ConnectionError:
            return False

    def new_queue(self, suffix="", **attributes):
        attributes |= {"FifoQueue": "true"} if suffix else {}
        name = uuid.uuid4().hex + suffix
        return self.client.create_queue(QueueName=name, Attributes=attributes)["QueueUrl"]
