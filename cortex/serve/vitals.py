"""One process's figures for Prometheus."""

from cortex.lib.admission import Admission
from cortex.lib.api import Api
from cortex.lib.memory import resident_bytes
from cortex.lib.metrics.recorder import Recorder
from cortex.lib.metrics.samples import Snapshot, gauge


def vitals(api: Api, recorder: Recorder, admission: Admission) -> Snapshot:
    tickets, running = admission.tickets.copy(), len(api.activity.running())
    in_flight = len(tickets) + len(admission.uploads)
    snapshot = recorder.snapshot()
    for part in (api.supply, api.capture):
        snapshot |= part.snapshot() if part else {}
    return snapshot | {
        "cortex_requests_in_flight": gauge("Requests admitted and not yet answered.", in_flight),
        "cortex_queue_depth": gauge(
            "Requests received and not yet begun.", sum(not each.has_begun for each in tickets)
        ),
        "cortex_queued_bytes": gauge("Bodies of the requests in flight.", admission.bytes),
        "cortex_calls_running": gauge("Calls in the predictor or model.", running),
        "cortex_resident_memory_bytes": gauge("Memory of the workers.", resident_bytes()),
    }
