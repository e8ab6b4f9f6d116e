"""Lists what a reload cannot change."""

from msgspec.structs import asdict

from cortex.config.server import ServerSpec


def fixed_settings(server: ServerSpec) -> dict[str, object]:
    """Return the settings that the supervisor reads only once, by the names that users know."""
    spec, listeners = server.shared, server.shared.listeners
    settings: dict[str, object] = {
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
    }
    if len(server.names) == 1:
        settings["name"] = spec.name
    for spec in server.served:
        jobs, whose = asdict(spec.jobs), f" of {spec.name}" if len(server.names) > 1 else ""
        own = {
            "kind": spec.kind,
            "tracker.max_classes": spec.max_classes,
            "async": jobs.pop("takes_requests"),
            "queue": jobs.pop("queue"),
        }
        own |= {f"jobs.{key}": x for key, x in jobs.items()} if spec.has_queue else {}
        settings |= {key + whose: value for key, value in own.items()}
    return settings
