"""A server's calls to the Hugging Face Hub, which is a mock on loopback."""

import json
from urllib.parse import unquote, urlsplit

import pytest

from cortex.config.target import load_spec
from tests.support import models
from tests.support.process import eventually
from tests.support.web import Site

FIRST, SECOND = "a" * 40, "b" * 40


class Hub(Site):
    """It has one repository, whose branch is at the last of `commits`."""

    def __init__(self):
        super().__init__(tls=False)
        self.commits = {FIRST: models.times(1)}
        self.answer = self._answer

    def _answer(self, request):
        path, head = unquote(urlsplit(request.path).path), max(self.commits)
        commit = next((sha for sha in self.commits if sha in path), head)
        data = self.commits[commit]
        if "/resolve/" in path:
            return 200, {}, data
        file = {"type": "file", "path": "model.onnx", "size": len(data), "oid": commit}
        body = [file] if "/tree/" in path else {"id": "owner/name", "sha": commit}
        return 200, {}, json.dumps(body).encode()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        yield hub


def polled_often(url):
    return f"predictor: {{models: {{path: '{url}', poll_interval: 20ms}}}}"


def test_pinned_commit_is_not_polled(hub, serve, project):
    server = serve(project(polled_often(f"hf://owner/name@{FIRST}")))
    assert server.predict([1]) == {"y": [1]}
    hub.seen.clear()
    server.polls(3)
    assert hub.seen == []


def test_new_commit_is_served_and_a_rate_limit_is_obeyed(hub, serve, project):
    server = serve(project(polled_often("hf://owner/name")))
    hub.commits[SECOND] = models.times(2)
    eventually(lambda: server.predict([1]) == {"y": [2]})

    hub.answer = lambda request: (429, {"RateLimit": '"api";r=0;t=280'}, b"")
    server.expect(r"answered 429; it is not asked again for 280 s")
    hub.seen.clear()
    server.polls(2, "failed")
    assert (hub.seen, server.predict([1])) == ([], {"y": [2]})


@pytest.mark.parametrize(("url", "seconds"), [("hf://owner/name", 300), ("s3://b/m/", 10)])
def test_hub_is_polled_rarely_by_default(project, cache, url, seconds):
    folder = project(f"predictor: {{models: {{path: '{url}'}}}}")
    assert load_spec(str(folder), cache, {}, None).predictor.models.poll_interval == seconds
