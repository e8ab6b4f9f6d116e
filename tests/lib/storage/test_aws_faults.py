"""What a user sees when S3, STS or a source of credentials fails. Each is a mock on loopback."""

import json
import subprocess
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.support import models
from tests.support.process import TIMEOUT, eventually
from tests.support.server import CORTEX
from tests.support.web import Site

TEMPORARY = 75
NO_KEYS = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}
DENIED = "User: arn:aws:sts::1:assumed-role/api/pod is not authorized to perform: %s"


@pytest.fixture
def mock(monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with Site(tls=False) as site:
        yield site


def s3_error(status, code, message):
    return status, {}, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()


def sts_error(status, code, message):
    return status, {}, b"<ErrorResponse>%b</ErrorResponse>" % s3_error(status, code, message)[2]


def web_identity(mock, folder):
    (folder / "token").write_text("a-token")
    return NO_KEYS | {
        "AWS_ROLE_ARN": "arn:aws:iam::000000000000:role/api",
        "AWS_WEB_IDENTITY_TOKEN_FILE": folder / "token",
        "AWS_ENDPOINT_URL_STS": mock.url,
    }


def container_role(mock, folder):
    no_pauses = "import botocore.utils; botocore.utils.ContainerMetadataFetcher.SLEEP_TIME = 0"
    return NO_KEYS | {
        "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{mock.url}/credentials",
        "PYTHONPATH": models.write_files(folder / "site", {"sitecustomize.py": no_pauses}),
    }


def instance_role(mock):
    return NO_KEYS | {
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": mock.url,
        "AWS_EC2_METADATA_DISABLED": "false",
    }


def test_cached_model_serves_until_credentials_come_back(
    bucket, mock, serve, launch, project, tmp_path
):
    bucket.put("m/1/model.onnx", models.times(1))
    folder = project(f"predictor: {{models: {{path: '{bucket.url}/m/', poll_interval: 50ms}}}}")
    assert serve(folder).stop() == 0

    mock.answer = lambda request: sts_error(503, "ServiceUnavailable", "away")
    roles = container_role(mock, tmp_path), instance_role(mock), web_identity(mock, tmp_path)
    servers = [launch(folder, env=role) for role in roles]
    for server in servers:
        assert server.ready().predict([1]) == {"y": [1]}
        assert "using a cached copy" in server.log

    keys = {"AccessKeyId": "testing", "SecretAccessKey": "testing123", "Token": ""}
    given = json.dumps(keys | {"Expiration": "2100-01-01T00:00:00Z"}).encode()
    mock.answer = lambda request: (200, {}, b"role" if request.path.endswith("/") else given)
    bucket.put("m/2/model.onnx", models.times(2))
    for server in servers[:2]:
        eventually(lambda server=server: server.predict([1]) == {"y": [2]})


def test_refused_credentials_are_final_and_quote_aws(mock, launch, tmp_path):
    refusal = DENIED % "sts:AssumeRoleWithWebIdentity"
    mock.answer = lambda request: sts_error(403, "AccessDenied", refusal)
    roles = container_role(mock, tmp_path), web_identity(mock, tmp_path)
    for server in [launch("s3://b/spec.json", env=role) for role in roles]:
        assert server.wait() == 1, server.log
        assert (refusal in server.log, "s3:GetObject" in server.log) == (True, False)


def test_throttling_by_sts_may_pass(mock, refused, tmp_path):
    mock.answer = lambda request: sts_error(400, "Throttling", "Rate exceeded")
    env = web_identity(mock, tmp_path)
    assert "Rate exceeded" in refused("s3://b/spec.json", env=env, status=TEMPORARY)


def test_denial_names_the_permission_that_aws_names(mock, refused):
    mock.answer = lambda request: s3_error(403, "AccessDenied", DENIED % "kms:Decrypt")
    log = refused("s3://b/spec.json", env={"AWS_ENDPOINT_URL": mock.url})
    assert (DENIED % "kms:Decrypt" in log, "s3:GetObject" in log) == (True, False)


def test_caller_is_not_told_the_servers_role(mock, serve, project):
    mock.answer = lambda request: s3_error(403, "AccessDenied", DENIED % "s3:ListBucket")
    spec = (
        "{name: a, kind: BatchAPI, predictor: {path: p.py}, jobs: {allowed_prefixes: [s3://b/in]}}"
    )
    code = "class PythonPredictor:\n    def predict(self, payload): ..."
    server = serve(project(spec, files={"p.py": code}), env={"AWS_ENDPOINT_URL": mock.url})
    order = {"workers": 1, "file_path_lister": {"s3_paths": ["s3://b/in/"], "batch_size": 1}}
    assert "User: <arn> is not authorized" in server.post("/", json=order).text


def test_push_to_a_directory_bucket_lists_only_whole_folders(mock, project, monkeypatch, tmp_path):
    written = []

    def directory_bucket(request):
        parts = urlsplit(request.path)
        prefix = parse_qs(parts.query).get("prefix", [""])[0]
        if request.command == "PUT":
            written.append(parts.path.split("/", 2)[2])
            return 200, {}, b""
        if parts.query.startswith("session"):
            keys = "".join(
                f"<{x}>a</{x}>" for x in ("AccessKeyId", "SecretAccessKey", "SessionToken")
            )
            keys += "<Expiration>2100-01-01T00:00:00Z</Expiration>"
            return 200, {}, f"<Result><Credentials>{keys}</Credentials></Result>".encode()
        if prefix and not prefix.endswith("/"):
            return s3_error(400, "InvalidRequest", "A prefix must end in a delimiter")
        about = "<Size>1</Size><ETag>e</ETag><LastModified>2026-01-01T00:00:00Z</LastModified>"
        found = (
            f"<Contents><Key>{x}</Key>{about}</Contents>" for x in written if x.startswith(prefix)
        )
        return 200, {}, f"<Result>{''.join(found)}</Result>".encode()

    mock.answer = directory_bucket
    monkeypatch.setenv("AWS_ENDPOINT_URL", mock.url)
    # The second push finds a spec that is over a day old, and only marks it as used.
    for code, count in (("a = 1", 2), ("a = 1", 3), ("a = 2", 5)):
        folder = project("predictor: {path: predictor.py}", code)
        command = [CORTEX, "push", folder, "s3://b--use1-az4--x-s3/ml", "--no-check"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
        assert (done.returncode, len(written)) == (0, count), done.stderr
    assert "/metadata/used/" in written[2]
