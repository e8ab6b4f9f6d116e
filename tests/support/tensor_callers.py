"""Sends one input `x` in each protocol's tensor format, and returns the outputs by name.

None of the product's codecs is used, so these check them independently.
"""

import base64
import json
import struct

import grpc
import ml_dtypes
import numpy as np
from google.protobuf.json_format import MessageToDict

from tests.support.grpc_caller import PREDICTIONS, V2

BFLOAT16, STRING = np.dtype(ml_dtypes.bfloat16), np.dtype(object)
# By NumPy's name: V2's datatype and field, and TensorFlow's number and field.
TYPES = {
    "bool": ("BOOL", "bool", 10, "bool"),
    "int8": ("INT8", "int", 6, "int"),
    "int16": ("INT16", "int", 5, "int"),
    "int32": ("INT32", "int", 3, "int"),
    "int64": ("INT64", "int64", 9, "int64"),
    "uint8": ("UINT8", "uint", 4, "int"),
    "uint16": ("UINT16", "uint", 17, "int"),
    "uint32": ("UINT32", "uint", 22, "uint32"),
    "uint64": ("UINT64", "uint64", 23, "uint64"),
    "float16": ("FP16", None, 19, "half"),
    "bfloat16": ("BF16", None, 14, "half"),
    "float32": ("FP32", "fp32", 1, "float"),
    "float64": ("FP64", "fp64", 2, "double"),
    "object": ("BYTES", "bytes", 7, "string"),
}
_BY_DATATYPE = {row[0]: np.dtype(name) for name, row in TYPES.items()}
_BY_NUMBER = {row[2]: np.dtype(name) for name, row in TYPES.items()}


class Refused(Exception):
    """The server has refused the request as invalid."""


def _raw(x):
    if x.dtype != STRING:
        return x.tobytes()
    return b"".join(struct.pack("<I", len(each)) + each for each in x.flat)


def _from_raw(data, dtype, shape):
    if dtype != STRING:
        return np.frombuffer(data, dtype).reshape(shape)
    cells = []
    while data:
        size = 4 + struct.unpack("<I", data[:4])[0]
        cells.append(data[4:size])
        data = data[size:]
    return np.array(cells, object).reshape(shape)


def _plain(x, string):
    if x.dtype == STRING:
        return np.array([string(each) for each in x.flat], object).reshape(x.shape).tolist()
    return (x.astype(np.float64) if x.dtype == BFLOAT16 else x).tolist()


def _from_plain(value, dtype):
    def cell(each):
        if isinstance(each, dict):
            return base64.b64decode(each["b64"])
        return np.nan if each is None else each.encode() if isinstance(each, str) else each

    cells = np.array(value, object)
    return np.array([cell(each) for each in cells.flat], dtype).reshape(cells.shape)


def _posted(server, path, body, **options):
    response = server.post(path, data=body, **options)
    if response.status_code in (400, 406):
        raise Refused(response.text)
    assert response.status_code == 200, response.text
    return response


def _called(server, *arguments):
    try:
        return server.grpc.call(*arguments)
    except grpc.RpcError as error:
        assert error.code().name == "INVALID_ARGUMENT", error
        raise Refused(error.details()) from None


def _input(x):
    return {"name": "x", "datatype": TYPES[x.dtype.name][0], "shape": list(x.shape)}


def v2_json(server, model, x):
    data = _plain(x.ravel(), lambda each: each.decode(errors="surrogateescape"))
    body = json.dumps({"inputs": [_input(x) | {"data": data}]})
    return {
        y["name"]: _from_plain(y["data"], _BY_DATATYPE[y["datatype"]]).reshape(y["shape"])
        for y in _posted(server, f"/v2/models/{model}/infer", body).json()["outputs"]
    }


def v2_binary(server, model, x):
    given = _input(x) | {"parameters": {"binary_data_size": len(_raw(x))}}
    head = json.dumps({"inputs": [given], "parameters": {"binary_data_output": True}}).encode()
    name = "Inference-Header-Content-Length"
    path = f"/v2/models/{model}/infer"
    response = _posted(server, path, head + _raw(x), headers={name: str(len(head))})
    at, outputs = int(response.headers[name]), {}
    for y in json.loads(response.content[:at])["outputs"]:
        data = response.content[at : (at := at + y["parameters"]["binary_data_size"])]
        outputs[y["name"]] = _from_raw(data, _BY_DATATYPE[y["datatype"]], y["shape"])
    assert at == len(response.content)
    return outputs


