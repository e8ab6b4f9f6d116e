"""Detects the file changes that `--reload` acts on, and lists what a reload cannot change."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from time import monotonic

from msgspec.structs import asdict

from cortex.config.server import ServerSpec
from cortex.lib.client.layout import is_model_by_content, model_suffixes
from cortex.lib.errors import SpecError
from cortex.lib.storage import urls
from cortex.models.discovery import search_options

_MAX_FILES = 10_000
_POLL_SECONDS = 0.25
# Not every file is watched, as a predictor may write logs and results beside itself.
_SUFFIXES = (
    *(".py", ".yaml", ".yml", ".env", ".proto", ".config"),
    *model_suffixes(pickles=False),
    *("requirements.txt", "settings.json", "config.json"),
)
_SKIPPED_FOLDERS = ("__pycache__", "node_modules")


class FileWatcher:
    """Polls the APIs' local code, specs and models. Raises SpecError if there are none."""

    def __init__(self, server: ServerSpec, targets: Sequence[str | Path | None]) -> None:
        places: list[object] = list(targets)
        for code, models in ((x.predictor.code, x.predictor.models) for x in server.apis):
            places += [code and code.project, models and models.folder]
            places += [model.path for model in models.named] if models else []
        local = (str(x) for x in places if x and not urls.is_remote(str(x)))
        self._roots = sorted({os.path.abspath(place) for place in local if os.path.exists(place)})
        if not self._roots:
            raise SpecError("--reload watches local files, and this API has none")
        # A PythonPredictor may be writing boosters of its own.
        self._has_boosters = any(search_options(spec).for_runtime for spec in server.apis)
        self._reported = self._latest = self._scan()
        self._next_scan = 0.0

    def poll(self) -> str | None:
        """Return a file that has changed, once two scans agree: saving may take several writes."""
        if monotonic() < self._next_scan:
            return None
        previous, self._latest = self._latest, self._scan()
        self._next_scan = monotonic() + _POLL_SECONDS
        if self._latest != previous or self._latest == self._reported:
            return None
        changed = self._latest.items() ^ self._reported.items()
        self._reported = self._latest
        return min(changed)[0]

    def _scan(self) -> dict[str, tuple[int, int]]:
        """Return each watched file's modification time and size."""
        found = {}
        paths = (x for root in self._roots for x in _watched_files(root, self._has_boosters))
        for path in islice(paths, _MAX_FILES):
            with suppress(OSError):
                status = os.stat(path)
                found[path] = status.st_mtime_ns, status.st_size
        return found


def _watched_files(root: str, has_boosters: bool) -> Iterator[str]:
    if not os.path.isdir(root):
        yield root
    for folder, inner, names in islice(os.walk(root), _MAX_FILES):
        if "pyvenv.cfg" in names and folder != root:
            inner.clear()
            continue
        inner[:] = [name for name in inner if name[0] != "." and name not in _SKIPPED_FOLDERS]
        for path in (os.path.join(folder, name) for name in names):
            if path.lower().endswith(_SUFFIXES) or (
                has_boosters and is_model_by_content(Path(path))
            ):
                yield path


def fixed_settings(server: ServerSpec) -> dict[str, object]:
    """Return the settings that the supervisor reads only once, by the names that users know."""
    spec, listeners = server.shared, server.shared.listeners
    settings: dict[str, object] = {
        "networking.local_port": spec.port,
        "the host": listeners.host,
        "the gRPC port": listeners.grpc,
        "the FlatBuffers port": listeners.flatbuffers,
        "the metrics port": (listeners.metrics, listeners.metrics_path),
        "predictor.protobuf_path": bool(spec.predictor.code and spec.predictor.code.protobuf_path),
        "predictor.processes_per_replica": spec.predictor.workers,
        "predictor.log_level, for the supervisor's own lines": spec.log_level,
        "limits.drain_delay": spec.limits.drain_delay,
        "limits.shutdown_grace": spec.limits.shutdown_grace,
    }
    if len(server.names) == 1:
        settings["name"] = spec.name
    for spec in server.served:
        jobs, whose = asdict(spec.jobs), f" of {spec.name}" if len(server.names) > 1 else ""
        own = {
            "kind": spec.kind,
            "tracker.max_classes": spec.max_classes,
            "async": jobs.pop("takes_requests"),
            "queue": jobs.pop("queue"),
        }
        own |= {f"jobs.{key}": x for key, x in jobs.items()} if spec.has_queue else {}
        settings |= {key + whose: value for key, value in own.items()}
    return settings
