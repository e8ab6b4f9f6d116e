"""The download cache, which keeps copies of specs, projects and model versions on disk.

A copy is a folder that holds `files/` and `in-use`. It is built under a temporary name while a
lock is held, and renamed once it is complete, so processes that start together download once and
a killed download is never used. `locks` says how `in-use` keeps a copy from being removed, and
`expiry` removes those that have long gone unused.

    models/<source>/<url>-<files>/   a copy of one model version, described by its record.json
    downloads/<url>/copy-<id>/       a copy of a spec or a project
    downloads/<url>/current.json     names and describes the newest of those

<source>, <url> and <files> are hashes.

This layout is a stored format. A record that is damaged or has another format costs a download.
"""

import glob
import hashlib
import itertools
import os
import shutil
import threading
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cortex.lib.errors import (
    ModelError,
    NoRoom,
    NotInStorage,
    ObjectChanged,
    StorageError,
    StorageUnavailable,
    TooLargeForSpec,
)
from cortex.lib.log import logger
from cortex.lib.processes import allow_open_files
from cortex.lib.storage import urls
from cortex.lib.storage.archive import unpack
from cortex.lib.storage.download import download, require_space
from cortex.lib.storage.local import (
    LocalStorage,
    ctimes_of,
    link_or_copy,
    sha256_of,
    translate_os_errors,
)
from cortex.lib.storage.locks import IN_USE, locked, mark_in_use, remove_if_unused
from cortex.lib.storage.stores import Entry, Storage, Stores, list_folder
from cortex.lib.wording import format_size

FORMAT_VERSION = 1
_MAX_TRIES = 3  # to fetch a spec or project whose files are replaced while they are being read
_FETCHES_BEFORE_RAISING_FILE_LIMIT = 32
_OPEN_FILES = 200_000

_FileId = tuple[bytes, int, str]  # a file's name, size and tag


class Artifact(Struct, frozen=True):
    """Holds files that are fetched together, exactly as they were listed.

    Listings are saved in the cache as JSON, so the names of the fields are a stored format.
    """

    source: str  # the path in the spec
    url: str  # the files' folder, or the one file or archive
    entries: tuple[Entry, ...]
    folder: str | None = None  # for local files, the folder that their names are relative to
    is_archive: bool = False
    sha256: str | None = None  # the expected hash of the first entry
    is_unopened: bool = False  # a remote file whose external weights are not yet in `entries`
    ctimes: tuple[int, ...] = ()  # for local files, as `cp -p` may leave a file's tag unchanged
    linked: tuple[str, ...] = ()  # other names in `folder`, which the copy gets as symbolic links

    def fingerprint(self) -> str:
        """Return a digest that changes whenever one of the files does."""
        files = [(entry.name, entry.size, entry.tag) for entry in self.entries]
        return digest(files, self.sha256, *self.ctimes)


class _ModelRecord(Struct, frozen=True):
    """Holds the content of record.json."""

    format: int
    entries: list[_FileId]
    sizes: list[tuple[bytes, int]]  # the name and size of each file on disk
    source: bytes = b""  # the path in the spec, if it is local


class _DownloadRecord(Struct, frozen=True):
    """Holds the content of current.json."""

    format: int
    folder: str
    entries: list[Entry]
    sizes: list[tuple[bytes, int]]


R = TypeVar("R", _ModelRecord, _DownloadRecord)


class CachedCopy(Struct):
    """Holds an artifact's copy on disk. No process removes the copy before `release` is called."""

    artifact: Artifact
    path: Path
    lock: int | None  # the descriptor of `in-use`
    is_new: bool = False  # this process made the copy

    @property
    def folder(self) -> Path:
        return _files_folder(self.artifact, self.path)

    def release(self) -> None:
        """Stop using the copy, and remove it unless it is in use elsewhere."""
        lock, self.lock = self.lock, None  # first, or two threads might both close it
        if lock is not None:
            os.close(lock)
            remove_if_unused(self.path)


