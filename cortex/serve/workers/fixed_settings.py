"""The settings that the supervisor reads once, and that a reload therefore cannot change."""

from msgspec.structs import asdict

from cortex.config.spec import ApiSpec


def fixed_settings(spec: ApiSpec) -> dict[str, object]:
    """Return their values, by the names that a user knows them by."""
    jobs, listeners = asdict(spec.jobs), spec.listeners
    settings = {
        "name": spec.name,
        "kind": spec.kind,
        "networking.local_port": spec.port,
        "the host": listeners.host,
        "the gRPC port": listeners.grpc,
        "the FlatBuffers port": listeners.flatbuffers,
        "the metrics port": (listeners.metrics, listeners.metrics_path),
        "predictor.protobuf_path": bool(spec.predictor.code and spec.predictor.code.protobuf_path),
        "predictor.processes_per_replica": spec.predictor.workers,
        "predictor.log_level, for the supervisor's own lines": spec.log_level,
        "limits.drain_delay": spec.limits.drain_delay,
        "limits.shutdown_grace": spec.limits.shutdown_grace,
        "tracker.max_classes": spec.tracker.max_classes if spec.tracker else 100,
        "async": jobs.pop("takes_requests"),
        "queue": jobs.pop("queue"),
    }
    return settings | ({f"jobs.{key}": x for key, x in jobs.items()} if spec.has_queue else {})
