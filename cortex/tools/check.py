"""Implements `cortex check`: loads an API, and holds every version of its models to the gate."""

import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any

from cortex.config.options import LoadOptions
from cortex.config.target import load_spec
from cortex.core.startup import open_api
from cortex.lib.errors import ModelError, SpecError
from cortex.lib.storage.cache import DownloadCache
from cortex.lib.wording import quote, suggest

if TYPE_CHECKING:
    from cortex.core.api import Api


def check_api(options: LoadOptions) -> list[str]:
    """Check an API, and return the lines of a report on what has passed. Raises StartError."""
    cache = DownloadCache(options.cache_dir)
    spec = load_spec(options.target, cache, options.variables, options.api)
    # What user code prints is no part of the report.
    with redirect_stdout(sys.stderr), open_api(spec, cache, options, is_thorough=True) as api:
        if spec.runs_only_in_jobs:
            return [f"{spec.name} has been imported, and is built only for a job"]
        models = require_all_versions(api, None)
    lines = [
        f"{quote(model['name'])}: version {', '.join(x['version'] for x in model['versions'])}"
        for model in models
    ]
    return [*lines, f"{spec.name} has passed"]


def require_all_versions(api: "Api", only: str | None) -> list[dict[str, Any]]:
    """Return the status of every model, or of `only` one. Raise if any version has failed.

    A server would make do with the versions that work.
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
