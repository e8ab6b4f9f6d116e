"""Features that are each tested alone, all at once."""

import json
import signal

import numpy as np

from tests.support import concurrent_requests, publishing
from tests.support.grpc_caller import V2
from tests.support.server import reply_on

KEY = {"X-API-Key": "k"}
TENSOR = {"name": "x", "datatype": "FP32", "shape": [1, 1], "contents": {"fp32_contents": [1]}}


def version(factor):
    return {
        "model.onnx": concurrent_requests.after_slow(
            "Mul", "k", constants={"k": np.float32([factor])}
        )
    }


def test_batches_keys_grpc_workers_a_canary_and_a_drain(engine, serve, project):
    top = """
batching: {max_batch_size: 8}
rollout: {mode: canary, share: 0.5, automatic: false}
limits: {drain_delay: 1s}
"""
    folder = project(publishing.spec(top=top), files=publishing.inside("m/1", version(1)))
    keys = publishing.WITH_ADMIN | {"CORTEX_API_KEYS": "k"}
    server = serve(folder, "--workers=2", "--grpc-port=0", env=keys)
    request, infer = {"model_name": "m", "inputs": [TENSOR]}, server.grpc.method(V2, "ModelInfer")
    versions = set()

    def begin(count=12):
        callers = [server.send([[n]], "X-API-Key: k\r\n") for n in range(count)]
        return callers, infer.future(request, metadata=[("x-api-key", "k")])

    def finish(callers, call):
        """Each answer is its own request's, and of the version that it names."""
        for n, caller in enumerate(callers):
            with caller:
                reply = reply_on(caller)
            versions.add(used := int(reply.headers["X-Model-Version"]))
            assert json.loads(reply.text) == {"y": [[n * used]]}
        reply = call.result()
        values = reply.outputs[0].contents.fp32_contents or np.frombuffer(
            *reply.raw_output_contents, "f4"
        )
        assert list(values) == [int(reply.model_version)]

    def until(is_so):
        concurrent_requests.repeat_until(is_so, lambda: finish(*begin()))

    def states():
        (model,) = server.request("GET", "/models", headers=KEY).json()["models"]
        return {each["version"]: each["state"] for each in model["versions"]}

    assert server.grpc.refusal(V2, "ModelInfer", request)[0] == "UNAUTHENTICATED"
    until(lambda: concurrent_requests.count_batched(server))
    publishing.publish(folder / "m/2", version(2))
    until(lambda: versions == {1, 2})
    assert server.post("/admin/models/m/promote", headers=KEY).status_code == 401
    assert server.post("/admin/models/m/promote", headers=publishing.ADMIN).status_code == 200
    until(lambda: states() == {"2": "serving"})
    batched = concurrent_requests.count_batched(server)
    until(lambda: concurrent_requests.count_batched(server) > batched)

    callers, call = begin(30)
    call.result()
    server.popen.send_signal(signal.SIGTERM)
    versions.clear()
    finish(callers, call)
    assert (server.wait(), versions) == (0, {2})