def v2_raw(server, model, x):
    request = {"model_name": model, "inputs": [_input(x)], "raw_input_contents": [_raw(x)]}
    reply = _called(server, V2, "ModelInfer", request)
    return {
        y.name: _from_raw(data, _BY_DATATYPE[y.datatype], y.shape)
        for y, data in zip(reply.outputs, reply.raw_output_contents, strict=True)
    }


def v2_typed(server, model, x):
    field = f"{TYPES[x.dtype.name][1] or 'fp32'}_contents"
    given = _input(x) | {"contents": {field: _plain(x.ravel(), bytes)}}
    outputs = {}
    for y in _called(server, V2, "ModelInfer", {"model_name": model, "inputs": [given]}).outputs:
        dtype = _BY_DATATYPE[y.datatype]
        values = getattr(y.contents, f"{TYPES[dtype.name][1]}_contents")
        outputs[y.name] = np.array(list(values), dtype).reshape(y.shape)
    return outputs


def _tf_json(form, key):
    def call(server, model, x):
        value = _plain(x, lambda each: {"b64": base64.b64encode(each).decode()})
        value = {"x": value} if form == "inputs" else value
        reply = _posted(server, f"/v1/models/{model}:predict", json.dumps({form: value})).json()
        return {"y": _from_plain(reply[key], x.dtype)}

    return call


def _proto(x, as_content):
    _, _, number, field = TYPES[x.dtype.name]
    proto = {"dtype": number, "tensor_shape": {"dim": [{"size": size} for size in x.shape]}}
    if as_content and x.dtype != STRING:
        return proto | {"tensor_content": x.tobytes()}
    return proto | {f"{field}_val": (x.view(np.uint16) if field == "half" else x).ravel().tolist()}


def _from_proto(y):
    dtype = _BY_NUMBER[y.dtype]
    values = list(getattr(y, f"{(field := TYPES[dtype.name][3])}_val"))
    flat = np.uint16(values).view(dtype) if field == "half" else np.array(values, dtype)
    flat = np.frombuffer(y.tensor_content, dtype) if y.tensor_content else flat
    return flat.reshape([dim.size for dim in y.tensor_shape.dim])


def _tf_grpc(as_content):
    def call(server, model, x):
        request = {"model_spec": {"name": model}, "inputs": {"x": _proto(x, as_content)}}
        outputs = _called(server, PREDICTIONS, "Predict", request).outputs
        return {name: _from_proto(y) for name, y in outputs.items()}

    return call


def seldon_tftensor(server, model, x):
    request, chosen = {"data": {"tftensor": _proto(x, True)}}, [("x-model", model)]
    data = server.grpc.call("seldon.protos.Model", "Predict", request, metadata=chosen).data
    if data.HasField("tftensor"):
        return _from_proto(data.tftensor)
    return _from_plain(MessageToDict(data.ndarray), x.dtype)


def seldon_json(server, model, x, form):
    """Send Seldon's JSON. It has no types, so the reply is read in the type of `x`."""
    value = _plain(x.ravel() if form == "tensor" else x, bytes.decode)
    given = {"shape": x.shape, "values": value} if form == "tensor" else value
    body = json.dumps({"data": {form: given}})
    data = _posted(server, f"/api/v1.0/predictions?model={model}", body).json()["data"]
    if "tensor" not in data:
        return _from_plain(data["ndarray"], x.dtype)
    return _from_plain(data["tensor"]["values"], x.dtype).reshape(data["tensor"]["shape"])


CALLERS = {
    "V2 JSON": v2_json,
    "V2 binary": v2_binary,
    "V2 gRPC typed": v2_typed,
    "V2 gRPC raw": v2_raw,
    "TF Serving rows": _tf_json("instances", "predictions"),
    "TF Serving columns": _tf_json("inputs", "outputs"),
    "TF Serving gRPC typed": _tf_grpc(False),
    "TF Serving gRPC content": _tf_grpc(True),
}
