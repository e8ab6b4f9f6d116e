"""Lists the versions that a path in the spec holds."""

import os
import re
import stat
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cortex.lib.client.files import external_files
from cortex.lib.client.layout import find_versions, numbered_folders
from cortex.lib.errors import ModelError, NotInStorage, StorageError, StorageUnavailable
from cortex.lib.examples import EXAMPLES
from cortex.lib.log import logger
from cortex.lib.storage import urls
from cortex.lib.storage.archive import is_archive
from cortex.lib.storage.artifact import Artifact, ctimes_of, digest
from cortex.lib.storage.base import WRONG_GUESS, Entry, list_folder
from cortex.lib.storage.cache import CachedCopy, DownloadCache
from cortex.lib.storage.local import LocalStorage, translate_os_errors
from cortex.lib.storage.stores import Stores
from cortex.models.version import Revision, revision_of

T = TypeVar("T")
# By model, the lowest version first.
Listing = dict[str, tuple[Revision, ...]]

FORMAT_VERSION = 1
# Tools write these beside a local model, and each time would make it a new edition.
_BY_PRODUCT = re.compile(r"(?s)(.*?/)??(\.[^/]*|__pycache__(?=/)|[^/]*\.log$)")
_ENVIRONMENT = "pyvenv.cfg"  # marks the folder of a Python environment
_UNREAD = re.compile(r"(?i)examples\.jsonl|([0-9]+/)?(examples\.json|example\.jsonl)")
_NOT_A_MODELS_OWN_FOLDER = (".py", ".yaml", ".yml", ".onnx", ".xml")


class _Kept(Struct, frozen=True):
    format: int
    listing: Listing


