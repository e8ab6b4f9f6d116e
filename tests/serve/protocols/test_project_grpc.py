"""A Cortex project with `protobuf_path`."""

import grpc
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from tests.support.grpc_caller import GrpcCaller
from tests.support.process import TIMEOUT

SPEC = """
    - name: my-api
      kind: RealtimeAPI
      predictor: {type: python, path: predictor.py, protobuf_path: protos/my-api.proto}
"""
PARTS = 'syntax = "proto3"; package my_api; message Number { int32 value = 1; }'
PROTO = """
    syntax = "proto3";
    package my_api;
    import "parts.proto";
    service Predictor {{ rpc Predict ({0} Number) returns ({0} Total); }}
    message Total {{ int32 value = 1; }}
"""
UNARY = """
    import grpc

    class PythonPredictor:
        def __init__(self, config, proto_module_pb2):
            self.total = proto_module_pb2.Total

        def predict(self, payload, context):
            if payload.value == 0:
                context.abort(grpc.StatusCode.OUT_OF_RANGE, "not zero")
            context.set_trailing_metadata([("mine", "1")])
            return {} if payload.value == 7 else self.total(value=12 // (payload.value - 1))
"""
STREAMING = """
    from my_api_pb2 import Total

    class PythonPredictor:
        def predict(self, payload):
            total = 0
            for each in payload:
                yield Total(value=total)
                total += each.value
"""


def start(serve, project, code, stream):
    """Start a server, and return its method and request class as reflection gives them."""
    files = {"protos/my-api.proto": PROTO.format(stream), "protos/parts.proto": PARTS}
    server = serve(project(SPEC, code, files))
    caller = GrpcCaller(server.side_port("gRPC"))
    asked = [{"list_services": ""}, {"file_containing_symbol": "my_api.Predictor.Predict"}]
    listed, found = caller.call(
        "grpc.reflection.v1.ServerReflection", "ServerReflectionInfo", iter(asked)
    )
    assert "my_api.Predictor" in [each.name for each in listed.list_services_response.service]
    pool = descriptor_pool.DescriptorPool()
    for data in reversed(found.file_descriptor_response.file_descriptor_proto):
        pool.Add(descriptor_pb2.FileDescriptorProto.FromString(data))
    number, total = (
        message_factory.GetMessageClass(pool.FindMessageTypeByName(f"my_api.{name}"))
        for name in ("Number", "Total")
    )
    make = caller.channel.stream_stream if stream else caller.channel.unary_unary
    return (
        server,
        make("/my_api.Predictor/Predict", number.SerializeToString, total.FromString),
        number,
    )


def test_messages_go_in_and_out_and_a_failure_says_little(serve, project):
    server, predict, number = start(serve, project, UNARY, "")
    reply, call = predict.with_call(number(value=4), timeout=TIMEOUT)
    assert (reply.value, dict(call.trailing_metadata())["mine"]) == (4, "1")
    for value, code, details in [
        (0, "OUT_OF_RANGE", "not zero"),
        (1, "INTERNAL", "internal server error"),
        (7, "INTERNAL", "internal server error"),
    ]:
        with pytest.raises(grpc.RpcError) as raised:
            predict(number(value=value), timeout=TIMEOUT)
        assert (raised.value.code().name, raised.value.details()) == (code, details)
    server.expect("ZeroDivisionError")
    server.expect("predict must give a my_api.Total, not a dict")
    assert server.metrics()['cortex_requests_total{code="200"}'] == 1
    assert server.post(json={}).status_code == 501


def test_streams_are_iterators_and_an_empty_message_is_one(serve, project):
    _, predict, number = start(serve, project, STREAMING, "stream")
    replies = predict((number(value=x) for x in (5, 6, 7)), timeout=TIMEOUT)
    assert [each.value for each in replies] == [0, 5, 11]
    assert list(predict(iter([]), timeout=TIMEOUT)) == []


def test_proto_that_does_not_compile_stops_the_start(refused, project):
    log = refused(project(SPEC, UNARY, {"protos/my-api.proto": 'syntax = "proto3";\nmesage A {}'}))
    assert "my-api.proto cannot be compiled" in log and "my-api.proto:2" in log
