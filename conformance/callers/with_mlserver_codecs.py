"""Sends a frame to a model with MLServer's pandas codec, and prints the predictions as JSON.

python with_mlserver_codecs.py HTTP_PORT GRPC_PORT MODEL FRAME_AS_SPLIT_JSON
"""

import io
import json
import sys

import grpc
import pandas as pd
import requests
from mlserver.codecs import PandasCodec
from mlserver.grpc.converters import ModelInferRequestConverter
from mlserver.grpc.dataplane_pb2_grpc import GRPCInferenceServiceStub

http_port, grpc_port, model, text = sys.argv[1:]
frame = pd.read_json(io.StringIO(text), orient="split")
# Whole numbers go as objects too, which the codec writes as JSON text.
frame = frame.astype({x: object for x in frame if frame[x].dtype.kind != "f"})

request = PandasCodec.encode_request(frame, use_bytes=False).model_dump()
url = f"http://127.0.0.1:{http_port}/v2/models/{model}/infer"
rest = requests.post(url, json=request, timeout=100).json()["outputs"][0]["data"]

# MLServer's converter cannot write a missing number, so only the rows with none go by gRPC.
request = PandasCodec.encode_request(frame.dropna(subset=frame.select_dtypes("number").columns))
with grpc.insecure_channel(f"127.0.0.1:{grpc_port}", [("grpc.enable_http_proxy", 0)]) as channel:
    message = ModelInferRequestConverter.from_types(request, model)
    reply = GRPCInferenceServiceStub(channel).ModelInfer(message, timeout=100)
print(json.dumps({"rest": rest, "grpc": list(reply.outputs[0].contents.fp64_contents)}))
