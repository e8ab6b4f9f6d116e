"""Answers `GET /v1/models`, which is also the path of KServe's list of models."""

from cortex.core.api import Api
from cortex.core.http import HttpRequest, Reply
from cortex.lib.tensor.json_codec import write_json


def answer(http: HttpRequest, api: Api) -> Reply:
    """Return the models' names: in "data" for OpenAI's clients, and in "models" for KServe's."""
    owners = {
        x.name: each.spec.name for each in api.visible_to(http) for x in each.repository.entries()
    }
    data = [{"id": k, "object": "model", "created": 0, "owned_by": x} for k, x in owners.items()]
    return Reply(200, write_json({"models": list(owners), "object": "list", "data": data}))
