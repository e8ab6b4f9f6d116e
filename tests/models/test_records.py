"""The stored format of what has been decided about a model's versions."""

from pathlib import Path

import msgspec

from cortex.config.target import load_spec
from cortex.lib.storage.cache import DownloadCache
from cortex.models.project_digest import digest_project
from cortex.models.records import ModelRecord
from tests.support.models import write_files

SPEC = """
name: m
predictor:
  path: predictor.py
  config: {a: 1, b: [x, 2.5]}
  env: {K: v}
  models: {path: m, versions: latest 2, labels: {Stable: 1}}
rollout: {mode: shadow, share: 1, min_requests: 3, tolerance: 5, max_latency_ratio: 2}
""".lstrip()


def test_project_has_the_digests_that_stored_records_hold(tmp_path):
    """If these changed, an upgrade would let every refused and rejected version in again."""
    home, cache, state = tmp_path / "project", tmp_path / "cache", tmp_path / "state"
    files = {"cortex.yaml": SPEC, "predictor.py": "x = 1\n", "word": "hi\n", "m/1/w": "w\n"}
    write_files(home, files | {"examples.jsonl": '{"request": 1}\n'})
    found = digest_project(load_spec(str(home), DownloadCache(cache), {}), home, cache, state)
    assert (found.code, found.files) == ("01e1471dbea6d6db479a7562", "3dbb21185c5fe2fa12386180")


def test_record_is_written_with_the_keys_that_it_was_read_with():
    def keys(value):
        if isinstance(value, list):
            return set().union(*map(keys, value))
        items = value.items() if isinstance(value, dict) else ()
        return {(key, *inner) for key, each in items for inner in keys(each) | {()}}

    stored = (Path(__file__).parent / "verdicts_format_1.json").read_bytes()
    written = msgspec.json.encode(msgspec.json.decode(stored, type=ModelRecord))
    assert keys(msgspec.json.decode(stored)) <= keys(msgspec.json.decode(written))
