"""Read-only storage in Google Cloud Storage, Azure Blob Storage and the Hugging Face Hub.

Their libraries come with the `fsspec` extra, so each class imports its own when it is created.

    scheme   a file's tag is   a read never mixes two contents because
    gs://    its generation    the generation is checked after each range
    az://    its ETag          each range is asked for with If-Match
    hf://    its Git hash      it reads from the commit that was listed
"""

import os
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, TypeVar, cast
from urllib.parse import unquote

from msgspec.structs import replace

from cortex.lib.errors import (
    AccessDenied,
    NotInStorage,
    ObjectChanged,
    StorageError,
    StorageUnavailable,
    causes,
)
from cortex.lib.storage import urls
from cortex.lib.storage.download import (
    PART_BYTES,
    RateLimits,
    certificate_fault,
    is_transient,
    with_retries,
)
from cortex.lib.storage.stores import Entry
from cortex.lib.threads import fulfil
from cortex.lib.wording import one_line

T = TypeVar("T")

STAT_SECONDS = 45.0
WALK_SECONDS = 120.0
READ_SECONDS = 600.0  # for one range, while other ranges share the bandwidth

# Exceptions of aiohttp, Azure, httpx, google-auth and requests: by name, as those are optional.
_CONNECTION_ERRORS = {
    "ClientConnectionError",
    "ClientPayloadError",
    "ConnectionError",
    "IncompleteReadError",
    "ServiceRequestError",
    "ServiceResponseError",
    "TimeoutError",
    "TransportError",
}
_CREDENTIAL_ERRORS = {"ClientAuthenticationError", "GoogleAuthError"}


class HostedStorage(ABC):
    """Adds time limits, retries and clear errors to a subclass's calls to its library.

    The abstract methods take a path, which is a URL without its scheme, and may raise anything.
    """

    service: str  # its name in messages
    access_advice: str

    def __init__(self) -> None:
        self._limits = RateLimits()

    @abstractmethod
    def origin(self) -> str:
        """Return the endpoint and account, without secrets and without calling the service."""

    @abstractmethod
    def _stat(self, path: str) -> Entry | None:
        """Describe a file. If it is not one, return None or raise FileNotFoundError."""

    @abstractmethod
    def _list(self, path: str) -> list[Entry]:
        """Return at least the files below a folder, each with its whole path as its name."""

    @abstractmethod
    def _read(self, path: str, tag: str, start: int, stop: int) -> bytes | None:
        """Return a range of a file, or None if the content with that tag is gone."""

    def stat(self, url: str) -> Entry:
        is_folder = url.endswith("/") or not urls.split(url)[1]
        if is_folder or (entry := self._look_up(url, STAT_SECONDS, self._stat)) is None:
            raise NotInStorage(f"{urls.shown(url)} is not a file; check the path")
        return replace(entry, name=urls.basename(url), url=url)

    def walk(self, url: str) -> Iterator[Entry]:
        prefix = _path(url) + "/"
        for entry in self._look_up(url, WALK_SECONDS, self._list):
            if entry.name.startswith(prefix) and not entry.name.endswith("/"):
                yield replace(entry, name=entry.name.removeprefix(prefix).lstrip("/"))

    def read(self, entry: Entry, start: int, stop: int) -> Iterator[bytes]:
        stop = min(stop, entry.size)
        for at in range(start, stop, PART_BYTES):
            yield self._read_part(entry, at, min(at + PART_BYTES, stop))

    def write(self, url: str, data: bytes) -> None:
        raise StorageError(
            f"{urls.shown(url)}: {urls.scheme(url)}:// is read-only; use a local path or s3://"
        )

    def _read_part(self, entry: Entry, start: int, stop: int) -> bytes:
        path, shown, data = _path(entry.url), urls.shown(entry.url), None
        with suppress(NotInStorage), self._translate_errors(entry.url):
            data = _with_timeout(READ_SECONDS, lambda: self._read(path, entry.tag, start, stop))
        if data is None:
            raise ObjectChanged(f"{shown} changed while it was being read")
        if len(data) != stop - start:
            raise StorageError(
                f"{shown}: expected {stop - start:,} bytes, got {len(data):,}; "
                "if it is stored with a Content-Encoding, upload it without one"
            )
        return data

    def _look_up(self, url: str, seconds: float, call: Callable[[str], T]) -> T:
        """Call `_stat` or `_list`, with one time limit for all tries together."""

        def attempt() -> T:
            with self._translate_errors(url):
                return call(_path(url))

        with self._translate_errors(url):
            return _with_timeout(seconds, lambda: with_retries(attempt))

    @contextmanager
    def _translate_errors(self, url: str) -> Iterator[None]:
        """Turn a library's errors into StorageErrors, and obey the service's rate limit."""
        self._limits.check(self.service, urls.shown(url))
        try:
            yield
        except StorageError:
            raise
        except Exception as error:  # The libraries' errors have no other base in common.
            if _http_status(error) == 429:
                headers = getattr(getattr(error, "response", None), "headers", {})
                self._limits.note(self.service, headers)
            raise self._storage_error(error, urls.shown(url)) from None

    def _storage_error(self, error: Exception, url: str) -> StorageError:
        kinds = {kind.__name__ for kind in type(error).__mro__}
        status, place = _http_status(error), f"{self.service} at {self.origin()}"
        if fault := certificate_fault(error):
            return StorageError(
                f"{url}: cannot verify the certificate of {place} ({fault}); if it comes from a "
                "private authority, set SSL_CERT_FILE to a PEM file with that authority's "
                "certificate"
            )
        if isinstance(error, FileNotFoundError) or status == 404:
            return NotInStorage(f"{url} does not exist in {place}; check the path")
        if status in (412, 416):
            return ObjectChanged(f"{url} changed while it was being read")
        if is_transient(status):
            return StorageUnavailable(f"{url}: {place} answered {status}; try later")
        if kinds & _CONNECTION_ERRORS:
            return StorageUnavailable(
                f"{url}: cannot reach {place} ({type(error).__name__}); check the network"
            )
        message = re.sub(r"https?://\S+", lambda match: urls.shown(match[0]), one_line(str(error)))
        if isinstance(error, PermissionError) or status in (401, 403) or kinds & _CREDENTIAL_ERRORS:
            reason = f" ({message})" if message else ""
            return AccessDenied(f"{url}: access denied by {place}{reason}; {self.access_advice}")
        return StorageError(
            f"{url}: {type(error).__name__}: {message}; check the path and settings"
        )


