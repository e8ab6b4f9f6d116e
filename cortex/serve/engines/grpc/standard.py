"""gRPC's own services: health and reflection.

Its packages for them would put their messages in protobuf's default pool, and tie the core to one
release of protobuf.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorProto

from cortex.lib.protos.messages import POOL, message, parse

HEALTH = "grpc.health.v1.Health"
REFLECTION = "grpc.reflection.v1.ServerReflection"
OLD_REFLECTION = "grpc.reflection.v1alpha.ServerReflection"
_NOT_FOUND = 5


class Health:
    def __init__(self, services: Collection[str], unready: Callable[[], str | None]) -> None:
        self._services = {"", *services}
        self._unready = unready

    def status(self, request: bytes) -> str:
        if parse(message("grpc.health.v1.HealthCheckRequest"), request).service in self._services:
            return "NOT_SERVING" if self._unready() else "SERVING"
        return "SERVICE_UNKNOWN"

    @staticmethod
    def reply(status: str) -> bytes:
        return bytes(
            message("grpc.health.v1.HealthCheckResponse")(status=status).SerializeToString()
        )


class Reflection:
    """`pools` are searched before ours."""

    def __init__(self, services: Collection[str], pools: Sequence[Any]) -> None:
        self._services = sorted(services)
        self._pools = [*pools, POOL]

    def reply(self, data: bytes) -> bytes:
        request = parse(message("grpc.reflection.v1.ServerReflectionRequest"), data)
        reply = message("grpc.reflection.v1.ServerReflectionResponse")(original_request=request)
        asked = request.WhichOneof("message_request")
        if asked == "list_services":
            reply.list_services_response.service.extend(
                message("grpc.reflection.v1.ServiceResponse")(name=name) for name in self._services
            )
        elif file := asked and self._file(asked, getattr(request, asked)):
            if asked == "all_extension_numbers_of_type":  # our messages have none
                reply.all_extension_numbers_response.base_type_name = getattr(request, asked)
            else:
                reply.file_descriptor_response.file_descriptor_proto.extend(_with_imports(file))
        else:
            reply.error_response.error_code = _NOT_FOUND
            reply.error_response.error_message = "not found"
        return bytes(reply.SerializeToString())

    def _file(self, asked: str, name: object) -> Any:
        if not isinstance(name, str):
            return None
        # A method is found by way of its service.
        names = [name] if asked == "file_by_filename" else [name, name.rpartition(".")[0]]
        for pool in self._pools:
            find = pool.FindFileByName if len(names) == 1 else pool.FindFileContainingSymbol
            for each in names:
                try:
                    return find(each)
                except (KeyError, TypeError, ValueError):
                    continue
        return None


def _with_imports(first: Any) -> list[bytes]:
    files, written = [first], []
    for file in files:
        files += [each for each in file.dependencies if each not in files]
        file.CopyToProto(proto := FileDescriptorProto())
        written.append(proto.SerializeToString())
    return written
