"""Digests a project, so that a refused version gets another try once the project changes."""

import hashlib
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from msgspec import Struct

from cortex.config.predictor_spec import Choice
from cortex.config.spec import ApiSpec, RolloutSpec
from cortex.lib.examples import examples_in
from cortex.lib.storage.cache import digest
from cortex.models.discovery import log_inodes

# A folder that holds one of these is a Python environment, and no part of the project.
PYTHON_ENVIRONMENT = frozenset({"pyvenv.cfg", "conda-meta"})
# Limits on the work of digesting a project.
MAX_FOLDERS = 10_000
MAX_DATA_FILES = 10_000
MAX_DATA_BYTES = 64 * 1024  # a larger data file is identified by its size and time


class ProjectDigest(Struct, frozen=True):
    """Holds digests of a project, to tell whether it has changed since a decision was made."""

    predictor: str  # hashes the file at `predictor.path`; empty for a model with no code
    code: str  # hashes the Python files, the examples and the settings that can change a verdict
    files: str  # hashes all that, the project's other files and its variables
    absent_callers: tuple[str, ...] = ()  # the APIs that call this one, and are not loaded with it


def digest_project(
    spec: ApiSpec, home: Path | None, cache_dir: Path, state_dir: Path
) -> ProjectDigest:
    """Digest the project in `home`, leaving out its models and what the server writes there."""
    predictor, models, entry = spec.predictor, spec.predictor.models, spec.predictor.code
    assert models is not None
    written = cache_dir, state_dir, spec.metadata_root, spec.capture and spec.capture.to
    excluded = [*written, models.folder, *(model.path for model in models.named)]
    paths = list(_project_files(home, {os.path.realpath(x) for x in excluded if x})) if home else []
    sources = [path for path in paths if (entry or spec.callers) and path.suffix == ".py"]
    data = islice((path for path in paths if path.suffix != ".py"), MAX_DATA_FILES)
    examples = examples_in(home) if home else None

    def digests(files: Iterable[Path], max_bytes: float = math.inf) -> list[tuple[str, str]]:
        return [(str(x.relative_to(str(home))), _digest_file(x, max_bytes)) for x in files]

    choices = [(model.name, _choice_text(model.choice), model.file) for model in models.named]
    settings = (
        dict(predictor.config),  # A job has another type of mapping than a server.
        spec.rollout and _rollout_text(spec.rollout),
        models.allow_signature_change,
        _choice_text(models.choice),
        choices,
    )
    code = digest(
        entry and (entry.path, entry.class_name),
        digests([*sources, examples] if examples else sources),
        settings,
    )
    variables = sorted(predictor.env.items())
    # Format 1 digests the default of this key as "refuse".
    missing = "refuse" if predictor.missing_values == "auto" else predictor.missing_values
    return ProjectDigest(
        predictor=_digest_file(home / entry.path) if home and entry else "",
        code=code,
        files=digest(code, digests(data, MAX_DATA_BYTES), variables, missing),
    )


class _Text(str):
    """A text that goes into a digest without quotes.

    Records hold the project's digest, and a change to it lifts every refusal. So the settings in it
    are spelt out here, where renaming a class or a field cannot change them.
    """

    __repr__ = str.__str__


def _choice_text(x: Choice) -> _Text:
    return _Text(f"Choice(newest={x.newest}, listed={x.listed!r}, labels={x.labels!r})")


def _rollout_text(x: RolloutSpec) -> _Text:
    return _Text(
        f"RolloutSpec(mode={x.mode!r}, share={x.share}, min_requests={x.min_requests}, "
        f"min_agreement={x.min_agreement}, max_error_rate={x.max_error_rate}, "
        f"max_latency_ratio={x.max_latency_ratio}, tolerance={x.tolerance}, "
        f"compare={x.compare!r}, automatic={x.automatic})"
    )


def _digest_file(path: Path, max_bytes: float = math.inf) -> str:
    with suppress(OSError):
        if (status := path.stat()).st_size > max_bytes:
            return digest(status.st_size, status.st_mtime_ns)
        return hashlib.sha256(path.read_bytes()).hexdigest()
    return ""


def _project_files(top: Path, excluded: set[str]) -> Iterator[Path]:
    """Yield all files but logs, Python environments, versions and hidden ones other than `.env`."""
    logs = set(log_inodes())
    for folder, inner, names in islice(os.walk(top, followlinks=True), MAX_FOLDERS):
        if folder != str(top) and not PYTHON_ENVIRONMENT.isdisjoint([*names, *inner]):
            inner.clear()
            continue
        inner[:] = [
            name
            for name in sorted(inner)
            if not (name.startswith(".") or name.isdecimal() or name == "__pycache__")
            and os.path.realpath(os.path.join(folder, name)) not in excluded
        ]
        real_folder = os.path.realpath(folder)
        for name in sorted(names):
            is_ignored = (name.startswith(".") and name != ".env") or name.endswith(".log")
            if is_ignored or os.path.join(real_folder, name) in excluded:
                continue
            with suppress(OSError):
                if (path := Path(folder, name)).is_file() and path.stat().st_ino not in logs:
                    yield path
