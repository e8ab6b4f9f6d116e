"""Defines the fixtures of the tests and the conformance runs.

Importing this module points every AWS client at a closed port on loopback.
"""

# The environment is set before the libraries that read it are imported.
# ruff: noqa: E402

import os
import uuid
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

for name in list(os.environ):
    if name.startswith(("AWS_", "CORTEX_", "DD_", "DATADOG_", "OTEL_")) or name.endswith(
        "_NUM_THREADS"
    ):
        del os.environ[name]
os.environ.pop("HOST_IP", None)
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AWS_ENDPOINT_URL="http://127.0.0.1:1",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing123",
    CORTEX_LOG_FORMAT="text",
    ORT_DISABLE_TELEMETRY="1",
    GRPC_VERBOSITY="ERROR",
    GRPC_ENABLE_FORK_SUPPORT="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    OPENBLAS_THREAD_TIMEOUT="4",  # Its threads would spin for a tenth of a second at each start.
)
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=200,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")

from cortex.lib.storage.cache import DownloadCache
from cortex.lib.storage.stores import Stores
from tests.support import models
from tests.support.in_process import app_client
from tests.support.jobs import job_project  # noqa: F401
from tests.support.proxy import FaultyProxy
from tests.support.s3 import Bucket, S3Server
from tests.support.scripted_project import (
    SCRIPTED_PREDICTOR,
    ScriptedProject,
)
from tests.support.server import Server
from tests.support.sqs import SqsServer
from tests.support.statsd import StatsdSink
from tests.support.tf_serving import TfServing


@pytest.fixture(scope="module", params=["waitress", "fast"])
def engine(request):
    """Run a module's tests once with each engine. Servers take it from the environment."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CORTEX_ENGINE", request.param)
        yield request.param


@pytest.fixture
def statsd():
    """Yield a UDP socket that collects what a server sends to statsd."""
    with StatsdSink() as sink:
        yield sink


@pytest.fixture
def tf_serving():
    """Yield a fake TF Serving, which has an address but is not started."""
    server = TfServing()
    yield server
    server.stop()


@pytest.fixture
def launch(request, tmp_path, statsd):
    """Return a function that starts `cortex serve ARGS` as a process, in an unrelated folder."""
    with ExitStack() as stack:

        def launch(*arguments, env=None, **options):
            settings = {
                "CORTEX_HOST": "127.0.0.1",
                "CORTEX_SERVING_PORT": "0",
                "CORTEX_STATSD": statsd.address,
                "CORTEX_CACHE_DIR": str(tmp_path / "cache"),
                "CORTEX_STATE_DIR": str(tmp_path / "state"),
                "CORTEX_READINESS_FILE": str(tmp_path / "probes/ready"),
            }
            if "engine" not in request.fixturenames:  # another test's may last to the module's end
                settings["CORTEX_ENGINE"] = None
            (tmp_path / "elsewhere").mkdir(exist_ok=True)
            options.setdefault("cwd", tmp_path / "elsewhere")
            return stack.enter_context(Server(arguments, settings | (env or {}), **options))

        yield launch


@pytest.fixture
def serve(launch):
    """Return a function that launches a server and waits until it is serving."""
    return lambda *arguments, **options: launch(*arguments, **options).ready()


@pytest.fixture
def refused(launch):
    """Return a function that launches a server that must fail to start, and returns its log."""

    def refused(*arguments, status=1, **options):
        server = launch(*arguments, **options)
        assert server.wait() == status, server.log
        return server.log

    return refused


@pytest.fixture
def project(tmp_path):
    """Return a function that writes a project from its cortex.yaml, predictor and other files."""

    def project(spec, predictor=None, files=None):
        named = {"cortex.yaml": spec} | ({"predictor.py": predictor} if predictor else {})
        return models.write_files(tmp_path / "project", named | (files or {}))

    return project


@pytest.fixture
def scripted(project):
    """Return a function that writes a `ScriptedProject`."""
    with ExitStack() as stack:

        def scripted(top="", predictor=""):
            spec = f"predictor: {{path: predictor.py, {predictor}}}\n{top}"
            return stack.enter_context(ScriptedProject(project(spec, SCRIPTED_PREDICTOR)))

        yield scripted


@pytest.fixture
def model_app(project, tmp_path, statsd):
    """Return a function that serves a model with no code in this process, and returns a client."""
    with ExitStack() as stack:

        def model_app(model, predictor="", top=""):
            spec = f"predictor:\n  models: {{path: m.onnx}}\n  {predictor}\n{top}"
            folder = project(spec, files={"m.onnx": model})
            return stack.enter_context(app_client(folder, tmp_path, statsd))

        yield model_app


@pytest.fixture
def cache(tmp_path):
    """Return an empty download cache."""
    return DownloadCache(tmp_path / "cache", Stores())


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """Yield the session's S3 server."""
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """Return a new bucket, and point AWS clients at its server."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server.url)
    return Bucket(s3_server, f"b{uuid.uuid4().hex}")


@pytest.fixture
def proxy(bucket, s3_server, monkeypatch):
    """Yield a proxy between the product and S3, to count requests and to break them."""
    with FaultyProxy(s3_server.port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy


@pytest.fixture(scope="session")
def sqs_server(tmp_path_factory):
    """Yield the session's SQS server."""
    with SqsServer(tmp_path_factory.mktemp("sqs")) as server:
        yield server


@pytest.fixture
def sqs(sqs_server, monkeypatch):
    """Return the SQS server, and point AWS clients at it."""
    monkeypatch.setenv("AWS_ENDPOINT_URL_SQS", sqs_server.url)
    return sqs_server


@pytest.fixture
def real_auth(s3_server):
    """Skip the test unless the S3 server checks credentials."""
    if not s3_server.is_minio:
        pytest.skip("needs MinIO: moto does not check credentials")
