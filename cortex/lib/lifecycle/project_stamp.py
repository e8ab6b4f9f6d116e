"""Tells whether a project has changed in a way that could change a verdict on its models."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from cortex.lib.examples.format import examples_in
from cortex.lib.lifecycle.protocol import ProjectStamp
from cortex.lib.spec.api_spec import ApiSpec
from cortex.lib.storage.bundles import content_digest, digest
from cortex.lib.storage.local import LocalStorage

MAX_FOLDERS = 10_000  # that are searched for code
_ENVIRONMENT_MARKS = {"pyvenv.cfg", "conda-meta"}


def stamp_project(spec: ApiSpec, home: Path | None, cache_dir: Path) -> ProjectStamp:
    """Digests the project in `home`. Other files do not count, as a predictor may write them."""
    predictor, models = spec.predictor, spec.predictor.models
    assert models is not None
    sources, examples = [], examples_in(home) if home else None
    if home and predictor.code:
        others = {cache_dir, models.folder, *(model.path for model in models.named)}
        sources = list(_python_files(home, {os.path.realpath(x) for x in others if x}))
    code = digest(
        predictor.code and (predictor.code.path, predictor.code.class_name),
        [(str(path.relative_to(str(home))), _content(path)) for path in sources],
    )
    choices = [(model.name, model.choice, model.file) for model in models.named]
    settings = predictor.config, spec.rollout, models.allow_signature_change, models.choice, choices
    return ProjectStamp(code, digest(code, examples and _content(examples), settings))


def _content(path: Path) -> str:
    return content_digest([LocalStorage().stat(str(path))])


def _python_files(top: Path, left_out: set[str]) -> Iterator[Path]:
    """Yields those outside hidden folders, Python environments and the folders of versions."""
    for folder, inner, names in islice(os.walk(top, followlinks=True), MAX_FOLDERS):
        if folder != str(top) and not _ENVIRONMENT_MARKS.isdisjoint([*names, *inner]):
            inner.clear()
            continue
        inner[:] = [
            name
            for name in sorted(inner)
            if not (name.startswith(".") or name.isdecimal())
            and os.path.realpath(os.path.join(folder, name)) not in left_out
        ]
        paths = (Path(folder, name) for name in sorted(names) if name.endswith(".py"))
        yield from (path for path in paths if path.is_file() and os.access(path, os.R_OK))