def _path(url: str) -> str:
    return url.partition("://")[2].rstrip("/")


def _http_status(error: Exception) -> int:
    """Return the HTTP status that caused an error, wherever its library keeps that, or else 0."""
    for cause in causes(error):
        for holder in (cause, getattr(cause, "response", None)):
            for name in ("status_code", "code"):
                if isinstance(status := getattr(holder, name, None), int):
                    return status
    return 0


def _with_timeout(seconds: float, call: Callable[[], T]) -> T:
    """Return the call's result or raise TimeoutError, as not every library takes a time limit."""
    outcome: Future[T] = Future()
    # A call that hangs is left behind, and an executor's thread would then block Python's exit.
    threading.Thread(
        target=fulfil, args=(outcome, call), name="cortex-storage", daemon=True
    ).start()
    return outcome.result(seconds)


class GcsStorage(HostedStorage):
    """Reads Google Cloud Storage through gcsfs."""

    service = "Google Cloud Storage"
    access_advice = (
        "set GOOGLE_APPLICATION_CREDENTIALS or run under a service account, "
        "with the role Storage Object Viewer"
    )

    def __init__(self) -> None:
        # Otherwise gcsfs probes the machine, and reports what it finds in each request.
        os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")
        from gcsfs.core import GCSFileSystem  # an optional library

        class FileSystemWithoutRetries(GCSFileSystem):  # type: ignore[misc]
            """Leaves out gcsfs's retries, which take half a minute and have no public setting."""

            _request = getattr(GCSFileSystem._request, "__wrapped__", GCSFileSystem._request)

        super().__init__()
        emulator = os.environ.get("STORAGE_EMULATOR_HOST", "")
        self._emulator = "" if emulator == "default" else emulator
        self._file_system_class = FileSystemWithoutRetries
        self._lock = threading.Lock()  # guards the creation of _file_system
        self._file_system: Any = None

    def origin(self) -> str:
        universe = os.environ.get("GOOGLE_CLOUD_UNIVERSE_DOMAIN") or "googleapis.com"
        return urls.shown(self._emulator) or f"storage.{universe}"

    def _stat(self, path: str) -> Entry | None:
        info = self._connect().info(path)
        return self._entry(info) if info["type"] == "file" else None

    def _list(self, path: str) -> list[Entry]:
        found = self._connect().find(path, detail=True)
        return [self._entry(info) for info in found.values() if info["type"] == "file"]

    def _read(self, path: str, tag: str, start: int, stop: int) -> bytes | None:
        data: bytes = self._connect().cat_file(path, start=start, end=stop)
        # Generations only increase, so if it is still the listed one, that is what was read.
        after = self._stat(path)
        return data if after and after.tag == tag else None

    def _storage_error(self, error: Exception, url: str) -> StorageError:
        is_403 = isinstance(error, OSError) and str(error).startswith("Forbidden")
        return super()._storage_error(PermissionError() if is_403 else error, url)

    def _entry(self, info: dict[str, Any]) -> Entry:
        path, modified = info["name"], info["mtime"].timestamp() if "mtime" in info else 0.0
        return Entry(path, f"gs://{path}", info["size"], str(info["generation"]), modified)

    def _connect(self) -> Any:
        """Return the file system. It is created on first use, as that may fetch credentials."""
        with self._lock:
            if self._file_system is None:
                self._file_system = self._file_system_class(
                    token=self._token(),
                    access="read_only",
                    session_kwargs={"trust_env": not self._emulator},  # for HTTPS_PROXY
                    use_listings_cache=False,
                    skip_instance_cache=True,
                )
            return self._file_system

    def _token(self) -> str | None:
        if self._emulator:
            return "anon"  # An emulator must not get real credentials.
        key_file = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
        if key_file and not os.path.isfile(key_file):
            raise StorageError(f"GOOGLE_APPLICATION_CREDENTIALS: there is no file {key_file}")
        # Left to choose, gcsfs ignores a bad key and goes on anonymously.
        return "google_default" if key_file else None


