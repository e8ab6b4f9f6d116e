"""What a served API has beyond its predictor: a desk for queued work, and captures."""

from cortex.config.options import RunOptions
from cortex.core.api import Api
from cortex.core.capture import Capture, CaptureFiles
from cortex.lib.log import logger
from cortex.lib.metrics.prometheus import Snapshot, gauge
from cortex.lib.metrics.recorder import Recorder
from cortex.lib.processes import resident_bytes
from cortex.lib.storage.stores import Stores
from cortex.serve.admission import Admission


def add_jobs_and_capture(api: Api, options: RunOptions, stores: Stores) -> None:
    """Raises StartError."""
    spec = api.spec
    if spec.has_queue:
        from cortex.jobs.service import JobService

        api.desk = service = JobService(spec, options, stores)
        service.check_storage()
    if spec.capture:
        segments = CaptureFiles(spec.capture, spec.name, stores.writable(spec.capture.to))
        api.capture = Capture(spec.capture, segments)
        logger.info("capturing %g%% of requests in %s", 100 * spec.capture.share, spec.capture.to)


# One process's figures for Prometheus.


def process_metrics(api: Api, recorder: Recorder, admission: Admission) -> Snapshot:
    requests, running = admission.requests.copy(), len(api.executor.activity)
    waiting = sum(each.route.kind == "call" and not each.has_begun for each in requests)
    in_flight = len(requests) + len(admission.uploads)
    snapshot = recorder.snapshot()
    for part in (api.models, api.capture):
        snapshot |= part.snapshot() if part else {}
    return snapshot | {
        "cortex_requests_in_flight": gauge("Requests admitted and not yet answered.", in_flight),
        "cortex_queue_depth": gauge("Requests received and not yet begun.", waiting),
        "cortex_queued_bytes": gauge("Bodies of the requests in flight.", admission.bytes),
        "cortex_calls_running": gauge("Calls in the predictor or model.", running),
        "cortex_resident_memory_bytes": gauge("Memory of the workers.", resident_bytes()),
    }