class ModelSource:
    """For one thread at a time. With no `model`, each folder in `url` is one."""

    def __init__(
        self,
        model: str | None,
        url: str,
        sha256: str | None,
        tensorflow: bool,
        is_cached: bool,
        stores: Stores,
        bundles: DownloadCache,
        *,
        has_code: bool = False,
        records: str | None = None,
    ) -> None:
        self.url = url
        self.problems: dict[str, str] = {}  # of the last look, by model; these stay as they were
        self._has_code = has_code  # which may read the files beside a lone model file
        # The server's own files are no part of a model whose folder they lie in.
        self._own = tuple(
            f"{x}/" for x in (bundles.root, records) if str(x).startswith(url.rstrip("/") + "/")
        )
        self._model = model
        self._sha256 = sha256
        self._tensorflow = tensorflow  # whether a SavedModel or an IR is what to look for
        self._is_cached = is_cached  # so nothing is to be fetched before its first use
        self._stores = stores
        self._bundles = bundles
        self._list: Callable[[str], Listing] | None = None if model else self._models
        self._last: Listing = {}
        self._folders: dict[str, tuple[object, tuple[Revision, ...]]] = {}  # as last listed
        # A graph or an archive is read for what it names, once for each time that it changes.
        self._opened: tuple[Artifact, CachedCopy | None, list[str]] | None = None

    def look(self) -> Listing:
        """Raises StorageError, also if there is nothing, or ModelError."""
        if self._list is None:
            listing = file_or_folder(self.url, self._file, self._folder)
        else:
            listing = self._list(self.url)
        if listing != self._last and urls.is_remote(self.url):
            with suppress(StorageError, UnicodeError):
                kept = msgspec.json.encode(_Kept(FORMAT_VERSION, listing))
                LocalStorage().write_private(str(self._record()), kept)
        self._last = listing
        return listing

    def look_or_recall(self) -> Listing:
        """For a start during an outage, when the download cache may have all that is needed."""
        try:
            return self.look()
        except StorageUnavailable as error:
            with suppress(OSError, msgspec.DecodeError):
                kept = msgspec.json.decode(self._record().read_bytes(), type=_Kept)
                if kept.format == FORMAT_VERSION:
                    logger.warning("using a cached copy, which may be out of date: %s", error)
                    return kept.listing
            raise

    def close(self) -> None:
        if self._opened and self._opened[1]:
            self._opened[1].release()
        self._opened = None

    def _record(self) -> Path:
        return self._bundles.home(self.url) / f"{digest(self._model, self._sha256)}.json"

    def _models(self, url: str) -> Listing:
        by_model: dict[str, list[Entry]] = {}
        entries, others = self._entries(url)
        for entry in entries:
            name, _, rest = entry.name.partition("/")
            if rest and not name.startswith(".") and name.isprintable():
                by_model.setdefault(name, []).append(replace(entry, name=rest))
        if not by_model:
            raise NotInStorage(f"{url} holds no model; put each in a folder of its own")
        for gone in self._folders.keys() - by_model.keys():
            del self._folders[gone]
        listing, linked, self.problems = {}, _by_top_folder(others), {}
        for name, inside in by_model.items():
            try:
                listing[name] = self._versions(
                    name, urls.join(url, name), inside, linked[f"{name}/"]
                )
            except ModelError as error:
                if not self._last:
                    raise
                self.problems[name] = str(error)
                listing |= {name: self._last[name]} if name in self._last else {}
        return listing

    def _folder(self, url: str) -> Listing:
        assert self._model is not None
        entries, others = self._entries(url)
        if self._sha256:
            raise ModelError(f"{url} is a folder, and sha256 is for one file or an archive")
        self._list = self._folder
        return {self._model: self._versions(self._model, url, entries, others)}

    def _entries(self, url: str) -> tuple[list[Entry], list[str]]:
        """Gives the model files in a folder, and the names of what else a local one holds."""
        if urls.is_remote(url):
            return list_folder(self._stores.of(url), url.rstrip("/")), []
        if not os.path.isdir(url):
            raise NotInStorage(f"there is no folder {url}; check the path")
        logs = tuple(f"{inode}-" for inode in output_inodes())
        entries, kept, others = list_folder(LocalStorage(), url), [], set()
        ours = self._own + tuple(
            x.url.removesuffix(_ENVIRONMENT) for x in entries if x.name.endswith("/" + _ENVIRONMENT)
        )
        for entry in entries:
            if entry.url.startswith(ours) or entry.tag.startswith(logs):
                continue
            if by_product := _BY_PRODUCT.match(entry.name):
                others.add(by_product[0])
            else:
                kept.append(entry)
        if not kept:
            raise NotInStorage(f"there are no files under {url}; check the path, or upload them")
        return kept, sorted(name for name in others if not name.endswith("__pycache__"))

    def _versions(
        self, model: str, url: str, entries: list[Entry], others: list[str]
    ) -> tuple[Revision, ...]:
        is_local = not urls.is_remote(url)
        ctimes = (
            dict(zip((x.url for x in entries), ctimes_of(entries), strict=True)) if is_local else {}
        )
        if (known := self._folders.get(model)) and known[0] == (entries, ctimes):
            return known[1]
        names = [entry.name for entry in entries]
        try:
            layouts = find_versions(names, tensorflow=self._tensorflow)
        except ModelError as error:
            raise ModelError(f"{url}: {error}") from None
        if not layouts[0].prefix and known and known[1][0].bundle.url != url.rstrip("/"):
            # A file that strays in beside the versions must not pass for the model.
            inside = find_versions([x for x in names if "/" in x], tensorflow=self._tensorflow)
            if inside[0].prefix:
                logger.warning("%s: after a restart, the files on top would hide its versions", url)
                layouts = inside
        for name in names:
            if _UNREAD.fullmatch(name) and (layouts[0].prefix or name.lower() != EXAMPLES):
                logger.warning(
                    "%s is not read: examples go in a version's %s", urls.join(url, name), EXAMPLES
                )
        by_prefix = {"": entries}
        if layouts[0].prefix:
            for entry in entries:
                top, slash, rest = entry.name.partition("/")
                by_prefix.setdefault(top + slash, []).append(replace(entry, name=rest))
        elif numbered_folders(names):
            logger.warning(
                "%s: its numbered folders are not taken for versions, "
                "as other files lie beside them",
                url,
            )
        editions, linked = [], _by_top_folder(others)
        for layout in layouts:
            place = urls.join(url, layout.prefix).rstrip("/")
            bundle = Artifact(self.url, place, tuple(by_prefix[layout.prefix]))
            if is_local:
                times = tuple(ctimes[entry.url] for entry in bundle.entries)
                links = tuple(linked[layout.prefix])
                bundle = replace(bundle, folder=place, ctimes=times, linked=links)
            editions.append(revision_of(model, layout.version, bundle))
        self._folders[model] = (entries, ctimes), tuple(editions)
        return tuple(editions)

    def _file(self, url: str) -> Listing:
        assert self._model is not None
        storage = self._stores.of(url)
        entry = storage.stat(url)
        entry = replace(entry, name=urls.confined(entry.name, urls.shown(url)))
        folder = None if urls.is_remote(url) or is_archive(url) else urls.parent(url)
        bundle = Artifact(self.url, url, (entry,), folder, is_archive(url), self._sha256)
        if self._is_cached and folder is None and not bundle.is_archive:
            self._list = self._file
            return {
                self._model: (revision_of(self._model, "1", replace(bundle, is_unopened=True)),)
            }
        if folder is not None:
            bundle = replace(bundle, ctimes=ctimes_of([entry]))
        names = named = self._open(bundle)
        self._list = self._file
        if bundle.is_archive:
            return {self._model: self._unpacked(self._model, bundle, names)}
        if folder is not None:  # the runtime says what is missing
            names = [name for name in names if os.path.exists(urls.join(folder, name))]
            names += [EXAMPLES] if _has_own_examples(folder, entry.name) else []
        beside = self._bundles.beside(entry, names)
        bundle = replace(bundle, entries=(entry, *beside))
        if folder is not None:
            is_needed = self._has_code or EXAMPLES in names  # which may name files
            others = _neighbours(folder, {*named, *names, entry.name}) if is_needed else ()
            bundle = replace(bundle, ctimes=bundle.ctimes + ctimes_of(beside), linked=others)
        return {self._model: (revision_of(self._model, "1", bundle),)}

    def _open(self, bundle: Artifact) -> list[str]:
        """The files in an archive, or those in which a graph keeps its weights."""
        (entry,) = bundle.entries
        if self._opened is None or self._opened[0] != bundle:
            held, names = None, []
            try:
                held = None if bundle.folder else self._bundles.fetch(bundle, external_files)
                folder = held.folder if held else Path(str(bundle.folder))
                if bundle.is_archive:
                    names = [x.name for x in list_folder(LocalStorage(), str(folder))]
                else:
                    with translate_os_errors(folder):
                        names = sorted(external_files(folder / entry.name))
            except ModelError:
                pass  # it is listed all the same, and fails as any broken version does
            except BaseException:
                if held:
                    held.release()
                raise
            self.close()
            self._opened = bundle, held, names
            if held and self._is_cached:  # it would count against no limit
                held.release()
        return self._opened[2]

    def _unpacked(self, model: str, bundle: Artifact, names: Sequence[str]) -> tuple[Revision, ...]:
        editions = []
        for layout in find_versions(names, wrapped=True, tensorflow=self._tensorflow):
            inside = (x.removeprefix(layout.prefix) for x in names if x.startswith(layout.prefix))
            editions.append(revision_of(model, layout.version, bundle, layout.prefix, (*inside,)))
        return tuple(editions)