class DownloadCache:
    """Copies files from storage to below `root`, and fetches again only what has changed.

    Specs and projects come from `fetch_file`, `fetch_folder` and `fetch_archive`. Their copies stay
    until this process ends, and a local path needs none. `used` records which copy each URL got.
    A cache that is given those records as `pins` returns the same copies, even if storage changes.

    Model versions come from `fetch`, and are released while a server runs. Local models are copied
    too, so that overwriting a file does not affect a loaded model.
    """

    def __init__(
        self, root: Path, stores: Stores | None = None, pins: Mapping[str, str] | None = None
    ) -> None:
        self.root = root
        self.stores = stores or Stores()
        self.used: dict[str, str] = {}
        self._pins = pins or {}
        self._closed = threading.Event()
        self._fetches = itertools.count()

    def close(self) -> None:
        """Cancel downloads, now and in future, as they would keep a stopping process alive."""
        self._closed.set()

    def fetch_file(self, url: str, max_size: int | None = None) -> Path:
        """Return a local path that has the file's content."""

        def list_file(storage: Storage, url: str) -> list[Entry]:
            entry = storage.stat(url)
            if max_size is not None and entry.size > max_size:
                raise TooLargeForSpec(f"{url} is {format_size(entry.size)}, too large for a spec")
            return [replace(entry, name=urls.safe_relative_path(entry.name, url))]

        if not urls.is_remote(url):
            return Path(list_file(LocalStorage(), url)[0].url)
        return self._fetch_newest("file", url, list_file) / urls.basename(url)

    def fetch_folder(self, url: str) -> Path:
        """Return a local folder that has the folder's content."""
        if urls.is_remote(url):
            return self._fetch_newest("folder", url.rstrip("/"), list_folder)
        if not os.path.isdir(url):
            raise NotInStorage(f"there is no folder {url}; check the path")
        return Path(url)

    def fetch_archive(self, url: str) -> Path:
        """Return a local folder that has the archive's unpacked content."""
        return self._fetch_newest("archive", url, lambda storage, url: [storage.stat(url)])

    def _fetch_newest(
        self, kind: str, url: str, list_files: Callable[[Storage, str], list[Entry]]
    ) -> Path:
        """Return the folder of a spec's or project's copy: the pinned one, or else the newest."""
        storage = self.stores.of(url)
        key = hashlib.sha256(os.fsencode(f"{kind} {storage.origin()} {url}")).hexdigest()[:32]
        home = self.root / "downloads" / key

        def list_artifact() -> Artifact:
            return Artifact(url, url, tuple(list_files(storage, url)), is_archive=kind == "archive")

        with translate_os_errors(self.root), locked(home / "lock", url):
            name = self._pins.get(key)
            if name is None or not (home / name / "files").is_dir():
                old = _read_record(home / "current.json", _DownloadRecord)
                _remove_others(home, keep=old.folder if old else None)
                name = self._refresh(home, old, list_artifact)
                _remove_others(home, keep=name)
            mark_in_use(home / name)
        self.used[key] = name
        return home / name / "files"

    def _refresh(
        self, home: Path, old: _DownloadRecord | None, list_artifact: Callable[[], Artifact]
    ) -> str:
        """Return the name of an up-to-date copy, or of the old one while storage is unavailable."""
        try:
            for _ in range(_MAX_TRIES - 1):
                with suppress(ObjectChanged):
                    return self._update(home, old, list_artifact())
            return self._update(home, old, list_artifact())
        except StorageUnavailable as error:
            if old is None:
                raise
            logger.warning("using a cached copy, which may be out of date: %s", error)
            return old.folder

    def _update(self, home: Path, old: _DownloadRecord | None, artifact: Artifact) -> str:
        """Make a new copy unless the old one has the same files, and return the copy's name."""
        entries = list(artifact.entries)
        if old and old.entries == entries:
            logger.info("%s is unchanged; using the cached copy", urls.shown(artifact.url))
            return old.folder
        name = f"copy-{uuid.uuid4().hex}"
        earlier = {home / old.folder: _file_ids(old.entries)} if old else {}
        with _staging(home / f"partial-{name}") as partial:
            self._fill(partial, artifact, earlier)
            record = _DownloadRecord(FORMAT_VERSION, name, entries, _sizes(partial))
            partial.rename(home / name)
        LocalStorage().write(str(home / "current.json"), msgspec.json.encode(record))
        return name

    def fetch(
        self, artifact: Artifact, external_files: Callable[[Path], Collection[str]]
    ) -> CachedCopy:
        """Return the copy of a model version, and make it first if there is none.

        `external_files` reads a model's file, and returns the names of the files that it needs
        beside it. Raises StorageError or ModelError.
        """
        if next(self._fetches) == _FETCHES_BEFORE_RAISING_FILE_LIMIT:
            allow_open_files(_OPEN_FILES)  # Each copy in use holds one open.
        path = self._copy_path(artifact)
        with translate_os_errors(self.root):
            if (copy := _open_copy(artifact, path)) is None:
                with locked(path.with_name(f"{digest(artifact.url)}.lock"), artifact.url):
                    copy = _open_copy(artifact, path) or self._build(artifact, path, external_files)
        for name in artifact.linked:
            with suppress(OSError):  # The link exists already.
                (copy.folder / name).parent.mkdir(parents=True, exist_ok=True)
                (copy.folder / name).symlink_to(urls.join(str(artifact.folder), name))
        return copy

    def find(self, artifact: Artifact) -> Path | None:
        """Return the folder of a model version's copy, if there is one, without locking it."""
        path = self._copy_path(artifact)
        is_complete = _read_record(path / "record.json", _ModelRecord)
        return _files_folder(artifact, path) if is_complete else None

    def stat_siblings(self, entry: Entry, names: Collection[str]) -> list[Entry]:
        """Look up in storage the files of these names, which are relative to the entry's folder."""
        safe = {urls.safe_relative_path(name, entry.url) for name in names} - {entry.name}
        storage, folder = self.stores.of(entry.url), urls.parent(entry.url)
        return [replace(storage.stat(urls.join(folder, name)), name=name) for name in sorted(safe)]

    def model_folder(self, source: str) -> Path:
        """Return the cache's folder for the versions of the model at this path or URL."""
        return self.root / "models" / digest(self.stores.of(source).origin(), source)

    def sweep(self, source: str) -> None:
        """Remove a model's copies that nobody uses, and its downloads that were killed."""
        for path in self.model_folder(source).glob("*-*"):
            if not path.name.startswith("partial-"):
                remove_if_unused(path)
                continue
            lock = path.with_name(f"{path.name.removeprefix('partial-')}.lock")
            with suppress(OSError), locked(lock, None):
                shutil.rmtree(path)

    def sweep_orphans(self) -> None:
        """Remove the unused copies of every local model whose path no longer exists."""
        for name in glob.glob("models/*/*/record.json", root_dir=self.root):
            with suppress(OSError, msgspec.DecodeError):
                record = msgspec.json.decode((self.root / name).read_bytes(), type=_ModelRecord)
                if record.source and not os.path.exists(record.source):
                    remove_if_unused((self.root / name).parent)

    def _copy_path(self, artifact: Artifact) -> Path:
        return (
            self.model_folder(artifact.source) / f"{digest(artifact.url)}-{artifact.fingerprint()}"
        )

    def _build(
        self, artifact: Artifact, path: Path, external_files: Callable[[Path], Collection[str]]
    ) -> CachedCopy:
        """Make the copy of a model version at `path`. The caller has the lock for its URL."""
        shutil.rmtree(path, ignore_errors=True)  # a damaged copy
        earlier = {
            copy: record.entries
            for copy in path.parent.glob(f"{digest(artifact.url)}-*")
            if (record := _read_record(copy / "record.json", _ModelRecord))
        }
        with _staging(path.with_name(f"partial-{digest(artifact.url)}")) as partial:
            # A bad archive is a bad model, which is not fetched again until it changes.
            self._fill(partial, artifact, earlier, bad_archive=ModelError)
            if artifact.is_unopened:
                first, files = artifact.entries[0], partial / "files"
                weights = self.stat_siblings(first, external_files(files / first.name))
                self._download(artifact.url, weights, files)
            source = "" if urls.is_remote(artifact.source) else os.path.abspath(artifact.source)
            record = _ModelRecord(
                FORMAT_VERSION, _file_ids(artifact.entries), _sizes(partial), os.fsencode(source)
            )
            (partial / "record.json").write_bytes(msgspec.json.encode(record))
            lock = mark_in_use(partial)
            try:
                partial.rename(path)
            except BaseException:
                os.close(lock)
                raise
        return CachedCopy(artifact, path, lock, is_new=True)

    def _fill(
        self,
        copy: Path,
        artifact: Artifact,
        earlier: Mapping[Path, list[_FileId]],
        bad_archive: type[Exception] = StorageError,
    ) -> None:
        """Put an artifact's files into a new copy. Unchanged ones come from `earlier` copies."""
        first, files = artifact.entries[0], _files_folder(artifact, copy)
        files.mkdir(parents=True)
        if not artifact.is_archive:
            if artifact.folder is not None:
                _copy_local(artifact, files)
            else:
                self._download(artifact.url, _link_unchanged(artifact, earlier, files), files)
            _check_sha256(files / first.name, artifact)
            return
        archive = Path(first.url)
        if urls.is_remote(first.url):
            self._download(first.url, [replace(first, name="archive")], copy)
            archive = copy / "archive"
        _check_sha256(archive, artifact)
        try:
            unpack(archive, files, first.url)
        except NoRoom:
            raise
        except StorageError as error:
            raise bad_archive(str(error)) from None
        (copy / "archive").unlink(missing_ok=True)

    def _download(self, url: str, entries: Sequence[Entry], folder: Path) -> None:
        if entries:
            source = urls.shown(entries[0].url if len(entries) == 1 else url)
            logger.info("downloading %s (%s)", source, format_size(sum(x.size for x in entries)))
            download(self.stores.of(url), entries, folder, source, self._closed.is_set)


