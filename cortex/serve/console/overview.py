"""What the page shows of the API and its models."""

from contextlib import suppress
from typing import Any

from cortex.core.api import Api
from cortex.lib.errors import HTTPError
from cortex.lib.payload.kinds import is_image
from cortex.lib.tensor.json_codec import write_json
from cortex.lib.tensor.signature import Signature, example_request
from cortex.serve.protocols.cortex.predict import list_models

MAX_MODELS = 100

_ORDERS = {
    "batch": {"workers": 1, "item_list": {"items": [{}], "batch_size": 1}},
    "task": {"config": {}},
}


def overview(api: Api) -> dict[str, object]:
    spec, predictor, listed = api.spec, api.predictor(), list_models(api)
    loaded = {spec.shown(name): model.signature for name, model in api.catalogue.loaded().items()}
    declared, models = predictor.declared.signature, spec.predictor.models
    example = _ORDERS.get(spec.kind, predictor.example())
    if example is None and declared.inputs:
        example = example_request(declared.inputs)
    return {
        "name": spec.name,
        "kind": spec.kind,
        "example": _text(example),
        "takes_image": is_image(predictor.annotations.payload),
        "can_time": spec.debug and spec.kind == "realtime",
        "can_choose": bool(spec.kind == "realtime" and models and spec.dialect.query_chooses_model),
        "is_lone": bool(models and models.lone),
        "has_predictor": predictor.has_code,
        "signature": declared.described() if declared.inputs or declared.outputs else None,
        "models": [_model(api, each, loaded.get(each["name"])) for each in listed[:MAX_MODELS]],
        "model_count": len(listed),
    }


def _model(api: Api, listed: dict[str, Any], signature: Signature | None) -> dict[str, Any]:
    predictor = api.predictor()
    if predictor.directory:
        with suppress(HTTPError):
            signature = predictor.directory.describe(listed["name"], None).signature
    is_one_of_several = signature and not predictor.has_code and not predictor.model
    example = example_request(signature.inputs) if signature and is_one_of_several else None
    return listed | {"signature": signature and signature.described(), "example": _text(example)}


def _text(example: object) -> str | None:
    """JavaScript would round a large whole number as it parsed it."""
    return None if example is None else write_json(example).decode()
