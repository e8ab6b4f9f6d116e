"""For `--reload`: looks whether a project's code, spec or local models have changed."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from cortex.config.spec import ApiSpec
from cortex.lib.storage import urls

MAX_FILES = 10_000
# Not every file: a predictor may write logs and results beside itself.
_SUFFIXES = (
    *(".py", ".yaml", ".yml", ".env", ".onnx", ".pb", ".xml", ".proto", ".config"),
    *("requirements.txt", "settings.json", "config.json"),
)
_PASSED_OVER = ("__pycache__", "node_modules")

Stamps = dict[str, tuple[int, int]]


class Watcher:
    def __init__(self, target: str, spec: ApiSpec, project_dir: Path | None) -> None:
        code, models = spec.predictor.code, spec.predictor.models
        places = [target, project_dir, code and code.project, models and models.folder]
        places += [model.path for model in models.named] if models else []
        local = (str(x) for x in places if x and not urls.is_remote(str(x)))
        self.roots = sorted({os.path.abspath(place) for place in local if os.path.exists(place)})
        self._acted_on = self._seen = self._stamps()

    def change(self) -> str | None:
        """A file that has changed, once two looks agree: saving may take several writes."""
        before, self._seen = self._seen, self._stamps()
        if self._seen != before or self._seen == self._acted_on:
            return None
        changed = self._seen.items() ^ self._acted_on.items()
        self._acted_on = self._seen
        return min(changed)[0]

    def _stamps(self) -> Stamps:
        stamps = {}
        for path in islice((x for root in self.roots for x in _files(root)), MAX_FILES):
            with suppress(OSError):
                status = os.stat(path)
                stamps[path] = status.st_mtime_ns, status.st_size
        return stamps


def _files(root: str) -> Iterator[str]:
    if not os.path.isdir(root):
        yield root
    for folder, inner, names in islice(os.walk(root), MAX_FILES):
        if "pyvenv.cfg" in names and folder != root:
            inner.clear()
            continue
        inner[:] = [name for name in inner if name[0] != "." and name not in _PASSED_OVER]
        yield from (os.path.join(folder, x) for x in names if x.lower().endswith(_SUFFIXES))