def digest(*parts: object) -> str:
    """Return a short hash of some values. Stored names and keys depend on how it is computed."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


def has_changed(artifact: Artifact) -> bool:
    """Return whether an artifact's local files are no longer those that were listed."""
    if artifact.folder is None:
        return False
    return not has_same_tags(artifact) or ctimes_of(artifact.entries) != artifact.ctimes


def has_same_tags(artifact: Artifact) -> bool:
    """Return whether each local file has the inode, size and mtime with which it was listed."""
    try:
        return all(LocalStorage().stat(entry.url).tag == entry.tag for entry in artifact.entries)
    except StorageError:
        return False


def _files_folder(artifact: Artifact, copy: Path) -> Path:
    """Return where a copy's files are. A local folder keeps its name, as user code may read it."""
    return copy / "files" / os.path.basename(artifact.folder or "")


def _copy_local(artifact: Artifact, folder: Path) -> None:
    """Copy an artifact's local files. Raises ObjectChanged if they change after the listing."""
    require_space(folder, sum(entry.size for entry in artifact.entries), artifact.url)
    changed = ObjectChanged(f"{artifact.url} has changed since it was listed")
    if has_changed(artifact):
        raise changed
    for entry in artifact.entries:
        (target := folder / entry.name).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError), open(shutil.copy(entry.url, target), "rb") as file:
            os.utime(target, (entry.modified, entry.modified))
            os.fsync(file.fileno())
    if has_changed(artifact):
        raise changed


