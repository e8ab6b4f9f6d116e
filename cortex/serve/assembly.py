"""Adds what only a served API has, in a worker or under WSGI: jobs, capture and load metrics."""

from cortex.config.options import RunOptions
from cortex.core.api import Api
from cortex.core.capture import Capture, CaptureFiles
from cortex.lib.log import logger
from cortex.lib.metrics.prometheus import Snapshot, gauge
from cortex.lib.processes import resident_bytes
from cortex.lib.storage.stores import Stores
from cortex.serve.admission import Admission


def add_jobs_and_capture(api: Api, options: RunOptions, stores: Stores) -> None:
    """Give an API the job service and the capture that its spec asks for. Raises StartError."""
    spec = api.spec
    if spec.has_queue:
        from cortex.jobs.service import JobService  # most servers need none of its imports

        api.job_service = service = JobService(spec, options, stores)
        service.check_storage()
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
