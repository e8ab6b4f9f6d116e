"""Implements a queue in SQS, standard or FIFO.

Only the region is taken from a queue's URL. The endpoint comes from the AWS settings.
"""

import math
import re
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from typing import TYPE_CHECKING, Any

from botocore import exceptions as boto

from cortex.jobs.queues import QueueMessage
from cortex.lib.errors import StorageError, StorageUnavailable
from cortex.lib.storage.aws import (
    code_of,
    denial,
    is_transient_error,
    session_client,
    status_of,
    translate_aws_errors,
)

if TYPE_CHECKING:
    from mypy_boto3_sqs import SQSClient

# The limit for a message, and for all in one call. Older queues and emulators stop at 256 KiB.
MAX_BODY_BYTES = 250_000
_MAX_IN_CALL = 10
_RETENTION_SECONDS = 14 * 24 * 3600  # the longest that SQS allows
# SQS replaces these characters, or refuses the message.
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
# Finds the region in the public, FIPS, dual-stack and VPC endpoints, or in the legacy ones.
_REGION = re.compile(
    r"https://(?:(?:[\w-]+\.)?sqs(?:-fips)?\.([a-z-]+-\d+)\.|(?:([\w-]+)\.)?queue\.amazonaws\.com)"
)
_LOST_LEASE = ("ReceiptHandleIsInvalid", "MessageNotInflight", "InvalidParameterValue")
_ABSENT = ("NonExistentQueue", "QueueDoesNotExist")
_COUNTS: Any = [f"ApproximateNumberOfMessages{each}" for each in ("", "NotVisible", "Delayed")]
_FIRST_ID = "cortex-first-id"  # an attribute of a message that replaces another
_NEW_QUEUE_TRIES, _NEW_QUEUE_PAUSE = 50, 0.1


class SqsQueue:
    """Is a `MessageQueue` in SQS. `where` is its URL, or the name of one to create if need be."""

    poll_seconds = 1.0
    lag_seconds = 60.0

    def __init__(self, where: str) -> None:
        match = _REGION.match(where)
        region = match and (match[1] or match[2] or "us-east-1")
        self._client: SQSClient = session_client("sqs", region)
        self._is_fifo = where.endswith(".fifo")
        self._replaced: set[str] = set()  # receipts; only the thread that renews one adds it
        self.url = where
        if "/" in where:
            self.depth()  # report a wrong URL now
        else:
            self.url = _find(self._client, where) or self._create(where)

    def _create(self, name: str) -> str:
        """Create the queue, wait until SQS lets it be used, and return its URL."""
        settings: Any = {"MessageRetentionPeriod": str(_RETENTION_SECONDS)}
        settings |= {"FifoQueue": "true"} if self._is_fifo else {}
        with self._storage_errors("CreateQueue"):
            url = self._client.create_queue(QueueName=name, Attributes=settings)["QueueUrl"]
        for _ in range(_NEW_QUEUE_TRIES):
            with self._storage_errors("GetQueueAttributes", _ABSENT):
                self._client.get_queue_attributes(QueueUrl=url, AttributeNames=_COUNTS)
                return url
            time.sleep(_NEW_QUEUE_PAUSE)
        raise StorageUnavailable(f"{url}: SQS has not finished creating it; try later")

    def can_carry(self, body: bytes) -> bool:
        try:
            return 0 < len(body) <= MAX_BODY_BYTES and not _NOT_XML.search(body.decode())
        except UnicodeDecodeError:
            return False

    def send(self, bodies: Sequence[bytes], attributes: Mapping[str, str] = {}) -> None:
        typed = {key: {"DataType": "String", "StringValue": x} for key, x in attributes.items()}
        for group in _groups(bodies):
            entries: list[Any] = [self._entry(at, body, typed) for at, body in enumerate(group)]
            with self._storage_errors("SendMessage"):
                reply = self._client.send_message_batch(QueueUrl=self.url, Entries=entries)
            for failure in reply.get("Failed", ()):
                kind = StorageError if failure["SenderFault"] else StorageUnavailable
                raise kind(f"{self.url}: SQS refused a message: {failure['Code']}")

    def _entry(self, at: int, body: bytes, attributes: Mapping[str, object]) -> dict[str, object]:
        entry: dict[str, object] = {"Id": str(at), "MessageBody": body.decode()}
        if attributes:
            entry["MessageAttributes"] = attributes
        if self._is_fifo:  # in one group, they would be worked on one at a time
            entry["MessageGroupId"] = entry["MessageDeduplicationId"] = uuid.uuid4().hex
        return entry

    def receive(self, lease: float, wait: float) -> QueueMessage | None:
        with self._storage_errors("ReceiveMessage"):
            reply = self._client.receive_message(
                QueueUrl=self.url,
                VisibilityTimeout=math.ceil(lease),
                WaitTimeSeconds=math.ceil(wait),
                MessageAttributeNames=["All"],
                MessageSystemAttributeNames=["ApproximateReceiveCount"],
            )
        for each in reply.get("Messages", ()):
            given = each.get("MessageAttributes", {})
            attributes = {name: value.get("StringValue", "") for name, value in given.items()}
            return QueueMessage(
                attributes.pop(_FIRST_ID, each["MessageId"]),
                each["Body"].encode(errors="replace"),
                each["ReceiptHandle"],
                int(each.get("Attributes", {}).get("ApproximateReceiveCount", 1)),
                attributes,
            )
        return None

    def hide(self, message: QueueMessage, seconds: float) -> None:
        if message.receipt in self._replaced:
            return
        with self._storage_errors("ChangeMessageVisibility", _LOST_LEASE):
            try:
                self._client.change_message_visibility(
                    QueueUrl=self.url,
                    ReceiptHandle=message.receipt,
                    VisibilityTimeout=math.ceil(seconds),
                )
            except boto.ClientError as error:
                if "beyond the limit" not in str(error):
                    raise
                self._replace(message)

    def _replace(self, message: QueueMessage) -> None:
        """Queue a copy, under the same id, of a message that has been held for SQS's 12 hours.

        Nobody could hide the old one again, so it would be delivered until it counted as failed.
        """
        self.send([message.body], {**message.attributes, _FIRST_ID: message.id})
        self._replaced.add(message.receipt)
        self.delete(message)

    def delete(self, message: QueueMessage) -> None:
        with self._storage_errors("DeleteMessage", _LOST_LEASE):
            self._client.delete_message(QueueUrl=self.url, ReceiptHandle=message.receipt)

    def depth(self) -> int:
        with self._storage_errors("GetQueueAttributes"):
            reply = self._client.get_queue_attributes(QueueUrl=self.url, AttributeNames=_COUNTS)
        return sum(int(reply["Attributes"].get(name, 0)) for name in _COUNTS)

    def close(self) -> None:
        self._client.close()

    def _storage_errors(
        self, action: str, harmless: tuple[str, ...] = ()
    ) -> AbstractContextManager[None]:
        return _storage_errors(self._client, self.url, action, harmless)


