"""What S3 and SQS have in common: a client, and the faults that come before any answer."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import boto3
import urllib3
from botocore import exceptions as boto
from botocore.config import Config

from cortex.lib.errors import StorageError, StorageUnavailable

SET_CREDENTIALS = (
    "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or run under an IAM role"
)
_BROKEN_CONNECTION = (
    boto.ConnectionError,
    boto.HTTPClientError,
    boto.IncompleteReadError,
    urllib3.exceptions.HTTPError,
)
_CONNECTIONS = 64  # that are kept open


def session_client(service: Literal["s3", "sqs"], region: str | None = None) -> Any:
    """The endpoint, region and credentials come from boto3's chain, which also refreshes them."""
    config = Config(
        connect_timeout=5,
        read_timeout=20,
        retries={"mode": "standard"},
        max_pool_connections=_CONNECTIONS,
    )
    try:
        session = boto3.Session(region_name=region or os.environ.get("AWS_REGION") or None)
        return session.client(service, config=config)
    except (boto.BotoCoreError, ValueError) as error:
        problem = f"cannot set up {service.upper()}: {error}; check the AWS settings"
        raise StorageError(problem) from None


@contextmanager
def connected(place: str, service: str, endpoint: str) -> Iterator[None]:
    try:
        yield
    except boto.NoCredentialsError:
        raise StorageError(f"{place}: no AWS credentials found; {SET_CREDENTIALS}") from None
    except boto.SSLError as error:
        raise StorageError(f"{place}: {error}; check the endpoint and AWS_CA_BUNDLE") from None
    except _BROKEN_CONNECTION as error:
        raise StorageUnavailable(
            f"{place}: cannot reach {service} at {endpoint} ({type(error).__name__}); "
            "check the network and AWS_ENDPOINT_URL"
        ) from None
    except boto.BotoCoreError as error:
        raise StorageError(f"{place}: {error}") from None


def status_of(error: boto.ClientError) -> int:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
