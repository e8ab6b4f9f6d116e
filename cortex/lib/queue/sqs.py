"""A queue in SQS, standard or FIFO."""

import math
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from botocore import exceptions as boto

from cortex.lib.errors import StorageError, StorageUnavailable
from cortex.lib.queue.base import Message
from cortex.lib.storage.aws import connected, session_client, status_of
from cortex.lib.storage.faults import is_passing

if TYPE_CHECKING:
    from mypy_boto3_sqs import SQSClient

# Of a message, and of all in one call. Older queues, and other servers, stop at 256 KiB.
MAX_BODY_BYTES = 250_000
_MAX_IN_CALL = 10
_RETENTION_SECONDS = 14 * 24 * 3600  # the most
# SQS replaces these, or refuses the message.
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_REGION = re.compile(r"https://(?:sqs\.([\w-]+)|([\w-]+)\.queue)\.amazonaws\.com")
_LOST_LEASE = ("ReceiptHandleIsInvalid", "MessageNotInflight", "InvalidParameterValue")
_ABSENT = ("NonExistentQueue", "QueueDoesNotExist")
_COUNTS: Any = ["ApproximateNumberOfMessages", "ApproximateNumberOfMessagesNotVisible"]


class SqsQueue:
    """`where` is a queue's URL, or the name of one that is to be made if need be."""

    poll_seconds = 1.0
    lag_seconds = 60.0

    def __init__(self, where: str) -> None:
        match = _REGION.match(where)
        self._client: SQSClient = session_client("sqs", match and (match[1] or match[2]))
        self._is_fifo, self._is_ours = where.endswith(".fifo"), "/" not in where
        self.place = where
        if self._is_ours:
            self.place = self._make(where)
        else:
            self.depth()  # a wrong URL is told now

    def _make(self, name: str) -> str:
        with self._explained("GetQueueUrl", _ABSENT):
            return self._client.get_queue_url(QueueName=name)["QueueUrl"]
        settings: Any = {"MessageRetentionPeriod": str(_RETENTION_SECONDS)}
        settings |= {"FifoQueue": "true"} if self._is_fifo else {}
        with self._explained("CreateQueue"):
            return self._client.create_queue(QueueName=name, Attributes=settings)["QueueUrl"]

    def carries(self, body: bytes) -> bool:
        try:
            return 0 < len(body) <= MAX_BODY_BYTES and not _NOT_XML.search(body.decode())
        except UnicodeDecodeError:
            return False

    def send(self, bodies: Sequence[bytes], attributes: Mapping[str, str] = {}) -> None:
        typed = {key: {"DataType": "String", "StringValue": x} for key, x in attributes.items()}
        for group in _groups(bodies):
            entries: list[Any] = [self._entry(at, body, typed) for at, body in enumerate(group)]
            with self._explained("SendMessage"):
                reply = self._client.send_message_batch(QueueUrl=self.place, Entries=entries)
            for failure in reply.get("Failed", ()):
                kind = StorageError if failure["SenderFault"] else StorageUnavailable
                raise kind(f"{self.place}: SQS refused a message: {failure['Code']}")

    def _entry(self, at: int, body: bytes, attributes: Mapping[str, object]) -> dict[str, object]:
        entry: dict[str, object] = {"Id": str(at), "MessageBody": body.decode()}
        if attributes:
            entry["MessageAttributes"] = attributes
        if self._is_fifo:  # in one group, they would be worked on one at a time
            entry["MessageGroupId"] = entry["MessageDeduplicationId"] = uuid.uuid4().hex
        return entry

    def receive(self, lease: float, wait: float) -> Message | None:
        with self._explained("ReceiveMessage"):
            reply = self._client.receive_message(
                QueueUrl=self.place,
                VisibilityTimeout=math.ceil(lease),
                WaitTimeSeconds=math.ceil(wait),
                MessageAttributeNames=["All"],
                MessageSystemAttributeNames=["ApproximateReceiveCount"],
            )
        for each in reply.get("Messages", ()):
            given = each.get("MessageAttributes", {})
            return Message(
                each["MessageId"],
                each["Body"].encode(errors="replace"),
                each["ReceiptHandle"],
                int(each.get("Attributes", {}).get("ApproximateReceiveCount", 1)),
                {name: value.get("StringValue", "") for name, value in given.items()},
            )
        return None

    def hide(self, message: Message, seconds: float) -> None:
        with self._explained("ChangeMessageVisibility", _LOST_LEASE):
            self._client.change_message_visibility(
                QueueUrl=self.place,
                ReceiptHandle=message.receipt,
                VisibilityTimeout=math.ceil(seconds),
            )

    def delete(self, message: Message) -> None:
        with self._explained("DeleteMessage", _LOST_LEASE):
            self._client.delete_message(QueueUrl=self.place, ReceiptHandle=message.receipt)

    def depth(self) -> int:
        with self._explained("GetQueueAttributes"):
            reply = self._client.get_queue_attributes(QueueUrl=self.place, AttributeNames=_COUNTS)
        return sum(int(reply["Attributes"].get(name, 0)) for name in _COUNTS)

    def destroy(self) -> None:
        if self._is_ours:
            with self._explained("DeleteQueue", _ABSENT):
                self._client.delete_queue(QueueUrl=self.place)

    @contextmanager
    def _explained(self, action: str, harmless: tuple[str, ...] = ()) -> Iterator[None]:
        place, endpoint = self.place, self._client.meta.endpoint_url
        try:
            with connected(place, "SQS", endpoint):
                yield
        except boto.ClientError as error:
            code, status = error.response.get("Error", {}).get("Code", ""), status_of(error)
            if code.endswith(harmless):
                return
            if code.endswith(_ABSENT):
                problem = f"there is no such queue at {endpoint}; check the URL and the region"
            elif code.startswith("AccessDenied"):
                problem = f"access denied; allow sqs:{action} on it for these credentials"
            elif is_passing(status) or "Throttl" in code:
                problem = f"SQS at {endpoint} answered {status} {code}; try later"
                raise StorageUnavailable(f"{place}: {problem}") from None
            else:
                problem = str(error)
            raise StorageError(f"{place}: {problem}") from None


def _groups(bodies: Sequence[bytes]) -> Iterator[list[bytes]]:
    """As many as one call takes."""
    group: list[bytes] = []
    for body in bodies:
        if len(group) == _MAX_IN_CALL or (group and sum(map(len, [*group, body])) > MAX_BODY_BYTES):
            yield group
            group = []
        group.append(body)
    if group:
        yield group
