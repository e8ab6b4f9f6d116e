"""Tests an API without serving it.

`cortex check` runs its examples. `cortex replay` runs captured requests, and compares the replies.
"""

import io
import math
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any, BinaryIO

from msgspec import Struct, field
from msgspec.structs import asdict, replace

from cortex.config.options import LoadOptions
from cortex.config.predictor_spec import Choice
from cortex.config.server import load_server
from cortex.config.spec import ApiSpec
from cortex.core.startup import open_apis
from cortex.lib.errors import ModelError, NotInStorage, ObjectChanged, SpecError
from cortex.lib.examples import MASKED, Example, ExampleResult, differences, each_example
from cortex.lib.log import escape, logger
from cortex.lib.storage import urls
from cortex.lib.storage.cache import DownloadCache
from cortex.lib.storage.download import progress_bar
from cortex.lib.storage.local import translate_os_errors
from cortex.lib.storage.stores import Entry, Storage, file_or_folder
from cortex.lib.wording import quote, suggest

if TYPE_CHECKING:
    from cortex.core.api import Api

MAX_SHOWN = 10  # changed requests in a report, and changed fields
MAX_FIELDS = 1000  # distinct fields whose changes are counted
_PROGRESS_SECONDS = 5.0


def check_apis(options: LoadOptions) -> list[str]:
    """Check the APIs, and return the lines of a report on what has passed. Raises StartError."""
    cache = DownloadCache(options.cache_dir)
    server = load_server(options, cache)
    # Standard output is for the report, so user code prints to standard error.
    with redirect_stdout(sys.stderr), open_apis(server, cache, options, is_thorough=True) as group:
        return [line for api in group.apis.values() for line in _report(api)]


def _report(api: "Api") -> list[str]:
    if api.spec.runs_only_in_jobs:
        return [f"{api.spec.name} has been imported, and is built only for a job"]
    lines = [
        f"{quote(model['name'])}: version {', '.join(x['version'] for x in model['versions'])}"
        for model in _require_all_versions(api, None)
    ]
    return [*lines, f"{api.spec.name} has passed"]


class ReplayReport(Struct):
    """Counts the replies that have changed, and keeps the first few differences."""

    requests: int = 0
    changed: int = 0
    failed: int = 0  # requests that fail now, and had succeeded
    unchecked: int = 0  # requests that have no recorded reply to compare with
    masked: int = 0  # requests in which the capture had masked a field
    largest_difference: float = 0.0
    versions: set[str] = set()
    fields: Counter[str] = field(default_factory=Counter)  # how often each field has changed
    first: list[str] = []  # the first difference in each of the first changed requests

    def add(self, example: Example, result: ExampleResult) -> None:
        """Count one request's result."""
        self.requests += 1
        self.masked += MASKED.encode() in example.body
        if result.version:
            self.versions.add(result.version)
        fields: set[str] = set()
        for difference in differences(example, result):
            if not fields and len(self.first) < MAX_SHOWN:
                self.first.append(f"{example.place}: {difference}")
            fields.add(difference.field(any_index=True))
            if difference.path != ("status",):
                self.largest_difference = max(self.largest_difference, difference.size or 0)
        self.changed += bool(fields)
        self.failed += result.status >= 400 and (example.status or 200) < 400
        self.unchecked += not (fields or example.has_response or example.status)
        self.fields.update(x for x in fields if x in self.fields or len(self.fields) < MAX_FIELDS)

    def as_json(self) -> dict[str, object]:
        """Return the report for `--json`."""
        return asdict(self) | {
            "versions": sorted(self.versions),
            "fields": dict(self.fields.most_common()),
        }

    def as_text(self) -> str:
        """Return the report for a terminal."""
        against = f" against version {', '.join(sorted(self.versions))}" if self.versions else ""
        lines = [f"{self.changed:,} of {self.requests:,} replies changed{against}"]
        notes = (
            (self.failed, "of them now fail"),
            (self.unchecked, "have no reply to compare with"),
            (self.masked, f"were sent with {MASKED} in place of a field"),
        )
        lines += [f"{count:,} {note}" for count, note in notes if count]
        if self.largest_difference:
            lines.append(f"the largest difference between numbers: {self.largest_difference:.6g}")
        if self.changed:
            commonest = self.fields.most_common(MAX_SHOWN)
            lines += ["", "changed in", *(f"{count:>8,}  {name}" for name, count in commonest)]
            lines += ["", "the first", *(f"  {line}" for line in self.first)]
        return "\n".join(map(escape, lines))


def replay_file(
    file: str, options: LoadOptions, model: str | None, version: str | None, tolerance: float | None
) -> ReplayReport:
    """Replay a capture, or a folder of them, against a version of an API. Raises StartError."""
    if problem := urls.problem(file):
        raise SpecError(problem)
    url, cache = urls.resolve(os.getcwd(), file), DownloadCache(options.cache_dir)
    storage = cache.stores.of(url)
    files = _list_captures(storage, url)
    server = load_server(options, cache, needs_one=True)
    (spec,) = server.served
    if spec.runs_only_in_jobs:
        raise SpecError(f"{spec.name} runs jobs, and answers no requests")
    if version and version.strip().lower() != "latest":
        changed = _with_version(spec, model, version.strip().lower())
        server = server.changed(lambda each: changed if each is spec else each)
    overrides_version = version is not None and spec.http.query_chooses_model
    report = ReplayReport()
    # Standard output is for the report, so user code prints to standard error.
    with redirect_stdout(sys.stderr), open_apis(server, cache, options, is_gated=False) as group:
        from cortex.core.dry_run import dry_run  # imports NumPy, so it comes after `open_apis`

        (api,) = group.served
        _require_all_versions(api, model)  # or an older version would answer in its place
        for example in _read_with_progress(storage, files):
            if tolerance is not None:
                example = replace(example, tolerance=tolerance)
            if overrides_version and model in (None, dict(example.query).get("model") or model):
                query = tuple(pair for pair in example.query if pair[0] != "version")
                example = replace(example, query=query)
            report.add(example, dry_run(api, example))
    return report


