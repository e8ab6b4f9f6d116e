"""Translates the REST routes. Predict and status do without protobuf, which is slow to import."""

from typing import Any

from cortex.core.api import Api
from cortex.lib.errors import HTTPError, InputError, UnknownOperation
from cortex.lib.tensor.declared import DeclaredSignature
from cortex.lib.tensor.json_codec import exact_numbers, write_json
from cortex.lib.tensor.results import to_row_tensors
from cortex.lib.wording import quote
from cortex.models.version import version_number
from cortex.serve.protocols.calls import bounded_json, inflated, set_call
from cortex.serve.protocols.http import error_reply
from cortex.serve.protocols.tf_serving.json_tensors import PredictBody, read_object, signature_in
from cortex.serve.protocols.tf_serving.servables import chosen_version, statuses, worded
from cortex.serve.request import HttpRequest, Reply, Route


def decode(http: HttpRequest, api: Api) -> None:
    route, spec = http.route, api.spec
    version = chosen_version(api, route, http.may_block)
    declared = api.predictor(route.model, version).declared
    data = bounded_json(inflated(http, spec), spec)
    if route.action != "predict":
        _decode_examples(http, api, read_object(data), version, declared)
        return
    body = PredictBody(data, declared)

    def serialise(value: Any) -> Reply:
        return Reply(200, body.write(value))

    set_call(http, spec, body, serialise, route.model, version)


def answer(http: HttpRequest, api: Api) -> Reply:
    route = http.route
    if route.action == "names":
        names = dict.fromkeys(each.name for each in api.directory.entries())
        return Reply(200, write_json({"models": list(names)}))
    if route.action == "explain":
        raise UnknownOperation("there is no explainer; use :predict")
    if route.action == "malformed" or http.method == "POST":
        raise InputError(
            f"Malformed request: {http.method} {quote(http.path)}; "
            "POST to /v1/models/NAME:predict, :classify or :regress"
        )
    return _status(api, route) if route.action == "status" else _metadata(api, route)


def encode_error(error: HTTPError, http: HttpRequest, api: Api) -> Reply:
    return error_reply(worded(error, http.route, http.route.action == "status"))


def _decode_examples(
    http: HttpRequest,
    api: Api,
    given: dict[str, Any],
    version: str | None,
    declared: DeclaredSignature,
) -> None:
    from cortex.serve.protocols.tf_serving import examples

    if not isinstance(listed := given.get("examples"), list):
        raise InputError(f'expected "examples", a list of objects, got {quote(listed)}')
    examples.require_count(listed)
    read = [examples.example_from_json(x, f"example {at}") for at, x in enumerate(listed)]
    context = (
        examples.example_from_json(given["context"], "context") if "context" in given else None
    )
    limit = api.spec.limits.max_tensor_elements
    body = examples.ExamplesBody(read, context, signature_in(given), declared, limit)

    def serialise(value: Any) -> Reply:
        tensors = to_row_tensors(value, declared.signature, len(body))
        results: object
        if http.route.action == "regress":
            results = exact_numbers(examples.regressions(tensors, len(body)))
        else:
            labels, scores = examples.classifications(tensors, len(body))
            results = [
                [[label, exact_numbers(scores[row, at, ...])] for at, label in enumerate(each)]
                for row, each in enumerate(labels)
            ]
        return Reply(200, write_json({"results": results}))

    set_call(http, api.spec, body, serialise, http.route.model, version)


def _status(api: Api, route: Route) -> Reply:
    """With what KServe's V1 has at the same path."""
    versions = [
        {
            "version": str(each.version),
            "state": each.state,
            "status": {
                "error_code": "UNKNOWN" if each.error else "OK",
                "error_message": each.error,
            },
        }
        for each in statuses(api, route)
    ]
    ready = any(each["state"] == "AVAILABLE" for each in versions)
    body = {"model_version_status": versions, "name": route.model, "ready": ready}
    return Reply(200 if ready or route.version else 503, write_json(body))


def _metadata(api: Api, route: Route) -> Reply:
    from cortex.serve.protocols.tf_serving.metadata import as_json

    version = chosen_version(api, route)
    found = api.directory.describe(route.model or "", version)
    is_ovms = api.spec.protocols.ovms or (not version and version_number(route.version or "") == 0)
    return Reply(200, write_json(as_json(found, camel_case=is_ovms)))
