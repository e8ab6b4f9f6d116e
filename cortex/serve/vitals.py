"""One process's figures for Prometheus."""

from cortex.core.api import Api
from cortex.lib.memory import resident_bytes
from cortex.lib.metrics.prometheus import Snapshot, gauge
from cortex.lib.metrics.recorder import Recorder
from cortex.serve.admission import Admission


def vitals(api: Api, recorder: Recorder, admission: Admission) -> Snapshot:
    requests, running = admission.requests.copy(), len(api.executor.activity)
    waiting = sum(each.route.kind == "call" and not each.has_begun for each in requests)
    in_flight = len(requests) + len(admission.uploads)
    snapshot = recorder.snapshot()
    for part in (api.supply, api.capture):
        snapshot |= part.snapshot() if part else {}
    return snapshot | {
        "cortex_requests_in_flight": gauge("Requests admitted and not yet answered.", in_flight),
        "cortex_queue_depth": gauge("Requests received and not yet begun.", waiting),
        "cortex_queued_bytes": gauge("Bodies of the requests in flight.", admission.bytes),
        "cortex_calls_running": gauge("Calls in the predictor or model.", running),
        "cortex_resident_memory_bytes": gauge("Memory of the workers.", resident_bytes()),
    }