def _link_unchanged(
    artifact: Artifact, earlier: Mapping[Path, list[_FileId]], folder: Path
) -> list[Entry]:
    """Hard-link the files that earlier copies have, and return the entries still missing."""
    missing = dict(zip(_file_ids(artifact.entries), artifact.entries, strict=True))
    for copy, file_ids in earlier.items():
        for file_id in missing.keys() & file_ids:
            name = missing[file_id].name
            with suppress(FileNotFoundError):  # Its last user has just removed that copy.
                link_or_copy(copy / "files" / name, folder / name)
                del missing[file_id]
    return list(missing.values())


def _check_sha256(file: Path, artifact: Artifact) -> None:
    if artifact.sha256 is None:
        return
    if (found := sha256_of(LocalStorage().stat(str(file)))) != artifact.sha256.lower():
        raise ModelError(
            f"{urls.shown(artifact.url)} has the SHA-256 {found}, and the spec's sha256 is "
            f"{artifact.sha256}; it is not the file that was meant"
        )


def _file_ids(entries: Iterable[Entry]) -> list[_FileId]:
    return [(os.fsencode(entry.name), entry.size, entry.tag) for entry in entries]


def _sizes(copy: Path) -> list[tuple[bytes, int]]:
    """Return the name and size of each file in a copy, except .pyc files, which may change."""
    files = LocalStorage().walk(str(copy / "files"))
    return [(os.fsencode(file.name), file.size) for file in files if not file.name.endswith(".pyc")]


def _read_record(path: Path, kind: type[R]) -> R | None:
    """Return a copy's record, or None unless all of the copy's files are there in full."""
    with suppress(OSError, msgspec.DecodeError):
        record = msgspec.json.decode(path.read_bytes(), type=kind)
        copy = path.parent / record.folder if isinstance(record, _DownloadRecord) else path.parent
        if record.format == FORMAT_VERSION and all(
            (copy / "files" / os.fsdecode(name)).stat().st_size == size
            for name, size in record.sizes
        ):
            return record
    return None


@contextmanager
def _staging(partial: Path) -> Iterator[Path]:
    """Yield a temporary path at which to build a copy, and remove whatever is left there."""
    shutil.rmtree(partial, ignore_errors=True)
    try:
        yield partial
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _open_copy(artifact: Artifact, path: Path) -> CachedCopy | None:
    """Lock and return a model version's copy, if a complete one exists."""
    try:
        lock = mark_in_use(path, creates=False)
    except FileNotFoundError:
        return None
    with suppress(FileNotFoundError):  # It was removed while this process waited for the lock.
        is_same = os.path.samestat(os.fstat(lock), (path / IN_USE).stat())
        if is_same and _read_record(path / "record.json", _ModelRecord):
            return CachedCopy(artifact, path, lock)
    os.close(lock)
    return None


def _remove_others(home: Path, keep: str | None) -> None:
    """Remove a spec's or project's unused copies and killed downloads, while holding its lock."""
    for copy in home.glob("*-*"):
        if copy.name != keep:
            remove_if_unused(copy)
