"""Azure Blob Storage, through the client that adlfs sets up from the environment.

adlfs's own calls cut a name at `#`, show folder markers as files, cannot tie a read to an ETag,
and retry for a minute.
"""

import os
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, cast

from adlfs import AzureBlobFileSystem
from azure.core import MatchConditions
from fsspec.asyn import sync

from cortex.lib.errors import StorageError
from cortex.lib.storage import urls
from cortex.lib.storage.hosted import Blob

T = TypeVar("T")

_LIMITS = {"retry_total": 0, "connection_timeout": 5, "read_timeout": 20}  # our callers retry
_SET_ACCOUNT = "set AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT_NAME"


class AzureBlobs:
    name = "Azure Blob Storage"
    access_advice = (
        "check the connection string, AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_TOKEN, "
        "or give this identity the role Storage Blob Data Reader"
    )

    def __init__(self) -> None:
        self._connection = os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "")
        self._account = os.environ.get("AZURE_STORAGE_ACCOUNT_NAME", "")
        if not self._connection and not self._account:
            raise StorageError(f"az:// needs a storage account; {_SET_ACCOUNT}")
        self._lock = threading.Lock()  # guards the making of _connected
        self._connected: Any = None

    def origin(self) -> str:
        pairs = (part.partition("=") for part in self._connection.split(";"))
        given = {key.strip().lower(): value for key, _, value in pairs}
        if "usedevelopmentstorage" in given:
            return "the development storage"
        account = given.get("accountname", self._account)
        host = f"{account}.blob.{given.get('endpointsuffix', 'core.windows.net')}"
        return urls.shown(given.get("blobendpoint", host))

    def stat(self, path: str) -> Blob | None:
        async def look(container: Any, name: str) -> Any:
            return await container.get_blob_client(name).get_blob_properties(**_LIMITS)

        found = self._run(path, look)
        return None if _is_folder(found) else _blob(path, found)

    def below(self, path: str) -> list[Blob]:
        async def look(container: Any, name: str) -> list[Any]:
            prefix = f"{name}/" if name else None
            blobs = container.list_blobs(name_starts_with=prefix, include=["metadata"], **_LIMITS)
            return [blob async for blob in blobs]

        top = path.partition("/")[0]
        return [_blob(f"{top}/{x.name}", x) for x in self._run(path, look) if not _is_folder(x)]

    def read(self, blob: Blob, start: int, stop: int) -> bytes | None:
        as_listed = {"etag": f'"{blob.tag}"', "match_condition": MatchConditions.IfNotModified}

        async def fetch(container: Any, name: str) -> bytes:
            stream = await container.download_blob(
                name, start, stop - start, **as_listed, **_LIMITS
            )
            return cast(bytes, await stream.readall())

        return self._run(blob.path, fetch)

    def _run(self, path: str, call: Callable[[Any, str], Awaitable[T]]) -> T:
        with self._lock:
            self._connected = files = self._connected or _connect()
        container, _, name = path.partition("/")
        client = files.service_client.get_container_client(container)
        return cast(T, sync(files.loop, call, client, name))


def _connect() -> Any:
    try:
        return AzureBlobFileSystem(skip_instance_cache=True)
    except ValueError:  # whose text may quote a key
        raise StorageError(f"az://: the account's settings are malformed; {_SET_ACCOUNT}") from None


def _is_folder(properties: Any) -> bool:
    """As an account with a hierarchical namespace, or adlfs, marks one."""
    marks = {key.lower(): value for key, value in (properties.metadata or {}).items()}
    return "true" in (marks.get("hdi_isfolder"), marks.get("is_directory"))


def _blob(path: str, properties: Any) -> Blob:
    tag = properties.etag.strip('"')  # a listing leaves out the quotes
    return Blob(path, properties.size, tag, properties.last_modified.timestamp())
