import datetime
import json
import sys

import boto3
import pytest

from cortex.lib.errors import NotInStorage, StorageError, StorageUnavailable
from cortex.lib.storage.stores import Stores
from tests.support import models

OPERATIONS = [lambda storage, url: storage.stat(url), lambda storage, url: list(storage.walk(url))]


def test_missing_key(bucket):
    with pytest.raises(NotInStorage, match=f"{bucket.url}/k does not exist; check the key"):
        Stores().of("s3://").stat(f"{bucket.url}/k")


@pytest.mark.parametrize("operation", OPERATIONS)
def test_missing_bucket(bucket, operation):
    with pytest.raises(StorageError, match=r'no bucket "absent" at .*; check its name'):
        operation(Stores().of("s3://"), "s3://absent/k")


def test_missing_credentials(bucket, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(StorageError, match="no AWS credentials found; set AWS_ACCESS_KEY_ID"):
        Stores().of("s3://").stat(f"{bucket.url}/k")


def test_missing_profile(monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "absent")
    with pytest.raises(StorageError, match=r"profile \(absent\) could not be found"):
        Stores().of("s3://")


@pytest.mark.parametrize("operation", OPERATIONS)
def test_wrong_secret(bucket, real_auth, monkeypatch, operation):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(StorageError, match=r"refused the credentials \(SignatureDoesNotMatch\)"):
        operation(Stores().of("s3://"), f"{bucket.url}/k")


def temporary_credentials(resource, listable=None):
    statements = [{"Effect": "Allow", "Action": ["s3:GetObject"], "Resource": [resource]}]
    if listable:
        statements.append({"Effect": "Allow", "Action": ["s3:ListBucket"], "Resource": [listable]})
    return boto3.client("sts").assume_role(
        RoleArn="arn:aws:iam::000000000000:role/test",
        RoleSessionName="test",
        Policy=json.dumps({"Version": "2012-10-17", "Statement": statements}),
    )["Credentials"]


def use(credentials, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", credentials["AccessKeyId"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", credentials["SecretAccessKey"])
    monkeypatch.setenv("AWS_SESSION_TOKEN", credentials["SessionToken"])


def test_access_to_a_folders_content_is_enough(bucket, real_auth, monkeypatch, serve):
    bucket.put("v1.2/model.onnx", models.times(2))
    arn = f"arn:aws:s3:::{bucket.name}"
    use(temporary_credentials(f"{arn}/v1.2/*", listable=arn), monkeypatch)
    assert serve(f"{bucket.url}/v1.2").predict([1]) == {"y": [2]}


def test_missing_permission_is_named(bucket, real_auth, monkeypatch):
    allowed, denied = bucket.put("open/k", b"x"), bucket.put("shut/k", b"x")
    use(temporary_credentials(f"arn:aws:s3:::{bucket.name}/open/*"), monkeypatch)
    storage = Stores().of("s3://")
    assert storage.stat(allowed).size == 1
    with pytest.raises(StorageError, match="access denied; allow s3:GetObject"):
        storage.stat(denied)
    with pytest.raises(StorageError, match="access denied; allow s3:ListBucket"):
        list(storage.walk(f"{bucket.url}/open"))
    with pytest.raises(StorageError, match="access denied; allow s3:PutObject"):
        storage.write(allowed, b"")


def test_expiring_credentials_are_refreshed(bucket, proxy, real_auth, monkeypatch, tmp_path):
    url = bucket.put("k", b"x")
    with monkeypatch.context() as direct:
        direct.setenv("AWS_ENDPOINT_URL", bucket.client.meta.endpoint_url)
        issued = [temporary_credentials(f"arn:aws:s3:::{bucket.name}/*") for _ in range(2)]
    source = tmp_path / "credentials.json"
    command = f"{sys.executable} -c \"print(open('{source}').read())\""
    (tmp_path / "config").write_text(f"[default]\ncredential_process = {command}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    soon = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(minutes=5)
    storage = None
    for credentials in issued:
        source.write_text(json.dumps(credentials | {"Version": 1, "Expiration": soon.isoformat()}))
        storage = storage or Stores().of("s3://")
        storage.stat(url)
        assert credentials["AccessKeyId"] in proxy.seen[-1].headers["authorization"]


def test_transient_failure_is_retried(bucket, proxy):
    faults = iter([503, "drop"])
    proxy.fault = lambda request: next(faults, None)
    assert Stores().of("s3://").stat(bucket.put("k", b"abc")).size == 3
    assert len(proxy.seen) == 3


@pytest.mark.parametrize("fault", [503, "drop"])
def test_lasting_failure_is_an_outage(bucket, proxy, monkeypatch, fault):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    proxy.fault = lambda request: fault
    with pytest.raises(StorageUnavailable, match=proxy.url):
        Stores().of("s3://").stat(f"{bucket.url}/k")
