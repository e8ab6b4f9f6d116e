"""HTTPS, and gRPC over TLS."""

import http.client
import json
import os
import signal
import ssl
import sys
import threading
from collections import Counter

import grpc
import pytest
import requests
import trustme

from tests.support import models
from tests.support.grpc_caller import V2, GrpcCaller
from tests.support.process import TIMEOUT, Process, eventually

SPEC = "predictor: {models: {path: m.onnx}}\nlimits: {max_connection_age: 1s, max_body_size: 8MB}"
TENSOR = {"name": "x", "datatype": "FP32", "shape": [1], "contents": {"fp32_contents": [2]}}


class Certificates:
    """Issues certificates for 127.0.0.1 into two files, as a renewal does."""

    def __init__(self, folder):
        self._authority = trustme.CA()
        self.trusted, self.chain, self.key = (folder / f"{x}.pem" for x in ("ca", "cert", "key"))
        self._authority.cert_pem.write_to_path(self.trusted)
        self.flags = "--engine", "fast", "--tls-cert", self.chain, "--tls-key", self.key
        self.renew()

    def renew(self):
        """Replace both files, and return the certificate as a client gets it."""
        issued = self._authority.issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(self.chain)
        issued.private_key_pem.write_to_path(self.key)
        return ssl.PEM_cert_to_DER_cert(self.chain.read_text())

    def connect(self, port):
        context = ssl.create_default_context(cafile=self.trusted)
        return http.client.HTTPSConnection("127.0.0.1", port, timeout=TIMEOUT, context=context)

    def served(self, port):
        return ssl.PEM_cert_to_DER_cert(ssl.get_server_certificate(("127.0.0.1", port)))


@pytest.fixture
def certificates(tmp_path):
    return Certificates(tmp_path)


@pytest.fixture
def folder(project):
    return project(SPEC, files={"m.onnx": models.times(3)})


def https_port(server, state=r"serving \S+ at"):
    return int(server.expect(rf"{state} https://127\.0\.0\.1:(\d+)")[1])


def test_new_certificate_is_served_after_sighup_and_no_call_fails(folder, launch, certificates):
    server = launch(folder, *certificates.flags, "--workers", 2, "--grpc-port", 0)
    port, outcomes, done = https_port(server), Counter(), threading.Event()
    caller = GrpcCaller(grpc_port := server.side_port("gRPC"))
    credentials = grpc.ssl_channel_credentials(certificates.trusted.read_bytes())
    caller.channel = grpc.secure_channel(f"127.0.0.1:{grpc_port}", credentials)
    connection = certificates.connect(port)  # It reconnects only when it is told to close.

    def by_https():
        connection.request("POST", "/predict", "[2]")
        return connection.getresponse().read()

    def by_grpc():
        return caller.call(
            V2, "ModelInfer", {"model_name": "project", "inputs": [TENSOR]}
        ).model_name

    def keep_calling(call):
        while not done.is_set():
            try:
                outcomes[call()] += 1
            except Exception as error:
                outcomes[repr(error)] += 1

    threads = [
        threading.Thread(target=keep_calling, args=[x]) for x in (by_https, by_grpc, by_grpc)
    ]
    for thread in threads:
        thread.start()
    try:
        eventually(lambda: len(outcomes) > 1)
        workers = server.children()
        renewed = certificates.renew()
        server.popen.send_signal(signal.SIGHUP)
        server.expect("all workers have been replaced")
        eventually(lambda: by_grpc() and workers.isdisjoint(server.children()))
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert outcomes.keys() == {b'{"y":[6.0]}', "project"}
    assert certificates.served(port) == renewed
    context = ssl.create_default_context(cafile=certificates.trusted)
    context.set_alpn_protocols(["h2"])
    over_grpc = http.client.HTTPSConnection("127.0.0.1", grpc_port, context=context)
    over_grpc.connect()
    assert over_grpc.sock.getpeercert(binary_form=True) == renewed
    over_grpc.close()
    caller.channel.close()

    certificates.chain.write_text("half a file")
    server.popen.send_signal(signal.SIGHUP)
    server.expect("--tls-cert must be a certificate")
    server.expect("the reload is called off")
    assert certificates.served(port) == renewed


def test_large_bodies_refusals_and_plain_callers(folder, launch, certificates):
    port = https_port(launch(folder, *certificates.flags))
    connection, numbers = certificates.connect(port), list(range(600_000))
    for _ in range(2):
        connection.request("POST", "/predict", json.dumps(numbers))
        assert json.load(connection.getresponse())["y"] == [3 * x for x in numbers]
    connection.request("POST", "/predict", b" " * 9_000_000)
    assert connection.getresponse().status == 413
    plain = requests.get(f"http://127.0.0.1:{port}/readyz", timeout=TIMEOUT)
    assert plain.status_code == 400 and "takes https://" in plain.text
    settings = {"CORTEX_SERVING_PORT": str(port), "CORTEX_TLS_CERT": str(certificates.chain)}
    with Process([sys.executable, "-m", "cortex.serve.health"], settings) as check:
        assert check.wait() == 0, check.log


def test_probes_and_streams_have_tls_too(project, launch, certificates):
    code = """
        class PythonPredictor:
            def __init__(self):
                open("latch").read()

            def predict(self, payload):
                yield from range(3)
    """
    folder = project("predictor: {path: predictor.py}", code)
    os.mkfifo(folder / "latch")
    server = launch(folder, *certificates.flags)
    connection = certificates.connect(https_port(server, "listening on"))
    connection.request("GET", "/readyz")
    assert connection.getresponse().status == 503
    (folder / "latch").write_text("")
    https_port(server)
    connection.request("POST", "/predict", "1")
    assert connection.getresponse().read() == b"0\n1\n2\n"


def test_start_names_what_is_wrong(folder, refused, certificates, tmp_path):
    flags = certificates.flags
    assert "pass --engine fast" in refused(folder, *flags[2:])
    assert "give both" in refused(folder, *flags[:4], status=2)
    assert "none.pem cannot be read" in refused(folder, *flags[:5], tmp_path / "none.pem")
    key = certificates.key.read_bytes()
    certificates.renew()
    certificates.key.write_bytes(key)
    assert "is not the key of" in refused(folder, *flags)
