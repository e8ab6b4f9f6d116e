"""The download cache is a stored format, so one that an earlier commit wrote is still used."""

import shutil
from pathlib import Path

import pytest

from tests.support import models

# `bucket/` has a spec, a zipped project and three models: a folder, a file and an archive.
# `cache/` is what `cortex serve s3://old-cache/spec.json` left at commit 94a99e7.
ARCHIVE = Path(__file__).with_name("cache_94a99e7.tar.gz")


@pytest.mark.filterwarnings("ignore:.*filter extracted tar:DeprecationWarning")
@pytest.mark.parametrize("is_s3_down", [False, True])
def test_old_cache_needs_no_download(bucket, proxy, serve, tmp_path, monkeypatch, is_s3_down):
    shutil.unpack_archive(ARCHIVE, tmp_path)
    if is_s3_down:
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        proxy.fault = lambda request: "drop"
    else:
        bucket.client.create_bucket(Bucket="old-cache")
        for key, data in models.read_files(tmp_path / "bucket").items():
            bucket.client.put_object(Bucket="old-cache", Key=key, Body=data)
    assert serve("s3://old-cache/spec.json").predict([1]) == [[2], [3], [4]]
    assert proxy.downloads == []
