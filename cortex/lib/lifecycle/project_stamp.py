"""Tells whether a project has changed in a way that could change a verdict on its models."""

import hashlib
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from cortex.lib.examples.format import examples_in
from cortex.lib.lifecycle.protocol import ProjectStamp
from cortex.lib.model.source import output_inodes
from cortex.lib.spec.api_spec import ApiSpec
from cortex.lib.storage.bundles import digest

MAX_FOLDERS = 10_000  # that are searched
MAX_DATA_FILES = 10_000  # that count, beside the code
MAX_DATA_BYTES = 64 * 1024  # a larger data file is known by its size and time, and is not read
_ENVIRONMENT_MARKS = {"pyvenv.cfg", "conda-meta"}


def stamp_project(
    spec: ApiSpec, home: Path | None, cache_dir: Path, state_dir: Path
) -> ProjectStamp:
    """Digests the project in `home`, without its models and what the server writes there."""
    predictor, models, entry = spec.predictor, spec.predictor.models, spec.predictor.code
    assert models is not None
    written = cache_dir, state_dir, spec.metadata_root, spec.capture and spec.capture.to
    left_out = [*written, models.folder, *(model.path for model in models.named)]
    paths = list(_own_files(home, {os.path.realpath(x) for x in left_out if x})) if home else []
    sources = [path for path in paths if entry and path.suffix == ".py"]
    data = islice((path for path in paths if path.suffix != ".py"), MAX_DATA_FILES)
    examples = examples_in(home) if home else None

    def contents(files: Iterable[Path], max_bytes: float = math.inf) -> list[tuple[str, str]]:
        return [(str(path.relative_to(str(home))), _content(path, max_bytes)) for path in files]

    choices = [(model.name, model.choice, model.file) for model in models.named]
    config = dict(predictor.config)  # A job has another type of mapping than a server.
    settings = config, spec.rollout, models.allow_signature_change, models.choice, choices
    code = digest(
        entry and (entry.path, entry.class_name),
        contents([*sources, examples] if examples else sources),
        settings,
    )
    variables = sorted(predictor.env.items())
    return ProjectStamp(
        predictor=_content(home / entry.path) if home and entry else "",
        code=code,
        files=digest(code, contents(data, MAX_DATA_BYTES), variables, predictor.missing_values),
    )


def _content(path: Path, max_bytes: float = math.inf) -> str:
    """Digests a file. One that has gone, or cannot be read, gives an empty text."""
    with suppress(OSError):
        if (status := path.stat()).st_size > max_bytes:
            return digest(status.st_size, status.st_mtime_ns)
        return hashlib.sha256(path.read_bytes()).hexdigest()
    return ""


def _own_files(top: Path, left_out: set[str]) -> Iterator[Path]:
    """Yields all but logs, Python environments, versions and what is hidden. `.env` counts."""
    logs = set(output_inodes())
    for folder, inner, names in islice(os.walk(top, followlinks=True), MAX_FOLDERS):
        if folder != str(top) and not _ENVIRONMENT_MARKS.isdisjoint([*names, *inner]):
            inner.clear()
            continue
        inner[:] = [
            name
            for name in sorted(inner)
            if not (name.startswith(".") or name.isdecimal() or name == "__pycache__")
            and os.path.realpath(os.path.join(folder, name)) not in left_out
        ]
        real_folder = os.path.realpath(folder)
        for name in sorted(names):
            is_ignored = (name.startswith(".") and name != ".env") or name.endswith(".log")
            if is_ignored or os.path.join(real_folder, name) in left_out:
                continue
            with suppress(OSError):
                if (path := Path(folder, name)).is_file() and path.stat().st_ino not in logs:
                    yield path
