"""Google Cloud Storage, through gcsfs."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gcsfs.core import GCSFileSystem

from cortex.lib.errors import StorageError
from cortex.lib.storage import urls
from cortex.lib.storage.hosted import Blob


class _FileSystem(GCSFileSystem):  # type: ignore[misc]
    # Less its retries, which take half a minute and log a traceback. Our callers retry.
    _request = getattr(GCSFileSystem._request, "__wrapped__", GCSFileSystem._request)


class Gcs:
    name = "Google Cloud Storage"
    access_advice = (
        "set GOOGLE_APPLICATION_CREDENTIALS or run under a service account, "
        "with the role Storage Object Viewer"
    )

    def __init__(self) -> None:
        # It would probe the machine, and report that and the calling framework in each request.
        os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")
        emulator = os.environ.get("STORAGE_EMULATOR_HOST", "")
        self._emulator = "" if emulator == "default" else emulator
        self._lock = threading.Lock()  # guards the making of _connected
        self._connected: Any = None

    def origin(self) -> str:
        universe = os.environ.get("GOOGLE_CLOUD_UNIVERSE_DOMAIN") or "googleapis.com"
        return urls.shown(self._emulator) or f"storage.{universe}"

    def stat(self, path: str) -> Blob | None:
        with self._files() as files:
            info = files.info(path)
        return _blob(info) if info["type"] == "file" else None

    def below(self, path: str) -> list[Blob]:
        with self._files() as files:
            found = files.find(path, detail=True)
        return [_blob(info) for info in found.values() if info["type"] == "file"]

    def read(self, blob: Blob, start: int, stop: int) -> bytes | None:
        with self._files() as files:
            data: bytes = files.cat_file(blob.path, start=start, end=stop)
        # A generation never comes back, so the one seen before and after is the one read.
        after = self.stat(blob.path)
        return data if after and after.tag == blob.tag else None

    @contextmanager
    def _files(self) -> Iterator[Any]:
        with self._lock:
            self._connected = self._connected or self._connect()
        try:
            yield self._connected
        except OSError as error:
            if str(error).startswith("Forbidden"):  # all that gcsfs leaves of a 403
                raise PermissionError from None
            raise

    def _connect(self) -> Any:
        key_file = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
        token: str | None
        if self._emulator:
            token = "anon"  # real credentials are not for an emulator
        elif key_file and not os.path.isfile(key_file):
            raise StorageError(f"GOOGLE_APPLICATION_CREDENTIALS: there is no file {key_file}")
        else:
            # Left to choose, gcsfs passes over a bad key and goes on as nobody.
            token = "google_default" if key_file else None
        return _FileSystem(
            token=token,
            access="read_only",
            session_kwargs={"trust_env": not self._emulator},  # for HTTPS_PROXY
            use_listings_cache=False,
            skip_instance_cache=True,
        )


def _blob(info: dict[str, Any]) -> Blob:
    modified = info["mtime"].timestamp() if "mtime" in info else 0.0
    return Blob(info["name"], info["size"], str(info["generation"]), modified)