def file_or_folder(url: str, as_file: Callable[[str], T], as_folder: Callable[[str], T]) -> T:
    """The name says which to try first."""
    if urls.is_web(url):
        return as_file(url)
    named_as_file = "." in url.rpartition("/")[2]
    first, second = (as_file, as_folder) if named_as_file else (as_folder, as_file)
    try:
        return first(url)
    except WRONG_GUESS as error:
        try:
            return second(url)
        except StorageUnavailable:  # so it is not known that there is nothing
            raise
        except WRONG_GUESS:
            raise error from None


def _by_top_folder(names: list[str]) -> defaultdict[str, list[str]]:
    """Groups names by their first folder and its "/", which they lose. All of them are under ""."""
    grouped = defaultdict(list, {"": names})
    for top, slash, rest in (name.partition("/") for name in names):
        if slash:
            grouped[top + slash].append(rest)
    return grouped


def _neighbours(folder: str, own: set[str]) -> tuple[str, ...]:
    """Gives the names in a lone model file's folder that are not the model's."""
    with translate_os_errors(folder):
        return tuple(sorted(set(os.listdir(folder)) - own - {"__pycache__"}))


def output_inodes() -> Iterator[int]:
    """Yields the inodes of the files, if any, to which this process's log is sent."""
    for descriptor in (1, 2):
        with suppress(OSError):
            if stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
                yield status.st_ino


def _has_own_examples(folder: str, model: str) -> bool:
    """Beside code, a spec or another model, they may be meant for that."""
    if not os.path.isfile(urls.join(folder, EXAMPLES)):
        return False
    with translate_os_errors(folder):
        others = (name.lower() for name in os.listdir(folder) if name != model)
        return not any(name.endswith(_NOT_A_MODELS_OWN_FOLDER) for name in others)