def delete_sqs_queue(name: str) -> None:
    """Delete the queue of that name, if there is one. Raises StorageError."""
    client: SQSClient = session_client("sqs")
    with closing(client), _storage_errors(client, name, "DeleteQueue", _ABSENT):
        if url := _find(client, name):
            client.delete_queue(QueueUrl=url)


def _find(client: "SQSClient", name: str) -> str | None:
    with _storage_errors(client, name, "GetQueueUrl", _ABSENT):
        return client.get_queue_url(QueueName=name)["QueueUrl"]
    return None


@contextmanager
def _storage_errors(
    client: "SQSClient", place: str, action: str, harmless: tuple[str, ...]
) -> Iterator[None]:
    """Ignore the `harmless` error codes, and turn any other into a StorageError."""
    endpoint = client.meta.endpoint_url
    try:
        with translate_aws_errors(place, "SQS", endpoint):
            yield
    except boto.ClientError as error:
        code, status = code_of(error), status_of(error)
        if code.endswith(harmless):
            return
        if code.endswith(_ABSENT):
            problem = f"there is no such queue at {endpoint}; check the URL and the region"
        elif code.startswith("AccessDenied"):
            problem = denial(error, f"sqs:{action}")
        elif is_transient_error(error) or code.endswith("QueueDeletedRecently"):
            problem = f"SQS at {endpoint} answered {status} {code}; try later"
            raise StorageUnavailable(f"{place}: {problem}") from None
        else:
            problem = str(error)
        raise StorageError(f"{place}: {problem}") from None


def _groups(bodies: Sequence[bytes]) -> Iterator[list[bytes]]:
    """Split bodies into groups that each fit one SendMessageBatch call."""
    group: list[bytes] = []
    for body in bodies:
        if len(group) == _MAX_IN_CALL or (group and sum(map(len, [*group, body])) > MAX_BODY_BYTES):
            yield group
            group = []
        group.append(body)
    if group:
        yield group
