"""Answers `GET /v1/models`, which is also the path of KServe's list of models."""

from cortex.core.api import Api
from cortex.core.http import HttpRequest, Reply
from cortex.lib.tensor.json_codec import write_json


def answer(http: HttpRequest, api: Api) -> Reply:
    """Return the models' names: in "data" for OpenAI's clients, and in "models" for KServe's."""
    names = list(dict.fromkeys(each.name for each in api.repository.entries()))
    data = [{"id": x, "object": "model", "created": 0, "owned_by": api.spec.name} for x in names]
    return Reply(200, write_json({"models": names, "object": "list", "data": data}))
