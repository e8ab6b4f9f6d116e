"""The `context` that a predictor with `protobuf_path` is given: gRPC's `ServicerContext`."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import grpc

from cortex.lib.errors import HTTPError
from cortex.serve.engines.grpc.core import Pairs, Rpc
from cortex.serve.protocols.grpc import status_for


class Context:
    """There is no TLS, so a peer has no identity. Replies are not compressed."""

    def __init__(self, rpc: Rpc) -> None:
        self.cancel, self.peer, self.send_initial_metadata = rpc.cancel, rpc.peer, rpc.greet
        self._rpc = rpc
        self._code: Any = None
        self._details: bytes | None = None
        self._trailers: Sequence[tuple[str, str | bytes]] = ()

    def is_active(self) -> bool:
        return self._rpc.is_active

    def time_remaining(self) -> float:
        return max(self._rpc.deadline - time.time(), 0)

    def add_callback(self, callback: Callable[[], object]) -> bool:
        self._rpc.on_end.append(callback)
        return self._rpc.is_active

    def invocation_metadata(self) -> Pairs:
        return self._rpc.metadata

    def peer_identities(self) -> None:
        return None

    def peer_identity_key(self) -> None:
        return None

    def auth_context(self) -> dict[str, object]:
        return {}

    def set_compression(self, compression: object) -> None:
        return None

    def disable_next_message_compression(self) -> None:
        return None

    def set_trailing_metadata(self, trailing_metadata: Pairs) -> None:
        self._trailers = tuple(trailing_metadata or ())

    def trailing_metadata(self) -> Sequence[tuple[str, str | bytes]]:
        return self._trailers

    def set_code(self, code: Any) -> None:
        self._code = grpc.StatusCode(code)

    def code(self) -> Any:
        return self._code

    def set_details(self, details: str | bytes) -> None:
        self._details = details if isinstance(details, bytes) else details.encode(errors="replace")

    def details(self) -> bytes | None:
        return self._details

    def abort(self, code: Any, details: str) -> NoReturn:
        self.set_code(code)
        self.set_details(details)
        raise HTTPError(status_for(code.name), details)

    def abort_with_status(self, status: Any) -> NoReturn:
        self.set_trailing_metadata(status.trailing_metadata)
        self.abort(status.code, status.details)
