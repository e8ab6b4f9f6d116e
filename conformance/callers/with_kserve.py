"""Run in KServe's environment: `with_kserve.py v1|v2|grpc ADDRESS`."""

import asyncio
import sys

import httpx
import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig

protocol, address = sys.argv[1:]
url = f"http://{address}"


def request(model, datatype, array, is_binary):
    given = InferInput("x", list(array.shape), datatype)
    given.set_data_from_numpy(array, binary_data=is_binary)
    return InferRequest(model, [given], request_id="r1")


async def check_tensors(infer):
    for is_binary in (False, True):
        reply = await infer(request("times", "FP32", np.float32([1, 2]), is_binary))
        assert (reply.id, reply.outputs[0].as_numpy().tolist()) == ("r1", [3, 6])
        x = np.int64([[2**62 + 1], [-1]])
        reply = await infer(request("int64", "INT64", x, is_binary))
        assert reply.outputs[0].as_numpy().tolist() == x.tolist()


async def over_rest():
    client = InferenceRESTClient(RESTConfig(protocol=protocol))
    assert await client.is_server_live(url) and await client.is_model_ready(url, "times")
    if protocol == "v1":
        assert await client.infer(url, {"instances": [1, 2]}, "times") == {"predictions": [3, 6]}
    else:
        assert await client.is_server_ready(url)
        await check_tensors(lambda given: client.infer(url, given, given.model_name))
    try:
        await client.infer(url, {"inputs": []}, "absent")
    except httpx.HTTPStatusError as error:
        assert error.response.status_code == 404 and "absent" in str(error)
    else:
        raise AssertionError("it was not refused")


async def over_grpc():
    client = InferenceGRPCClient(address)
    assert await client.is_server_live() and await client.is_server_ready()
    assert await client.is_model_ready("times")
    await check_tensors(client.infer)


asyncio.run(over_grpc() if protocol == "grpc" else over_rest())
print("passed")
