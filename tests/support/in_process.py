"""Serves the app inside the test's process, for the many cases that need no socket."""

from contextlib import closing, contextmanager

from cortex.config.server import ServerSpec
from cortex.config.target import load_spec
from cortex.core.group import GroupLoader
from cortex.core.loading import ApiLoader, start_recorder
from cortex.lib.storage.cache import DownloadCache
from cortex.lib.storage.stores import Stores
from cortex.models.loader import ModelOptions
from cortex.serve.access import Access
from cortex.serve.wsgi import WsgiMiddleware


@contextmanager
def app_client(target, scratch, statsd):
    """Yield a test client for a model with no code. A predictor would change this process."""
    stores = Stores()
    cache = DownloadCache(scratch / "cache", stores)
    spec = load_spec(str(target), cache, {})
    recorder = start_recorder(spec, ("127.0.0.1", statsd.port), stores, scratch / "state")
    try:
        options = ModelOptions(cache, 1, None, None, None, False, True)
        loader = ApiLoader(spec, None, recorder, options)
        group = GroupLoader(ServerSpec((spec,), (spec.name,)), [loader]).load()
        (api,) = group.served
        access = Access({}, False, ())
        middleware = WsgiMiddleware(group, access, access)
        client = middleware.app.test_client()
        client.api = api
        with closing(middleware), closing(api.executor):
            yield client
    finally:
        recorder.close()


def answer(client, payload):
    """Post a payload that must succeed, and return the reply's JSON."""
    response = client.post("/predict", json=payload)
    assert response.status_code == 200, response.text
    return response.json


def refusal(client, payload):
    """Post a payload that must get a 400, and return the error's message."""
    response = client.post("/predict", json=payload)
    assert response.status_code == 400, response.text
    return response.json["error"]
