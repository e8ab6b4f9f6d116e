"""Creates boto3 clients for S3 and SQS, and turns their failures into clear errors."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal
from urllib.parse import urlsplit

import boto3
import urllib3
from botocore import UNSIGNED
from botocore import exceptions as boto
from botocore.config import Config

from cortex.lib.errors import StorageError, StorageUnavailable
from cortex.lib.log import escape
from cortex.lib.storage.download import is_transient
from cortex.lib.wording import one_line

SET_CREDENTIALS = (
    "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or run under an IAM role"
)
_CONNECTION_ERRORS = (
    boto.ConnectionError,
    boto.HTTPClientError,
    boto.IncompleteReadError,
    urllib3.exceptions.HTTPError,
)
_POOLED_CONNECTIONS = 64
# The calls to STS and SSO by which boto3 fetches credentials during a call to S3 or SQS.
_CREDENTIAL_OPERATIONS = ("AssumeRole", "GetRoleCredentials")
# The error codes of transient failures that come with a status below 500.
_TRANSIENT_CODES = re.compile(r"Throttl|RequestTimeout|IDPCommunicationError")


class AwsService:
    """Creates a client for S3 or SQS, with the endpoint, region and credentials of boto3's chain.

    The endpoint is known even while the credentials cannot be fetched, so that the download cache
    can be used then.
    """

    def __init__(self, service: Literal["s3", "sqs"], region: str | None = None) -> None:
        self._service: Any = service
        self._lock = threading.Lock()  # guards _session and _client
        self._client: Any = None
        try:
            self._session = boto3.Session(
                region_name=region or os.environ.get("AWS_REGION") or None
            )
            unsigned = self._session.client(
                self._service, config=Config(signature_version=UNSIGNED)
            )
        except (boto.BotoCoreError, ValueError) as error:
            raise self._misconfigured(error) from None
        self.endpoint: str = unsigned.meta.endpoint_url

    def client(self) -> Any:
        """Return the client. Call this inside `translate_aws_errors`: it may fetch credentials."""
        with self._lock:
            if self._client is None:
                try:
                    if self._session.get_credentials() is None:
                        # A client that is made with no credentials never looks for them again.
                        raise boto.NoCredentialsError
                except (OSError, ValueError) as error:
                    raise self._misconfigured(error) from None
                config = Config(  # Each client needs its own, as boto3 writes into it.
                    connect_timeout=5,
                    read_timeout=20,
                    retries={"mode": "standard"},
                    max_pool_connections=_POOLED_CONNECTIONS,
                )
                self._client = self._session.client(self._service, config=config)
            return self._client

    def _misconfigured(self, error: Exception) -> StorageError:
        name = self._service.upper()
        return StorageError(f"cannot set up {name}: {error}; check the AWS settings")


def session_client(service: Literal["s3", "sqs"], region: str | None = None) -> Any:
    """Return a client that has its credentials. Raises StorageError."""
    aws, name = AwsService(service, region), service.upper()
    with translate_aws_errors(f"cannot set up {name}", name, aws.endpoint):
        return aws.client()


@contextmanager
def translate_aws_errors(place: str, service: str, endpoint: str) -> Iterator[None]:
    """Turn boto3's errors into StorageErrors, except a ClientError from the service itself."""
    try:
        yield
    except boto.NoCredentialsError:
        # boto3 says the same when an instance's metadata service is down.
        is_final = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
        kind = StorageError if is_final else StorageUnavailable
        raise kind(f"{place}: no AWS credentials found; {SET_CREDENTIALS}") from None
    except boto.CredentialRetrievalError as error:
        kind = StorageUnavailable if _is_endpoint_down(error) else StorageError
        raise kind(f"{place}: {sanitize(error)}") from None
    except boto.ClientError as error:
        if not error.operation_name.startswith(_CREDENTIAL_OPERATIONS):
            raise
        kind = StorageUnavailable if is_transient_error(error) else StorageError
        raise kind(f"{place}: cannot get AWS credentials: {sanitize(error)}") from None
    except boto.SSLError as error:
        raise StorageError(f"{place}: {error}; check the endpoint and AWS_CA_BUNDLE") from None
    except _CONNECTION_ERRORS as error:
        # The host that failed may be STS, and not the service's endpoint.
        asked = urlsplit(getattr(error, "kwargs", {}).get("endpoint_url") or endpoint)
        raise StorageUnavailable(
            f"{place}: cannot reach {service} at {endpoint} "
            f"({type(error).__name__} for {asked.hostname}); "
            "check the network and AWS_ENDPOINT_URL"
        ) from None
    except boto.BotoCoreError as error:
        raise StorageError(f"{place}: {error}") from None


def code_of(error: boto.ClientError) -> str:
    """Return AWS's code for an error, such as "NoSuchBucket"."""
    return error.response.get("Error", {}).get("Code", "")


def status_of(error: boto.ClientError) -> int:
    """Return the HTTP status of an error."""
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


def is_transient_error(error: boto.ClientError) -> bool:
    """Return whether the same request may succeed later."""
    return is_transient(status_of(error)) or bool(_TRANSIENT_CODES.search(code_of(error)))


def sanitize(message: object) -> str:
    """Return a service's message as one escaped line of limited length."""
    return escape(one_line(str(message)))


def denial(error: boto.ClientError, action: str) -> str:
    """Explain an AccessDenied. AWS may name a permission other than `action`, as for KMS."""
    message = error.response.get("Error", {}).get("Message") or ""
    if "to perform: " in message:
        return f"access denied: {sanitize(message)}"
    advice = f"access denied; allow {action} on it for these credentials"
    return f"{advice} (AWS says: {sanitize(message)})" if message else advice


def _is_endpoint_down(error: boto.CredentialRetrievalError) -> bool:
    """Return whether a container's credentials endpoint has failed, as opposed to refusing."""
    answered = re.search(r"non 200 response (\d+)", str(error))  # boto3 gives only this text
    is_container = error.kwargs["provider"] == "container-role"
    return is_container and (answered is None or is_transient(int(answered[1])))
