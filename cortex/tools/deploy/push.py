"""Uploads a shipment under keys that its content gives. No key ever gets another content.

projects/<digest>.zip
models/<digest>/...
files/<sha256>                   the key of one object that has this content
apis/<name>/<digest>/spec.json   written last, so a spec that exists is whole
"""

import os
import sys
import tempfile
import threading
import zipfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from tqdm import tqdm

from cortex.config.options import LoadOptions
from cortex.config.target import locate
from cortex.core.project import export_dotenv
from cortex.lib.errors import NotInStorage, ObjectChanged
from cortex.lib.log import logger
from cortex.lib.storage import urls
from cortex.lib.storage.archive import ALWAYS_ALLOWED
from cortex.lib.storage.base import Entry
from cortex.lib.storage.cache import DownloadCache
from cortex.lib.storage.download import format_size
from cortex.lib.storage.local import LocalStorage, translate_os_errors
from cortex.lib.storage.s3 import S3Storage
from cortex.lib.storage.stores import Stores
from cortex.tools.deploy.apis import read_apis
from cortex.tools.deploy.checking import check_shipment
from cortex.tools.deploy.shipment import Parcel, Shipment, digest_of, gather, is_program
from cortex.tools.deploy.stored_spec import Places, stored_spec

_THREADS = 4
_WORTH_A_NOTE = 64 * 1024  # a smaller file is sent again sooner than looked up

Sent = Callable[[int], None]


def push(options: LoadOptions, root: str, *, checks: bool) -> str:
    """The spec's URL. Raises StartError."""
    cache = DownloadCache(options.cache_dir, Stores())
    target = locate(options.target, cache, options.variables)
    apis = read_apis(target, options.api, options.variables)
    export_dotenv(Path(target.folder, ".env"), os.environ)  # it may have the keys to storage
    shipment = gather(target, apis, cache, with_remote_models=False)
    upload = _Upload(shipment, cache.stores.s3(), root)
    if checks:
        check_shipment(shipment, options)
    return upload.run()


class _Upload:
    """It is made before the check, so that a wrong bucket or spec is told at once."""

    def __init__(self, shipment: Shipment, storage: S3Storage, root: str) -> None:
        self._shipment, self._storage, self._root = shipment, storage, root
        self._project = f"{root}/projects/{shipment.project.digest}.zip"
        places = Places(f"{root}/models", urls.split(self._project)[1], f"{root}/apis")
        self._spec = spec = stored_spec(shipment, places)
        self._url = f"{root}/apis/{shipment.name}/{digest_of(spec.data)}/spec{spec.suffix}"
        self._is_known = self._has(self._url)

    def run(self) -> str:
        for note in self._spec.notes:
            logger.warning("%s", note)
        if self._shipment.has_code:
            self._send_project(self._shipment.project)
        for url, parcel in self._shipment.models.items():
            self._send_model(url, parcel)
        if self._is_known:
            logger.info("the spec is there already")
        else:
            self._storage.write(self._url, self._spec.data)
        return self._url

    def _has(self, url: str) -> bool:
        return any(each.url == url for each in self._storage.starting_with(url))

    def _send_project(self, parcel: Parcel) -> None:
        if self._has(self._project):
            logger.info("the project is there already")
            return
        with translate_os_errors(tempfile.gettempdir()), tempfile.NamedTemporaryFile() as file:
            _pack(parcel, archive := Path(file.name))
            with _progress("the project", len(parcel.files), archive.stat().st_size) as sent:
                self._storage.upload(self._project, archive, sent)

    def _send_model(self, source: str, parcel: Parcel) -> None:
        folder = f"{self._root}/models/{parcel.digest}"
        there = {each.name: each.size for each in self._storage.walk(folder)}
        files = zip(parcel.files, parcel.hashes, strict=True)
        missing = [
            (x, f"{folder}/{x.name}", hash) for x, hash in files if there.get(x.name) != x.size
        ]
        if not missing:
            logger.info("%s is there already", source)
            return
        pool = ThreadPoolExecutor(_THREADS)
        try:
            copied = list(pool.map(lambda each: self._copy(*each), missing))
            new = [each for each, is_done in zip(missing, copied, strict=True) if not is_done]
            if any(copied):
                logger.info("%s: unchanged files copied within S3: %d", source, sum(copied))
            with _progress(source, len(new), sum(entry.size for entry, *_ in new)) as sent:
                list(pool.map(lambda each: self._upload(sent, *each), new))
        finally:
            pool.shutdown(cancel_futures=True)

    def _copy(self, entry: Entry, url: str, sha256: str) -> bool:
        """From an earlier push, unless that has been removed."""
        if entry.size >= _WORTH_A_NOTE and (key := self._storage.fetch(self._note(sha256))):
            earlier = urls.join(self._root, key.decode(errors="replace"))
            with suppress(NotInStorage):
                if self._storage.stat(earlier).size == entry.size:
                    self._storage.copy(earlier, url)
                    return True
        return False

    def _upload(self, sent: Sent, entry: Entry, url: str, sha256: str) -> None:
        def watched(count: int) -> None:
            """Raising here calls the upload off, before its key has any content."""
            if LocalStorage().stat(entry.url).tag != entry.tag:
                raise ObjectChanged(f"{entry.url} has changed during the push; push again")
            sent(count)

        with translate_os_errors(entry.url):
            self._storage.upload(url, Path(entry.url), watched)
        if entry.size >= _WORTH_A_NOTE:
            self._storage.write(self._note(sha256), url.removeprefix(f"{self._root}/").encode())

    def _note(self, sha256: str) -> str:
        return f"{self._root}/files/{sha256}"


def _pack(parcel: Parcel, path: Path) -> None:
    """A large one is not compressed, or a server might take it for a zip bomb."""
    is_large = sum(each.size for each in parcel.files) > ALWAYS_ALLOWED
    with zipfile.ZipFile(path, "w") as archive:
        for entry in parcel.files:
            member = zipfile.ZipInfo(entry.name)
            member.external_attr = (0o100755 if is_program(entry) else 0o100644) << 16
            member.compress_type = zipfile.ZIP_STORED if is_large else zipfile.ZIP_DEFLATED
            member.file_size = entry.size
            with archive.open(member, "w") as file:
                file.writelines(LocalStorage().read(entry, 0, entry.size))


@contextmanager
def _progress(what: str, files: int, size: int) -> Iterator[Sent]:
    if files:
        logger.info("uploading %s (files: %d, %s)", what, files, format_size(size))
    lock, is_hidden = threading.Lock(), not sys.stderr.isatty()
    with tqdm(total=size, unit="B", unit_scale=True, leave=False, disable=is_hidden) as bar:

        def sent(count: int) -> None:
            with lock:
                bar.update(count)

        yield sent
