"""Adds what an API needs only when a worker or a WSGI server serves it: jobs, capture, gauges."""

from cortex.config.options import RunOptions
from cortex.core.api import Api
from cortex.core.capture import Capture, CaptureFiles
from cortex.lib.log import logger
from cortex.lib.metrics.prometheus import Snapshot, gauge
from cortex.lib.processes import resident_bytes
from cortex.lib.storage.stores import Stores
from cortex.serve.access import API_KEYS
from cortex.serve.admission import Admission


def prepare_to_serve(api: Api, options: RunOptions, stores: Stores) -> None:
    """Give an API the server's settings, its job service and its capture. Raises StartError."""
    spec = api.spec
    api.needs_key, api.state_dir = API_KEYS in options.variables, options.state_dir
    if spec.has_queue:
        from cortex.serve.protocols import jobs  # most servers need none of its imports

        api.translators[jobs.__name__] = jobs.JobTranslator(spec, options, stores)
    if spec.capture:
        files = CaptureFiles(spec.capture, spec.name, stores.writable(spec.capture.to))
        api.capture = Capture(spec.capture, files)
        logger.info("capturing %g%% of requests in %s", 100 * spec.capture.share, spec.capture.to)


def process_metrics(api: Api, admission: Admission) -> Snapshot:
    """Return this process's metrics: its requests, models, captures and current load."""
    requests, running = admission.requests.copy(), len(api.executor.activity)
    waiting = sum(each.route.kind == "call" and not each.has_begun for each in requests)
    in_flight = len(requests) + len(admission.uploads)
    snapshot = api.recorder.snapshot()
    for part in (api.models, api.capture):
        snapshot |= part.snapshot() if part else {}
    return snapshot | {
        "cortex_requests_in_flight": gauge("Requests admitted and not yet answered.", in_flight),
        "cortex_queue_depth": gauge("Requests received and not yet begun.", waiting),
        "cortex_queued_bytes": gauge("Bodies of the requests in flight.", admission.bytes),
        "cortex_calls_running": gauge("Calls in the predictor or model.", running),
        "cortex_resident_memory_bytes": gauge("Memory of the workers.", resident_bytes()),
    }
