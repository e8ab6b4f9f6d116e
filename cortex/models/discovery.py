"""Finds the revisions that an API's paths hold in storage, and polls for changes to them."""

import os
import re
import stat
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import monotonic, sleep

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cortex.config.predictor_spec import ModelSpec, ModelsSpec
from cortex.config.spec import ApiSpec
from cortex.lib.client.files import ModelFiles, external_files, reader_of
from cortex.lib.client.huggingface.repository import Repository, is_repository
from cortex.lib.client.layout import find_versions, is_model_by_content, numbered_folders
from cortex.lib.client.runtimes import RUNTIMES
from cortex.lib.errors import ModelError, NotInStorage, StartError, StorageError, StorageUnavailable
from cortex.lib.examples import EXAMPLES
from cortex.lib.log import logger
from cortex.lib.storage import urls
from cortex.lib.storage.archive import is_archive
from cortex.lib.storage.cache import Artifact, CachedCopy, DownloadCache, digest
from cortex.lib.storage.local import LocalStorage, ctimes_of, translate_os_errors
from cortex.lib.storage.stores import Entry, file_or_folder, list_folder
from cortex.models.policy import Revisions
from cortex.models.version import Revision

Listing = dict[str, Revisions]  # by model

FORMAT_VERSION = 1
_CONFIRM_SECONDS = 2.0  # the longest wait for the second listing, which shows if an upload is over
_CLOSE_SECONDS = 1.0
# Hidden files, bytecode and logs. Each write to one would otherwise make a new revision.
_IGNORED = re.compile(r"(?s)(.*?/)??(\.[^/]*|__pycache__(?=/)|[^/]*\.log$)")
_PYTHON_ENVIRONMENT = "pyvenv.cfg"
_MISPLACED_EXAMPLES = re.compile(r"(?i)examples\.jsonl|([0-9]+/)?(examples\.json|example\.jsonl)")


class SearchOptions(Struct, frozen=True):
    """Says what counts as a model's files."""

    for_runtime: bool  # a runtime loads the models, so their files have names that it knows
    has_code: bool = False  # user code may read the files beside a model that is one file
    may_be_huggingface: bool = False  # then only the files that such a model needs count
    is_lazy: bool = False  # nothing is to stay on disk before its first use
    excluded: tuple[str, ...] = ()  # the server's own folders, which may lie inside a model's


class _SavedListing(Struct, frozen=True):
    """Holds the last listing of a remote path, as it is stored in the download cache."""

    format: int
    listing: Listing