class AzureStorage(HostedStorage):
    """Reads Azure Blob Storage, through the client that adlfs sets up from the environment.

    adlfs's own calls cut a name at `#`, show folder markers as files, cannot tie a read to an
    ETag, and retry for a minute.
    """

    service = "Azure Blob Storage"
    access_advice = (
        "check the connection string, AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_TOKEN, "
        "or give this identity the role Storage Blob Data Reader"
    )
    _SET_ACCOUNT = "set AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT_NAME"
    _LIMITS = {"retry_total": 0, "connection_timeout": 5, "read_timeout": 20}

    def __init__(self) -> None:
        from adlfs import AzureBlobFileSystem  # an optional library

        super().__init__()
        self._connection_string = os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "")
        self._account = os.environ.get("AZURE_STORAGE_ACCOUNT_NAME", "")
        if not self._connection_string and not self._account:
            raise StorageError(f"az:// needs a storage account; {self._SET_ACCOUNT}")
        self._file_system_class = AzureBlobFileSystem
        self._lock = threading.Lock()  # guards the creation of _file_system
        self._file_system: Any = None

    def origin(self) -> str:
        pairs = (part.partition("=") for part in self._connection_string.split(";"))
        given = {key.strip().lower(): value for key, _, value in pairs}
        if "usedevelopmentstorage" in given:
            return "the development storage"
        account = given.get("accountname", self._account)
        host = f"{account}.blob.{given.get('endpointsuffix', 'core.windows.net')}"
        return urls.shown(given.get("blobendpoint", host))

    def _stat(self, path: str) -> Entry | None:
        async def get_properties(container: Any, name: str) -> Any:
            return await container.get_blob_client(name).get_blob_properties(**self._LIMITS)

        return self._entry(path, self._run(path, get_properties))

    def _list(self, path: str) -> list[Entry]:
        async def list_blobs(container: Any, name: str) -> list[Any]:
            prefix = f"{name}/" if name else None
            blobs = container.list_blobs(prefix, include=["metadata"], **self._LIMITS)
            return [blob async for blob in blobs]

        top = path.partition("/")[0]
        entries = (self._entry(f"{top}/{blob.name}", blob) for blob in self._run(path, list_blobs))
        return [entry for entry in entries if entry]

    def _read(self, path: str, tag: str, start: int, stop: int) -> bytes | None:
        from azure.core import MatchConditions  # an optional library

        options = {"etag": f'"{tag}"', "match_condition": MatchConditions.IfNotModified}

        async def download(container: Any, name: str) -> Any:
            blob = await container.download_blob(
                name, start, stop - start, **options, **self._LIMITS
            )
            return await blob.readall()

        return cast(bytes, self._run(path, download))

    def _entry(self, path: str, blob: Any) -> Entry | None:
        """Describe a blob, unless it marks a folder, as adlfs and hierarchical accounts do."""
        metadata = {key.lower(): value for key, value in (blob.metadata or {}).items()}
        if "true" in (metadata.get("hdi_isfolder"), metadata.get("is_directory")):
            return None
        tag = blob.etag.strip('"')  # A listing leaves out the quotes.
        return Entry(path, f"az://{path}", blob.size, tag, blob.last_modified.timestamp())

    def _run(self, path: str, call: Callable[[Any, str], Awaitable[T]]) -> T:
        """Run `call` on adlfs's event loop, with the container's client and the blob's name."""
        from fsspec.asyn import sync  # an optional library

        with self._lock:
            try:
                files = self._file_system or self._file_system_class(skip_instance_cache=True)
            except ValueError:  # Its text may quote a key.
                problem = f"az://: the account's settings are malformed; {self._SET_ACCOUNT}"
                raise StorageError(problem) from None
            self._file_system = files
        container, _, name = path.partition("/")
        client = files.service_client.get_container_client(container)
        return cast(T, sync(files.loop, call, client, name))


