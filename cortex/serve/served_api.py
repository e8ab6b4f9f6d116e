"""Adds what APIs need only when a worker or a WSGI server serves them: jobs, capture, gauges."""

from cortex.config.options import RunOptions
from cortex.core.capture import Capture, CaptureFiles
from cortex.core.group import ApiGroup
from cortex.lib.log import logger
from cortex.lib.metrics.prometheus import Snapshot, gauge
from cortex.lib.processes import resident_bytes
from cortex.lib.storage.stores import Stores
from cortex.serve.access import API_KEYS
from cortex.serve.admission import Admission
from cortex.serve.dispatch import Dispatcher
from cortex.serve.tracing import Tracing


def prepare_to_serve(
    group: ApiGroup, options: RunOptions, stores: Stores, tracing: Tracing | None
) -> None:
    """Give each API the server's settings, its job service and its capture. Raises StartError."""
    for api in group.apis.values():
        api.tracer = tracing
    for api in group.served:
        spec, capture = api.spec, api.spec.capture
        api.needs_key, api.state_dir = API_KEYS in options.variables, options.state_dir
        if spec.has_queue:
            from cortex.serve.protocols import jobs  # most servers need none of its imports

            own_options = group.server.options_for(spec.name, options)
            api.translators[jobs.__name__] = jobs.JobTranslator(spec, own_options, stores)
        if capture:
            files = CaptureFiles(capture, spec.name, stores.writable(capture.to))
            api.capture = Capture(capture, files)
            logger.info("capturing %g%% of requests in %s", 100 * capture.share, capture.to)


def process_metrics(
    group: ApiGroup, dispatcher: Dispatcher, of_process: Snapshot, *, with_drift: bool
) -> dict[str, Snapshot]:
    """Return this process's metrics by API: requests, models, captures and the current load.

    Each API that takes requests also gets the figures of the whole process, such as `of_process`.
    The rows for drift take time to read, so they come only `with_drift`.
    """
    memory = gauge("Memory of the workers.", resident_bytes())
    snapshots = {"": group.served[0].recorder.registry_snapshot()}
    for name, api in group.apis.items():
        running = gauge("Calls in the predictor or model.", len(api.executor.activity))
        snapshot = api.recorder.snapshot() | {"cortex_calls_running": running}
        for part in (api.models, api.capture, with_drift and api.drift):
            snapshot |= part.snapshot() if part else {}
        if name in dispatcher.by_api:
            admission = dispatcher.by_api[name].admission
            snapshot |= _queue_gauges(admission, api.executor.waiting_steps())
            snapshot |= of_process | {"cortex_resident_memory_bytes": memory}
        snapshots[name] = snapshot
    return snapshots


def _queue_gauges(admission: Admission, waiting_steps: int) -> Snapshot:
    requests = admission.requests.copy()
    waiting = waiting_steps + sum(x.route.kind == "call" and not x.has_begun for x in requests)
    in_flight = len(requests) + len(admission.uploads)
    return {
        "cortex_requests_in_flight": gauge("Requests admitted and not yet answered.", in_flight),
        "cortex_queue_depth": gauge("Requests received and not yet begun.", waiting),
        "cortex_queued_bytes": gauge("Bodies of the requests in flight.", admission.bytes),
    }
