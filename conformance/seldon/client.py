"""Calls a server with seldon-core's client, and prints each reply as JSON."""

import json
import sys

import numpy as np
from google.protobuf.json_format import MessageToDict
from seldon_core.seldon_client import SeldonClient
from seldon_core.utils import json_to_seldon_message

X = np.array([[1.0, 2.0]])
PAYLOADS = {
    "tensor": {"data": X, "names": ["a", "b"]},
    "ndarray": {"data": X, "payload_type": "ndarray"},
    "str": {"str_data": "é"},
    "bin": {"bin_data": b"\0\xff"},
    "json": {"json_data": {"a": 1}},
}
replies = {}


def record(name, result):
    reply = result.response
    if result.success:
        reply = MessageToDict(json_to_seldon_message(reply) if isinstance(reply, dict) else reply)
    replies[name] = reply if result.success else None


def attempt(name, call, **arguments):
    try:
        record(name, call(**arguments))
    except Exception as error:  # some of its calls raise for a status, and others report it
        print(name, repr(error), file=sys.stderr)
        replies[name] = None


for transport, port in zip(("rest", "grpc"), sys.argv[1:], strict=True):
    endpoint = f"127.0.0.1:{port}"
    client = SeldonClient(
        gateway="seldon",
        transport=transport,
        gateway_endpoint=endpoint,
        microservice_endpoint=endpoint,
        deployment_name="model",
    )
    for form, payload in PAYLOADS.items():
        attempt(f"{transport} predict {form}", client.microservice, method="predict", **payload)
        attempt(f"{transport} gateway {form}", client.predict, **payload)
    for method in ("transform-input", "transform-output", "route"):
        attempt(f"{transport} {method}", client.microservice, method=method, data=X)
    attempt(f"{transport} aggregate", client.microservice, method="aggregate", datas=[X, 3 * X])
    request = json_to_seldon_message({"data": {"ndarray": [[1, 2]]}})
    feedback = {"prediction_request": request, "prediction_response": request, "reward": 0.5}
    attempt(f"{transport} feedback", client.microservice_feedback, **feedback)
    attempt(f"{transport} gateway feedback", client.feedback, **feedback)
print(json.dumps(replies))