class HuggingFaceStorage(HostedStorage):
    """Reads repositories on the Hugging Face Hub.

    Each `stat` or `walk` asks which commit a branch or tag is at. Everything else is asked only
    once of that commit, which cannot change. So polling a branch costs one call against the Hub's
    rate limit, and polling a commit costs none.
    """

    service = "the Hugging Face Hub"
    access_advice = "set HF_TOKEN to a token that may read it, and accept any terms on its page"
    _PATH = re.compile(
        r"(?:(?P<kind>model|dataset|space)s/)?(?P<name>[^/@]+/[^/@]+)"
        r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?P<inside>/.*)?",
        re.DOTALL,
    )

    def __init__(self) -> None:
        import huggingface_hub  # an optional library
        from huggingface_hub import constants, errors

        super().__init__()
        constants.HF_HUB_DISABLE_TELEMETRY = True  # Its variable is read only on import.
        self._hub, self._errors = huggingface_hub, errors
        # By repository and revision: the last commit seen, as a path, and a file system that
        # caches what is in it. Threads only replace whole values.
        self._commits: dict[str, tuple[str, Any]] = {}

    def origin(self) -> str:
        return urls.shown(self._hub.constants.ENDPOINT)

    def _stat(self, path: str) -> Entry | None:
        files, root, inside = self._resolve(path, refresh=True)
        info = files.info(root + inside)
        return self._entry(path, info) if info["type"] == "file" else None

    def _list(self, path: str) -> list[Entry]:
        files, root, inside = self._resolve(path, refresh=True)
        top, found = path.removesuffix(inside), files.find(root + inside, detail=True)
        return [self._entry(top + name.removeprefix(root), info) for name, info in found.items()]

    def _read(self, path: str, tag: str, start: int, stop: int) -> bytes | None:
        for refresh in (False, True):  # Another process may have listed it, at a later commit.
            files, root, inside = self._resolve(path, refresh=refresh)
            with suppress(FileNotFoundError):
                if files.info(root + inside).get("blob_id") == tag:
                    with files.open(root + inside, cache_type="none") as file:
                        file.seek(start)
                        return bytes(file.read(stop - start))
        return None

    def _entry(self, path: str, info: dict[str, Any]) -> Entry:
        return Entry(path, f"hf://{path}", info["size"], info["blob_id"])

    def _resolve(self, path: str, *, refresh: bool) -> tuple[Any, str, str]:
        """Return a file system, the path of the commit, and the path inside the repository."""
        if not (match := self._PATH.fullmatch(path)):
            raise NotInStorage(f"hf://{path} names no repository; write hf://owner/repository/path")
        inside = match["inside"] or ""
        top = path.removesuffix(inside)
        root, files = self._commits.get(top, ("", None))
        can_move = not re.fullmatch(r"[0-9a-fA-F]{40}", match["revision"] or "")
        if not root or (refresh and can_move):
            newest = self._commit(top, match["kind"] or "model", match["name"], match["revision"])
            if newest != root:
                root, files = newest, self._hub.HfFileSystem(skip_instance_cache=True)
                self._commits[top] = root, files
        return files, root, inside

    def _commit(self, top: str, kind: str, name: str, revision: str | None) -> str:
        """Ask the Hub which commit a revision is at, and return the path of that commit."""
        try:
            info = self._hub.HfApi().repo_info(
                name, revision=revision and unquote(revision), repo_type=kind, timeout=20
            )
        except self._errors.GatedRepoError:
            raise AccessDenied(f"hf://{top} is gated; {self.access_advice}") from None
        except self._errors.RevisionNotFoundError:
            raise NotInStorage(f"hf://{top}: there is no such branch, tag or commit") from None
        except self._errors.RepositoryNotFoundError:
            raise NotInStorage(
                f"hf://{top}: there is no such repository, or it is private; "
                "check its name, or set HF_TOKEN"
            ) from None
        return f"{name}@{info.sha}" if kind == "model" else f"{kind}s/{name}@{info.sha}"
