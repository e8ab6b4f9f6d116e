"""Detects the file changes that `--reload` acts on."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from time import monotonic

from msgspec.structs import astuple
from pathspec import GitIgnoreSpec

from cortex.config.options import ServeOptions
from cortex.config.server import ServerSpec
from cortex.jobs.state.records import OWNER_FILE
from cortex.lib.errors import SpecError, StartError
from cortex.lib.ignore_file import IGNORE_FILE, read_ignore_file
from cortex.lib.log import logger
from cortex.lib.storage import urls
from cortex.models.discovery import log_inodes
from cortex.models.project_digest import PYTHON_ENVIRONMENT

_MAX_FILES = 10_000
_POLL_SECONDS = 0.25
_SKIPPED_FOLDERS = ("__pycache__", "node_modules")
_SKIPPED_SUFFIXES = (".log", ".pyc", "~")
# A folder that holds one of these is a job's output or a Python environment.
_FOLDER_MARKERS = {OWNER_FILE, *PYTHON_ENVIRONMENT}
_SOURCE_SUFFIXES = (".py", ".yaml", ".yml")
_OWN_WRITES = 2  # A file that changes during so many loads is taken for one that loading writes.


class FileWatcher:
    """Polls the APIs' local projects and models. Raises SpecError if there are none."""

    def __init__(self, server: ServerSpec, options: ServeOptions) -> None:
        places: list[object] = [options.target, *options.more_targets, options.project_dir]
        written: list[object] = [options.cache_dir, options.state_dir]
        written += astuple(options.probes)
        for spec in server.apis:
            code, models = spec.predictor.code, spec.predictor.models
            places += [spec.home, code and code.project, models and models.folder]
            places += [model.path for model in models.named] if models else []
            written += [spec.metadata_root, spec.jobs.state, spec.capture and spec.capture.to]
        self._roots = sorted(filter(os.path.exists, _local_paths(places)))
        if not self._roots:
            raise SpecError("--reload watches local files, and this API has none")
        self._written = _local_paths(written)  # by the server itself
        self._reported = self._latest = self._scan()
        self._next_scan = 0.0
        self._was_loading = True
        self._in_this_load: set[str] = set()
        self._loads_that_changed = Counter[str]()

    def poll(self, is_loading: bool) -> str | None:
        """Return a file that has changed, once two scans agree: saving may take several writes."""
        self._was_loading |= is_loading
        if monotonic() < self._next_scan:
            return None
        previous, self._latest = self._latest, self._scan()
        self._next_scan = monotonic() + _POLL_SECONDS
        if self._was_loading:
            self._pass_over_own_writes(
                {path for path, _ in self._latest.items() ^ previous.items()}
            )
        else:
            self._in_this_load.clear()
        self._was_loading = is_loading
        if self._latest != previous or self._latest == self._reported:
            return None
        changed = self._latest.items() ^ self._reported.items()
        self._reported = self._latest
        self._in_this_load.clear()
        return min(changed)[0]

    def _pass_over_own_writes(self, changed: set[str]) -> None:
        """Keep a file that the predictor's constructor writes from starting reloads without end."""
        for path in (each for each in changed if not each.endswith(_SOURCE_SUFFIXES)):
            # A new file goes by its folder, as it may have another name each time.
            place = path if path in self._reported else os.path.dirname(path)
            if place not in self._in_this_load:
                self._in_this_load.add(place)
                self._loads_that_changed[place] += 1
                if self._loads_that_changed[place] == _OWN_WRITES:
                    logger.warning("loading seems to write %s; name it in %s", path, IGNORE_FILE)
            if self._loads_that_changed[place] >= _OWN_WRITES:
                self._reported = {x: seen for x, seen in self._reported.items() if x != path}
                self._reported |= {path: self._latest[path]} if path in self._latest else {}

    def _scan(self) -> dict[str, tuple[int, int]]:
        """Return each watched file's modification time and size."""
        found, logs = {}, set(log_inodes())
        for path in islice((x for root in self._roots for x in self._files(root)), _MAX_FILES):
            with suppress(OSError):
                if (status := os.stat(path)).st_ino not in logs:
                    found[path] = status.st_mtime_ns, status.st_size
        return found

    def _files(self, root: str) -> Iterator[str]:
        if not os.path.isdir(root):
            yield root
            return
        try:
            patterns = read_ignore_file(Path(root))
        except StartError:  # It may be half typed.
            patterns = GitIgnoreSpec.from_lines([])

        def is_watched(folder: str, name: str, end: str = "") -> bool:
            path = os.path.join(folder, name)
            if name[0] == "." or name in _SKIPPED_FOLDERS or name.endswith(_SKIPPED_SUFFIXES):
                return name == ".env"
            return path not in self._written and not patterns.match_file(
                path[len(root) + 1 :] + end
            )

        for folder, inner, names in islice(os.walk(root), _MAX_FILES):
            if folder != root and not _FOLDER_MARKERS.isdisjoint([*names, *inner]):
                inner.clear()
                continue
            inner[:] = [name for name in inner if is_watched(folder, name, "/")]
            yield from (os.path.join(folder, name) for name in names if is_watched(folder, name))


def _local_paths(places: list[object]) -> set[str]:
    return {os.path.abspath(str(x)) for x in places if x and not urls.is_remote(str(x))}
