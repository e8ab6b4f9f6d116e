"""Run in tritonclient's environment: `with_triton.py http|grpc ADDRESS`."""

import sys
from importlib import import_module
from queue import SimpleQueue

import numpy as np
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

transport, address = sys.argv[1:]
triton = import_module(f"tritonclient.{transport}")
client, is_http = triton.InferenceServerClient(address), transport == "http"
as_json = {} if is_http else {"as_json": True}


def tensor(array, **options):
    given = triton.InferInput("x", list(array.shape), np_to_triton_dtype(array.dtype))
    given.set_data_from_numpy(array, **options)
    return [given]


def refusal(call, *arguments):
    try:
        call(*arguments)
    except InferenceServerException as error:
        return error.message()
    raise AssertionError("it was not refused")


assert client.is_server_live() and client.is_server_ready()
assert client.is_model_ready("times") and client.is_model_ready("times", "2")
assert "binary_tensor_data" in client.get_server_metadata(**as_json)["extensions"]
assert client.get_model_metadata("times", **as_json)["inputs"][0]["datatype"] == "FP32"

for name in ("bool", "int8", "uint16", "int64", "uint64", "float16", "float32", "float64"):
    x = (np.random.default_rng(0).random((3, 50, 40)) * 100).astype(name)
    y = client.infer(name, tensor(x)).as_numpy("y")
    assert (y.dtype, y.shape, y.tobytes()) == (x.dtype, x.shape, x.tobytes()), name
words = np.array(["zoë".encode(), b""], object)
assert client.infer("object", tensor(words)).as_numpy("y").tolist() == words.tolist()

x = np.float32([1, 2])
result = client.infer("times", tensor(x), model_version="2", request_id="r1")
assert (result.as_numpy("y").tolist(), result.get_response(**as_json)["id"]) == ([2, 4], "r1")
assert refusal(client.infer, "absent", tensor(x)) == "Model absent not found"
assert "expected shape [N]" in refusal(client.infer, "times", tensor(x.reshape(1, 2)))

for coding in ("gzip", "deflate"):
    keys = ["request_", "response_"] if is_http else [""]
    options = {f"{key}compression_algorithm": coding for key in keys}
    assert client.infer("times", tensor(x), **options).as_numpy("y").tolist() == [3, 6]

if is_http:
    wanted = [triton.InferRequestedOutput("y", binary_data=False)]
    result = client.infer("times", tensor(x, binary_data=False), outputs=wanted)
    assert result.get_response()["outputs"][0]["data"] == [3, 6]
else:
    replies = SimpleQueue()
    client.start_stream(lambda result, error: replies.put(error or result))
    for model in ("times", "absent", "times"):
        client.async_stream_infer(model, tensor(x))
    first, error, last = (replies.get(timeout=60) for _ in range(3))
    assert first.as_numpy("y").tolist() == last.as_numpy("y").tolist() == [3, 6]
    assert error.message() == "Model absent not found"
    client.stop_stream()

key = {"x-api-key": "root"}
assert "a key is needed" in refusal(client.unload_model, "times")
client.unload_model("times", headers=key)
assert not client.is_model_ready("times")
client.load_model("times", headers=key)
index = client.get_model_repository_index(**as_json)
states = [x["state"] for x in (index if is_http else index["models"]) if x["name"] == "times"]
assert states == ["READY", "READY"]
print("passed")
