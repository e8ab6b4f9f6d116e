"""`cortex.create_app`: the Flask app, for a WSGI server that is not ours."""

import atexit
from typing import TYPE_CHECKING

from cortex.config.target import load_spec
from cortex.core.startup import start_api
from cortex.lib.storage.cache import DownloadCache
from cortex.lib.storage.stores import Stores
from cortex.serve.access import ALLOWED_HOSTS, Access
from cortex.serve.embedded.arguments import Place, options_for
from cortex.serve.rehearsal import rehearse

if TYPE_CHECKING:
    import flask


def create_app(
    target: Place | None = None, *, api: str | None = None, allow_pickle: bool = False
) -> "flask.Flask":
    """The WSGI app of what `cortex serve TARGET` would serve. Raises StartError.

    As there, the project becomes the process's working directory.
    """
    options, stores = options_for(target, api, allow_pickle, is_server=True), Stores()
    cache = DownloadCache(options.cache_dir, stores)
    spec = load_spec(options.target, cache, options.variables, options.api)
    hosts = options.variables.get(ALLOWED_HOSTS, "").replace(",", " ").split()
    public, local = (Access(options.variables, on_loopback, hosts) for on_loopback in (False, True))
    served, recorder = start_api(
        spec, cache, options, rehearsal=rehearse, is_hollow=spec.kind != "realtime"
    )
    from cortex.serve.assembly import add_jobs_and_capture
    from cortex.serve.embedded.wsgi import WsgiHost  # only now may NumPy be imported

    add_jobs_and_capture(served, options, stores)
    if served.supply:
        served.supply.follow()
    host = WsgiHost(served, recorder, public, local, options.state_dir)
    atexit.register(host.close)
    return host.app
