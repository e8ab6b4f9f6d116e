"""Calls the model `codecs` with MLServer's own codecs and stubs, and prints the replies.

python mlserver_client.py HTTP_PORT GRPC_PORT
"""

import json
import sys
from datetime import datetime

import grpc
import numpy as np
import pandas as pd
import requests
from mlserver import codecs
from mlserver.grpc.converters import ModelInferRequestConverter, ModelInferResponseConverter
from mlserver.grpc.dataplane_pb2_grpc import GRPCInferenceServiceStub
from mlserver.types import InferenceRequest, InferenceResponse, RequestOutput

NUMBERS = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float32 float64".split()  # noqa: SIM905
FRAME = pd.DataFrame({"age": [31, 45], "city": ["Oslo", "Åre"], "share": [0.25, 0.5]})
TENSORS = {
    **{name: (codecs.NumpyCodec, np.array([[0, 1], [1, 1]], name)) for name in NUMBERS},
    "float16": (codecs.NumpyCodec, np.array([[0.1], [2]], "float16")),
    "tenths": (codecs.NumpyCodec, np.array([[0.1], [1e-30]], "float32")),
    "nan": (codecs.NumpyCodec, np.array([[np.nan], [1.5]])),
    "str": (codecs.StringCodec, ["blåbær", "", "猫"]),
    "base64": (codecs.Base64Codec, [b"\xff\x00", b"abc"]),
    "datetime": (codecs.DatetimeCodec, [datetime(2020, 2, 29, 12), datetime(1999, 1, 1)]),
}
REQUESTS = {
    "np request": (codecs.NumpyRequestCodec, np.array([[1.5, 2], [3, 4]])),
    "str request": (codecs.StringRequestCodec, ["one", "two"]),
    "pd": (codecs.PandasCodec, FRAME.astype({"city": object})),
}
# MLServer's converters cannot write these.
UNSUPPORTED = {("float16", "typed"), ("nan", "typed"), ("nan", "raw")}


def over_rest(request):
    url = f"http://127.0.0.1:{sys.argv[1]}/v2/models/codecs/infer"
    return InferenceResponse(**requests.post(url, json=request.model_dump(), timeout=100).json())


def over_grpc(request, is_raw):
    message = ModelInferRequestConverter.from_types(request, "codecs", use_raw=is_raw)
    with grpc.insecure_channel(
        f"127.0.0.1:{sys.argv[2]}", [("grpc.enable_http_proxy", 0)]
    ) as channel:
        reply = GRPCInferenceServiceStub(channel).ModelInfer(message, timeout=100)
    assert bool(reply.raw_output_contents) == is_raw
    return ModelInferResponseConverter.to_types(reply)


def exchange(name, transport):
    codec, value = (TENSORS | REQUESTS)[name]
    if name in REQUESTS:
        request = codec.encode_request(value, use_bytes=transport != "rest")
    else:
        given = codec.encode_input("x", value, use_bytes=transport != "rest")
        request = InferenceRequest(inputs=[given], outputs=[RequestOutput(name="y")])
    request.id = "r1"
    reply = over_rest(request) if transport == "rest" else over_grpc(request, transport == "raw")
    got = (
        codec.decode_response(reply) if name in REQUESTS else codec.decode_output(reply.outputs[0])
    )
    wanted = value[::-1].reset_index(drop=True) if name == "pd" else value[::-1]
    return {"reply": repr(reply), "got": repr(got), "wanted": repr(wanted)}


cases = [(x, transport) for x in TENSORS | REQUESTS for transport in ("rest", "typed", "raw")]
print(json.dumps({" ".join(each): exchange(*each) for each in cases if each not in UNSUPPORTED}))
