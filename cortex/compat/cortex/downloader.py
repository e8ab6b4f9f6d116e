"""Does the work of Cortex's init container: puts projects and models where a server will look."""

import base64
import json
import shutil
import tempfile
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cortex.lib.client.files import SAVED_MODEL
from cortex.lib.client.layout import find_versions
from cortex.lib.errors import SpecError, StorageError, StorageUnavailable
from cortex.lib.log import logger
from cortex.lib.storage import urls
from cortex.lib.storage.archive import unpack
from cortex.lib.storage.download import download
from cortex.lib.storage.local import LocalStorage, translate_os_errors
from cortex.lib.storage.stores import WRONG_KIND_ERRORS, Entry, Storage, Stores, list_folder
from cortex.lib.wording import listing


class Item(Struct, frozen=True, rename={"source": "from"}):
    """Says what to download, where to put it, and what to log."""

    source: str
    to: str
    unzip: bool | None = None
    tf_model_version_rename: str | None = None  # the folder that the SavedModel is to become
    item_name: str | None = None  # for the log
    hide_from_log: bool | None = None
    hide_unzipping_log: bool | None = None


class Downloads(Struct, frozen=True):
    """Holds the argument of `cortex download`."""

    download_args: list[Item] | None
    last_log: str | None = None


def read_downloads(text: str) -> Downloads:
    """Decode the argument, which is JSON in URL-safe base64. Raises SpecError."""
    try:
        encoded = "".join(text.split()).rstrip("=")
        padded = encoded + "=" * (-len(encoded) % 4)
        value = json.loads(base64.b64decode(padded, altchars="-_", validate=True))
        given = {"download_args": value} if isinstance(value, list) else value
        downloads = msgspec.convert(given, Downloads)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise SpecError(
            'expected URL-safe base64 of JSON such as {"download_args": '
            f'[{{"from": "s3://bucket/key", "to": "/mnt/model"}}]}}: {str(error).replace("`", "")}'
        ) from None
    for item in downloads.download_args or ():
        for path in (item.source, item.to, item.tf_model_version_rename or "."):
            if not path or not path.isprintable():
                raise SpecError(f"{urls.shown(path)!a} is not a path")
        if problem := urls.problem(item.source):
            raise SpecError(problem)
    return downloads


def run_downloads(downloads: Downloads, stores: Stores) -> None:
    """Download each item in turn. Raises StorageError."""
    for item in downloads.download_args or ():
        to = Path(item.to).absolute()
        if item.item_name:
            source = "" if item.hide_from_log else f" from {urls.shown(item.source)}"
            logger.info("downloading %s%s", item.item_name, source)
        with translate_os_errors(to):
            to.mkdir(parents=True, exist_ok=True)
            # `to` may be a mount, and a rename is atomic only within one, so work inside it.
            with tempfile.TemporaryDirectory(prefix=".partial-", dir=to) as scratch:
                _download_item(item, stores.of(item.source), to, Path(scratch))
    if downloads.last_log:
        logger.info("%s", downloads.last_log)


def _download_item(item: Item, storage: Storage, to: Path, scratch: Path) -> None:
    """Download and unpack in `scratch`, and then move the result into place."""
    source = urls.shown(item.source)
    folder = scratch / "downloaded"
    folder.mkdir()
    entries = _list_files(storage, item.source)
    download(storage, entries, folder, source)
    if item.unzip:
        if "/" in entries[0].name:
            raise StorageError(f"{source} is a folder, and cannot be unzipped")
        if item.item_name and not item.hide_unzipping_log:
            logger.info("unzipping %s", item.item_name)
        archive, folder = folder / entries[0].name, scratch / "unpacked"
        folder.mkdir()
        unpack(archive, folder, source)
    if item.tf_model_version_rename:
        saved_model = _find_saved_model(folder, source)
        _move_into_place(saved_model, Path(item.tf_model_version_rename), scratch)
    elif item.unzip:  # file by file, so that other files in the same folders stay
        for path in sorted(folder.rglob("*")):
            target = to / path.relative_to(folder)
            if path.is_dir():
                target.mkdir(exist_ok=True)
            else:
                path.replace(target)
    else:
        (child,) = folder.iterdir()
        _move_into_place(child, to / child.name, scratch)


def _list_files(storage: Storage, url: str) -> list[Entry]:
    """List a folder's files below the folder's name, or else the one file at that URL."""
    name = urls.safe_relative_path(urls.basename(url), url)
    if urls.is_web(url):
        return [replace(storage.stat(url), name=name)]
    try:
        return [replace(entry, name=f"{name}/{entry.name}") for entry in list_folder(storage, url)]
    except WRONG_KIND_ERRORS as error:
        if url.endswith("/"):
            raise
        try:
            return [replace(storage.stat(url), name=name)]
        except WRONG_KIND_ERRORS as second:  # after an outage, it may still be a folder
            raise (error if isinstance(error, StorageUnavailable) else second) from None


def _find_saved_model(folder: Path, source: str) -> Path:
    """Return the SavedModel in a folder, however it is nested; of several, the highest-numbered."""
    names = [entry.name for entry in list_folder(LocalStorage(), str(folder))]
    prefix = find_versions(names, wrapped=True, for_runtime=True)[-1].prefix
    if prefix + SAVED_MODEL in names:
        return folder / prefix
    children = list(folder.iterdir())
    if len(children) > 1:
        raise StorageError(
            f"{source}: expected one folder with a {SAVED_MODEL}, got {listing(names)}"
        )
    return children[0]


def _move_into_place(source: Path, target: Path, scratch: Path) -> None:
    """Move a file or a folder to `target`, replacing whatever an earlier run left there."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.is_dir() or (source.is_dir() and target.exists()):
        shutil.move(target, tempfile.mkdtemp(dir=scratch))
    shutil.move(source, target)