class Poller:
    """Lists all of an API's models, on a thread of its own. A listing that fails changes nothing.

    `on_listing(listing, is_complete, is_confirmed)` returns whether to list again soon. A listing
    is complete if it covers all models, so that one it lacks is gone. A confirmed listing is acted
    on at once, with no wait for a second one to agree. `after_poll` ends each poll.
    """

    def __init__(
        self,
        models: ModelsSpec,
        downloads: DownloadCache,
        options: SearchOptions,
        on_listing: Callable[[Listing, bool, bool], bool],
        after_poll: Callable[[], None],
    ) -> None:
        finder = partial(RevisionFinder, downloads=downloads, options=options)
        self._finders: dict[str | None, RevisionFinder] = (  # by model; None for a folder of them
            {None: finder(models.folder, None)}
            if models.folder
            else {each.name: finder(each.path, each) for each in models.named if each.path}
        )
        self.has_started = False
        self.is_polling = bool(models.poll_interval and self._finders)
        self.errors: dict[str | None, str] = {}  # from the last poll, with the same keys
        self.results = {"good": 0, "failed": 0}
        self.seconds = 0.0  # how long the last poll took
        self.succeeded_at = monotonic()
        self._interval = models.poll_interval or 0.0
        self._downloads = downloads
        self._on_listing = on_listing
        self._after_poll = after_poll
        self._lock = threading.Lock()  # guards the finders
        self._wake = threading.Event()
        self._is_closed = False

    def start(self) -> None:
        """Make the first listing, and then start polling. Raises StartError."""
        with self._lock:
            found = {name: finder.find_or_recall() for name, finder in self._finders.items()}
            for name, listing in found.items():
                self._on_listing(listing, name is None, True)
        self.has_started = True
        if self.is_polling:
            threading.Thread(target=self._run, name="cortex-poll", daemon=True).start()

    def poll(self, *, is_confirmed: bool = False) -> bool:
        """List every model now, and return whether to do so again soon."""
        with self._lock:
            started, soon = monotonic(), False
            errors: dict[str | None, str] = {}
            for name, finder in self._finders.items():
                try:
                    listing = finder.find()
                except Exception as error:  # It may be a storage library's own.
                    errors[name] = str(error) if isinstance(error, StartError) else ascii(error)
                else:
                    soon |= self._on_listing(listing, name is None, is_confirmed)
                    errors.update(finder.problems)
            self._after_poll()
            for name, problem in errors.items():
                if problem != self.errors.get(name) and not self._is_closed:
                    logger.warning("the models stay as they are: %s", problem)
            if not errors:
                if self.errors:
                    logger.info("the models can be listed again")
                self.succeeded_at = started
            self.errors, self.seconds = errors, monotonic() - started
            self.results["failed" if errors else "good"] += 1
            return soon

    def wake(self) -> None:
        """Have the next poll start early."""
        self._wake.set()

    def close(self, *, remove_downloads: bool) -> None:
        """Stop polling. What it has downloaded may stay in the cache for the next start."""
        self._is_closed = True
        self._downloads.close()
        self._wake.set()
        if self._lock.acquire(timeout=_CLOSE_SECONDS):  # A download removes its partial files.
            for finder in self._finders.values() if remove_downloads else ():
                finder.close()
            self._lock.release()

    def _run(self) -> None:
        soon, gap = False, min(self._interval, _CONFIRM_SECONDS)
        while True:
            sleep(gap)  # Two listings are always this far apart, however often it is woken.
            self._wake.wait(0 if soon else self._interval - gap)
            self._wake.clear()
            if self._is_closed:
                return
            soon = self.poll()