def _require_all_versions(api: "Api", only: str | None) -> list[dict[str, Any]]:
    """Return the status of every model, or of `only` one. Raise if any version has failed.

    This is stricter than a server, which serves the versions that work.
    """
    models: list[dict[str, Any]] = api.models.status(for_callers=False)
    if only is not None:
        names = [model["name"] for model in models]
        if not (models := [model for model in models if model["name"] == only]):
            raise SpecError(f"--model: no model named {quote(only)}; {suggest(only, names)}")
    failures = [
        f"version {version['version']} of {quote(model['name'])}: {version['error']}"
        for model in models
        for version in reversed(model["versions"])
        if version["error"]
    ]
    if failures:
        raise ModelError("\n".join(failures))
    return models


def _list_captures(storage: Storage, url: str) -> list[Entry]:
    """List the one file at a URL, or a folder's files in the order of their names."""

    def in_folder(url: str) -> list[Entry]:
        files = [each for each in storage.walk(url) if each.name.lower().endswith(".jsonl")]
        if not files:
            raise NotInStorage(f"there is no .jsonl file at or under {urls.shown(url)}")
        return sorted(files, key=lambda each: each.name)

    return file_or_folder(url, lambda url: [storage.stat(url)], in_folder)


def _with_version(spec: ApiSpec, name: str | None, asked: str) -> ApiSpec:
    """Return a spec in which a model has only the asked version, under all of its labels."""
    if (models := spec.predictor.models) is None:
        raise SpecError("--version: the API has no model")
    if name is None and not models.is_single:
        raise SpecError("--version: the API has several models; name one with --model")
    names = [spec.public_name(each.name) for each in models.named]
    if name is not None and not models.folder and name not in names:
        raise SpecError(f"--model: no model named {quote(name)}; {suggest(name, names)}")
    model = models.named[0] if name is None or models.is_single else models.of(name)
    if model.path is None:
        raise SpecError("--version: TF Serving chooses this model's version; give it a path")
    labels = dict(model.choice.labels)
    number = labels.get(asked, asked)
    if not (number.isascii() and number.isdecimal() and len(number) < 20):
        raise SpecError(f"--version: expected a number or a label, got {quote(asked)}")
    number = str(int(number))
    model = replace(model, choice=Choice(None, (number,), tuple((x, number) for x in labels)))
    named = (*(each for each in models.named if each.name != model.name), model)
    return replace(spec, predictor=replace(spec.predictor, models=replace(models, named=named)))


def _read_with_progress(storage: Storage, files: Sequence[Entry]) -> Iterator[Example]:
    """Yield the files' examples in order, with a progress bar on a terminal or else log lines."""
    total = sum(each.size for each in files)
    count = in_earlier_files = shown = 0
    log_at = math.inf if sys.stderr.isatty() else monotonic() + _PROGRESS_SECONDS
    with progress_bar(total) as advance:
        for entry in files:
            folder = None if urls.is_remote(entry.url) else Path(entry.url).parent
            with _open_capture(storage, entry.url) as file:
                for example in each_example(file, entry.name, folder):
                    yield example
                    count += 1
                    position = min(in_earlier_files + file.tell(), total)
                    advance(position - shown)
                    shown = position
                    if monotonic() >= log_at:
                        log_at = monotonic() + _PROGRESS_SECONDS
                        logger.info("replayed %d (%d%%)", count, 100 * position // total)
            in_earlier_files += entry.size
    if not count:
        raise SpecError(f"{files[0].url} holds no requests")
    logger.info("replayed %d (100%%)", count)


@contextmanager
def _open_capture(storage: Storage, url: str) -> Iterator[BinaryIO]:
    """Open a capture. It reads as empty if a server has removed it meanwhile."""
    is_remote = urls.is_remote(url)
    with translate_os_errors(url), tempfile.TemporaryFile() as copy:
        try:
            if is_remote:
                _fetch(storage, url, copy)
            file: BinaryIO = copy if is_remote else open(url, "rb")  # noqa: SIM115
        except (NotInStorage, FileNotFoundError):
            logger.warning("%s has gone, and is left out", url)
            file = io.BytesIO()
        with file:
            yield file


def _fetch(storage: Storage, url: str, copy: BinaryIO, tries: int = 3) -> None:
    """Copy a remote file, and start again if a server adds to it meanwhile."""
    try:
        entry = storage.stat(url)
        copy.writelines(storage.read(entry, 0, entry.size))
    except ObjectChanged:
        if tries == 1:
            raise
        copy.truncate(copy.seek(0))
        _fetch(storage, url, copy, tries - 1)
    copy.seek(0)
