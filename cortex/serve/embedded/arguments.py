"""The options of an API that no command line has started."""

import os

from cortex.config.options import RunOptions, cache_folder, state_folder, statsd_address
from cortex.lib.errors import SpecError

Place = str | os.PathLike[str]

_YES = ("1", "true", "t", "yes", "y", "on")


def options_for(
    target: Place | None, api: str | None, allow_pickle: bool, *, is_server: bool
) -> RunOptions:
    """What is not given comes from the variables that `cortex serve` reads. Raises SpecError."""
    environ = dict(os.environ)
    try:
        host, port = statsd_address(environ.get("CORTEX_STATSD"))
    except ValueError as error:
        raise SpecError(f"CORTEX_STATSD: {error}") from None
    return RunOptions(
        target=os.fspath(target or environ.get("CORTEX_API_SPEC") or "."),
        api=api or environ.get("CORTEX_API_NAME") or None,
        cache_dir=cache_folder(environ.get("CORTEX_CACHE_DIR")),
        project_dir=None,
        model_dir=None,
        install=False,
        allow_pickle=allow_pickle or environ.get("CORTEX_ALLOW_PICKLE", "").strip().lower() in _YES,
        owns_tf_serving=is_server,
        variables=environ,
        statsd_host=host,
        statsd_port=port,
        state_dir=state_folder(environ.get("CORTEX_STATE_DIR")),
        json_log=False,
        log_config=None,
        keeps_stdout=False,
    )
