"""Loads an API in this process, with no port: for `cortex check`, `cortex replay` and `load`."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from cortex.config.options import LoadOptions
from cortex.config.spec import ApiSpec, Choice
from cortex.config.target import load_spec
from cortex.core.project import Project, prepare_process
from cortex.core.startup import LoadWatch
from cortex.lib.errors import ModelError, NotInStorage, SpecError
from cortex.lib.storage import urls
from cortex.lib.storage.base import Entry, Storage
from cortex.lib.storage.cache import DownloadCache
from cortex.lib.storage.stores import Stores
from cortex.lib.wording import quote, suggest
from cortex.models.discovery import file_or_folder
from cortex.serve.rehearsal import rehearse

if TYPE_CHECKING:
    from cortex.core.api import Api
    from cortex.lib.examples import Example, ExampleResult
    from cortex.lib.metrics.recorder import Recorder
    from cortex.tools.replay import ReplayReport

_Parts = tuple[ApiSpec, DownloadCache, "Recorder", int, Project | None, Path | None]
_DISCARD = "127.0.0.1", 9  # for what the predictor sends to statsd


def check_api(options: LoadOptions) -> list[str]:
    """Gives what has passed, a line for each model. Raises StartError."""
    cache = DownloadCache(options.cache_dir, Stores())
    spec = load_spec(options.target, cache, options.variables, options.api)
    if spec.runs_only_in_jobs:
        with _quietly(), _prepared(spec, cache, options) as parts:
            from cortex.core.loading import inspect_api

            inspect_api(*parts)
        return [f"{spec.name} has been imported, and is built only for a job"]
    with _quietly(), loaded(spec, cache, options, is_thorough=True) as api:
        models = _require(api, None)
    lines = [
        f"{quote(model['name'])}: version {', '.join(x['version'] for x in model['versions'])}"
        for model in models
    ]
    return [*lines, f"{spec.name} has passed"]


def replay_file(
    file: str, options: LoadOptions, model: str | None, version: str | None, tolerance: float | None
) -> "ReplayReport":
    """Raises StartError."""
    if problem := urls.problem(file):
        raise SpecError(problem)
    url, cache = urls.resolve(os.getcwd(), file), DownloadCache(options.cache_dir, Stores())
    storage = cache.stores.of(url)
    files = _captures(storage, url)
    spec = load_spec(options.target, cache, options.variables, options.api)
    if spec.runs_only_in_jobs:
        raise SpecError(f"{spec.name} runs jobs, and answers no requests")
    if version and version.strip().lower() != "latest":
        spec = _with_version(spec, model, version.strip().lower())
    with _quietly(), loaded(spec, cache, options, is_gated=False) as api:
        from cortex.tools.replay import replay

        _require(api, model)  # or an older version would answer in its place
        overrules = version is not None and spec.http.query_chooses_model

        def ask(example: "Example") -> "ExampleResult":
            named = dict(example.query).get("model")
            if overrules and model in (None, named or model):
                example = replace(
                    example, query=tuple(x for x in example.query if x[0] != "version")
                )
            return rehearse(api, example)

        return replay(storage, files, ask, tolerance)


def _captures(storage: Storage, url: str) -> list[Entry]:
    """One file, or a folder's in the order of their names."""

    def in_folder(url: str) -> list[Entry]:
        files = [each for each in storage.walk(url) if each.name.lower().endswith(".jsonl")]
        if not files:
            raise NotInStorage(f"there is no .jsonl file at or under {urls.shown(url)}")
        return sorted(files, key=lambda each: each.name)

    return file_or_folder(url, lambda url: [storage.stat(url)], in_folder)


def _quietly() -> AbstractContextManager[object]:
    """What user code prints is no part of the report."""
    return redirect_stdout(sys.stderr)


@contextmanager
def loaded(
    spec: ApiSpec,
    cache: DownloadCache,
    options: LoadOptions,
    *,
    is_gated: bool = True,
    is_thorough: bool = False,
    state_dir: Path | None = None,
) -> Iterator["Api"]:
    """Load an API in this process, with no server, or raise StartError.

    With a `state_dir`, it heeds the verdicts that a server has stored there.
    """
    spec = spec if state_dir else replace(spec, rollout=None)
    watch = LoadWatch(spec.limits.load_timeout)
    with ExitStack() as stack:
        with watch.watching():
            parts = stack.enter_context(_prepared(spec, cache, options))
            from cortex.core.loading import load_api

            *_, project, _ = parts
            watch.project_is_ready(project)
            api = load_api(
                *parts,
                rehearsal=rehearse if is_gated else None,
                state_dir=state_dir,
                is_thorough=is_thorough,
                allow_pickle=options.allow_pickle,
                owns_tf_serving=options.owns_tf_serving,
            )
        yield api


@contextmanager
def _prepared(spec: ApiSpec, cache: DownloadCache, options: LoadOptions) -> Iterator[_Parts]:
    """It leaves no trace: no metrics, classes, captures or verdicts."""
    models = spec.predictor.models and replace(spec.predictor.models, poll_interval=None)
    predictor = replace(spec.predictor, models=models)
    spec = replace(spec, predictor=predictor)
    project, threads = prepare_process(
        spec,
        cache,
        options.project_dir,
        workers=1,
        install=options.install,
        allow_pickle=options.allow_pickle,
    )
    # NumPy sizes its thread pool when it is imported, so all that imports it comes only now.
    from cortex.lib.metrics.client import MetricsClient
    from cortex.lib.metrics.recorder import Recorder
    from cortex.lib.metrics.statsd import Statsd

    recorder = Recorder(spec, Statsd(*_DISCARD, spec.statsd), None, MetricsClient(*_DISCARD))
    try:
        yield spec, cache, recorder, threads, project, options.model_dir
    finally:
        recorder.close()


def _require(api: "Api", only: str | None) -> list[dict[str, Any]]:
    """A server would make do with the versions that work."""
    models: list[dict[str, Any]] = api.supply.status(for_callers=False) if api.supply else []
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


def _with_version(spec: ApiSpec, name: str | None, asked: str) -> ApiSpec:
    """That model has just the one, which is thus its latest."""
    if (models := spec.predictor.models) is None:
        raise SpecError("--version: the API has no model")
    if name is None and not models.lone:
        raise SpecError("--version: the API has several models; name one with --model")
    names = [spec.shown(each.name) for each in models.named]
    if name is not None and not models.folder and name not in names:
        raise SpecError(f"--model: no model named {quote(name)}; {suggest(name, names)}")
    model = models.named[0] if name is None or models.lone else models.of(name)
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