class RevisionFinder:
    """Lists the revisions at one path, for one thread at a time.

    The path is a model's file, archive or folder. With no `model`, each folder in it is a model.
    """

    def __init__(
        self, url: str, model: ModelSpec | None, downloads: DownloadCache, options: SearchOptions
    ) -> None:
        self.problems: dict[str, str] = {}  # by model. These are listed as they were before
        self._url = url
        self._name, self._sha256 = (model.name, model.sha256) if model else ("", None)
        self._downloads = downloads
        self._options = options
        self._excluded = tuple(
            f"{x}/" for x in options.excluded if x.startswith(url.rstrip("/") + "/")
        )
        # Once it is known whether a model is a file or a folder, only that is looked for.
        self._list: Callable[[str], Listing] | None = None if model else self._list_models
        self._last: Listing = {}
        self._folders: dict[str, tuple[object, Revisions]] = {}  # each model's files and revisions
        # The file that `_open` read last, with its download and the names that were found.
        self._opened: tuple[Artifact, CachedCopy | None, list[str]] | None = None

    def find(self) -> Listing:
        """Return what the path holds. Raises ModelError, or StorageError even if it is empty."""
        if self._list is None:
            listing = file_or_folder(self._url, self._list_file, self._list_folder)
        else:
            listing = self._list(self._url)
        if listing != self._last and urls.is_remote(self._url):
            with suppress(StorageError, UnicodeError):
                saved = msgspec.json.encode(_SavedListing(FORMAT_VERSION, listing))
                LocalStorage().write_private(str(self._saved_path()), saved)
        self._last = listing
        return listing

    def find_or_recall(self) -> Listing:
        """Return what the path holds, or during an outage the last listing in the cache."""
        try:
            return self.find()
        except StorageUnavailable as error:
            with suppress(OSError, msgspec.DecodeError):
                saved = msgspec.json.decode(self._saved_path().read_bytes(), type=_SavedListing)
                if saved.format == FORMAT_VERSION:
                    logger.warning("using a cached copy, which may be out of date: %s", error)
                    return saved.listing
            raise

    def close(self) -> None:
        """Release the file that was downloaded to be listed, if there is one."""
        if self._opened and self._opened[1]:
            self._opened[1].release()
        self._opened = None

    def _saved_path(self) -> Path:
        return (
            self._downloads.model_folder(self._url)
            / f"{digest(self._name or None, self._sha256)}.json"
        )

    def _list_models(self, url: str) -> Listing:
        """List a folder in which each folder is a model."""
        entries, ignored = self._list_files(url)
        by_model = {
            folder.removesuffix("/"): files
            for folder, files in _by_top_folder(entries).items()
            if folder and not folder.startswith(".") and folder.isprintable()
        }
        if not by_model:
            raise NotInStorage(f"{url} holds no model; put each in a folder of its own")
        self._folders = {name: x for name, x in self._folders.items() if name in by_model}
        listing, linked, self.problems = {}, _by_top_folder(ignored), {}
        for name, files in by_model.items():
            try:
                listing[name] = self._revisions(
                    name, urls.join(url, name), files, linked[f"{name}/"]
                )
            except ModelError as error:
                if not self._last:
                    raise
                self.problems[name] = str(error)
                if name in self._last:
                    listing[name] = self._last[name]
        return listing

    def _list_folder(self, url: str) -> Listing:
        """List a folder that is one model."""
        entries, ignored = self._list_files(url)
        if self._sha256:
            raise ModelError(f"{url} is a folder, and sha256 is for one file or an archive")
        self._list = self._list_folder
        return {self._name: self._revisions(self._name, url, entries, ignored)}

    def _list_files(self, url: str) -> tuple[list[Entry], list[Entry]]:
        """Return a folder's model files and, if it is local, its hidden files and logs."""
        if urls.is_remote(url):
            return list_folder(self._downloads.stores.of(url), url.rstrip("/")), []
        if not os.path.isdir(url):
            raise NotInStorage(f"there is no folder {url}; check the path")
        entries, files, ignored = list_folder(LocalStorage(), url), [], []
        logs = tuple(f"{inode}-" for inode in log_inodes())  # A local tag starts with the inode.
        excluded = self._excluded + tuple(
            each.url.removesuffix(_PYTHON_ENVIRONMENT)
            for each in entries
            if each.name.endswith("/" + _PYTHON_ENVIRONMENT)
        )
        for entry in entries:
            if entry.url.startswith(excluded) or entry.tag.startswith(logs):
                continue
            if not (match := _IGNORED.match(entry.name)):
                files.append(entry)
            elif not match[0].endswith("__pycache__"):
                ignored.append(replace(entry, name=match[0]))  # the file, or its hidden folder
        if not files:
            raise NotInStorage(f"there are no files under {url}; check the path, or upload them")
        return files, ignored

    def _revisions(
        self, model: str, url: str, files: list[Entry], ignored: list[Entry]
    ) -> Revisions:
        """Return the revisions in a model's folder: the same tuple, if nothing has changed."""
        is_local = not urls.is_remote(url)
        ctimes = ctimes_of(files) if is_local else ()
        known_files, known = self._folders.get(model, (None, ()))
        if known_files == (files, ctimes):
            return known
        had_versions = bool(known) and known[0].artifact.url != url.rstrip("/")
        prefixes = self._version_folders(url, [each.name for each in files], had_versions)
        by_prefix, linked = _by_top_folder(files), _by_top_folder(ignored)
        ctime_of = dict(zip((each.url for each in files), ctimes, strict=False))
        revisions = []
        for version, prefix in prefixes.items():
            place = urls.join(url, prefix).rstrip("/")
            artifact = Artifact(self._url, place, tuple(by_prefix[prefix]))
            artifact = self._without_unneeded_files(artifact)
            if is_local:
                times = tuple(ctime_of[entry.url] for entry in artifact.entries)
                links = tuple(sorted({entry.name for entry in linked[prefix]}))
                artifact = replace(artifact, folder=place, ctimes=times, linked=links)
            revisions.append(Revision.of(model, version, artifact))
        self._folders[model] = (files, ctimes), tuple(revisions)
        return self._folders[model][1]

    def _without_unneeded_files(self, artifact: Artifact) -> Artifact:
        """Leave out the weights that a Hugging Face model has in other formats."""
        names = tuple(entry.name for entry in artifact.entries)
        if not (self._options.may_be_huggingface and is_repository(names)):
            return artifact
        files = listed_files(artifact, self._downloads)
        try:
            needed = Repository(files).needed_files()
        except ModelError:  # It is listed all the same, and then fails as any broken version does.
            return artifact
        return replace(artifact, entries=tuple(x for x in artifact.entries if x.name in needed))

    def _version_folders(self, url: str, names: list[str], had_versions: bool) -> dict[str, str]:
        """Return the prefix of each version's files, and warn of files that seem misplaced."""
        find = partial(find_versions, for_runtime=self._options.for_runtime)
        try:
            layouts = find(names)
        except ModelError as error:
            raise ModelError(f"{url}: {error}") from None
        # A stray file beside the versions must not be taken for the model.
        if had_versions and not layouts[0].prefix:
            inside = find([name for name in names if "/" in name])
            if inside[0].prefix:
                logger.warning("%s: after a restart, the files on top would hide its versions", url)
                layouts = inside
        for name in filter(_MISPLACED_EXAMPLES.fullmatch, names):
            if layouts[0].prefix or name.lower() != EXAMPLES:
                path = urls.join(url, name)
                logger.warning("%s is not read: examples go in a version's %s", path, EXAMPLES)
        if not layouts[0].prefix and numbered_folders(names):
            logger.warning(
                "%s: its numbered folders are not taken for versions, "
                "as other files lie beside them",
                url,
            )
        return {each.version: each.prefix for each in layouts}

    def _list_file(self, url: str) -> Listing:
        """List a model that is one file, or an archive."""
        entry = self._downloads.stores.of(url).stat(url)
        entry = replace(entry, name=urls.safe_relative_path(entry.name, urls.shown(url)))
        folder = None if urls.is_remote(url) or is_archive(url) else urls.parent(url)
        artifact = Artifact(self._url, url, (entry,), folder, is_archive(url), self._sha256)
        if folder is not None:
            artifact = replace(artifact, ctimes=ctimes_of([entry]))
        is_unopened = self._options.is_lazy and folder is None and not artifact.is_archive
        names = [] if is_unopened else self._open(artifact)
        self._list = self._list_file
        if artifact.is_archive:
            return {self._name: tuple(self._archived_revisions(artifact, names))}
        if folder is not None:
            artifact = self._with_local_files(artifact, folder, names)
        else:
            weights = self._downloads.stat_siblings(entry, names)
            artifact = replace(artifact, entries=(entry, *weights), is_unopened=is_unopened)
        return {self._name: (Revision.of(self._name, "1", artifact),)}

    def _with_local_files(self, artifact: Artifact, folder: str, weights: list[str]) -> Artifact:
        """Add to a local model file its weights and examples, and links to what lies beside it."""
        (entry,) = artifact.entries
        # A missing file is left for the runtime to report.
        names = [name for name in weights if os.path.exists(urls.join(folder, name))]
        has_examples = os.path.isfile(urls.join(folder, EXAMPLES))
        others: set[str] = set()
        if has_examples or self._options.has_code:
            with translate_os_errors(folder):
                others = set(os.listdir(folder)) - {entry.name, "__pycache__"}
        # Examples that lie beside code, a spec or another model may be meant for that.
        if has_examples and not _has_other_target(Path(folder), entry.name, others):
            names.append(EXAMPLES)
        reads_others = self._options.has_code or EXAMPLES in names  # Examples may name files.
        files = self._downloads.stat_siblings(entry, names)
        return replace(
            artifact,
            entries=(entry, *files),
            ctimes=artifact.ctimes + ctimes_of(files),
            linked=tuple(sorted(others - {*weights, *names})) if reads_others else (),
        )

    def _archived_revisions(self, artifact: Artifact, names: list[str]) -> Iterator[Revision]:
        for layout in find_versions(names, wrapped=True, for_runtime=self._options.for_runtime):
            inside = (x.removeprefix(layout.prefix) for x in names if x.startswith(layout.prefix))
            yield Revision.of(self._name, layout.version, artifact, layout.prefix, tuple(inside))

    def _open(self, artifact: Artifact) -> list[str]:
        """Return the names of an archive's files, or of those in which a model keeps its weights.

        That takes a download, so it is done once for each time that the file changes.
        """
        if self._opened and self._opened[0] == artifact:
            return self._opened[2]
        copy, names = None, []
        try:
            copy = None if artifact.folder else self._downloads.fetch(artifact, external_files)
            folder = copy.folder if copy else Path(str(artifact.folder))
            if artifact.is_archive:
                names = [each.name for each in list_folder(LocalStorage(), str(folder))]
            else:
                with translate_os_errors(folder):
                    names = sorted(external_files(folder / artifact.entries[0].name))
        except ModelError:
            pass  # It is listed all the same, and then fails as any broken version does.
        except BaseException:
            if copy:
                copy.release()
            raise
        self.close()
        self._opened = artifact, copy, names
        if copy and self._options.is_lazy:  # It would not count against `disk_cache_size`.
            copy.release()
        return names


