"""Waitress's options, from the limits and from Cortex's `waitress_` keys."""

from collections.abc import Mapping
from typing import Any

from waitress.adjustments import Adjustments

from cortex.config.spec import ApiSpec
from cortex.lib.errors import SpecError

_ADDRESS_OPTIONS = {"listen", "host", "port", "sockets", "unix_socket"}


def waitress_options(spec: ApiSpec) -> Any:
    """Raises SpecError."""
    limits = spec.limits
    options: dict[str, Any] = {
        "ident": "cortex",
        "connection_limit": limits.max_connections,
        "max_request_header_size": limits.max_header_size,
        "clear_untrusted_proxy_headers": False,  # they are the predictor's to read
    }
    configured = configured_options(spec.predictor.config)
    try:
        adjustments: Any = Adjustments(**options | configured)
    except (ValueError, TypeError) as error:
        raise SpecError(f"predictor.config: a waitress_ key is wrong: {error}") from None
    if "channel_timeout" not in configured:  # Waitress would round it to seconds
        adjustments.channel_timeout = limits.idle_timeout
    return adjustments


def configured_options(config: Mapping[object, object]) -> dict[str, object]:
    """Cortex's `waitress_X` keys. `waitress_threads` has become the number of threads."""
    keys = (key for key in config if isinstance(key, str) and key.startswith("waitress_"))
    options = {key.removeprefix("waitress_"): config[key] for key in keys}
    return {k: v for k, v in options.items() if k not in _ADDRESS_OPTIONS and k != "threads"}