def search_options(spec: ApiSpec) -> SearchOptions:
    """Return what the spec itself shows of its models' files."""
    predictor = spec.predictor
    names_a_file = predictor.models and predictor.models.file
    files_choose_runtime = not (predictor.type or predictor.code or names_a_file)
    return SearchOptions(
        for_runtime=predictor.code is None or predictor.type not in (None, "python"),
        may_be_huggingface=files_choose_runtime or predictor.type == "huggingface",
    )


def listed_files(artifact: Artifact, downloads: DownloadCache) -> ModelFiles:
    """Return the files of a folder in storage, of which the settings can be read."""
    names, shown = tuple(entry.name for entry in artifact.entries), urls.shown(artifact.url)
    read = reader_of(artifact, downloads.stores)
    return ModelFiles(names, Path(os.devnull), shown, shown, read=read)


def log_inodes() -> Iterator[int]:
    """Yield the inodes of the files, if any, to which this process's output is sent."""
    for descriptor in (1, 2):
        with suppress(OSError):
            if stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
                yield status.st_ino


def _has_other_target(folder: Path, model: str, others: set[str]) -> bool:
    """Return whether code, a spec or another model lies beside a model's file."""
    runtimes = [x for x in RUNTIMES.values() if not (x.is_pickle or x.is_found_by_content)]
    for name in others:
        if name.lower().endswith((".py", ".yaml", ".yml")):
            return True
        if any(runtime.has_suffix(name) for runtime in runtimes):
            return True
    # Beside a model of any other kind, a booster may be what that model was made from.
    is_booster = is_model_by_content(folder / model)
    return is_booster and any(is_model_by_content(folder / name) for name in others)


def _by_top_folder(entries: list[Entry]) -> defaultdict[str, list[Entry]]:
    """Group files by their first folder, such as "2/", which their names lose. "" has them all."""
    grouped = defaultdict(list, {"": entries})
    for entry in entries:
        top, _, rest = entry.name.partition("/")
        if rest:
            grouped[f"{top}/"].append(replace(entry, name=rest))
    return grouped
