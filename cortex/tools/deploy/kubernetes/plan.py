"""Decides what an API's pods are to be like, from its spec, its keys and the command line."""

import math

from msgspec import Struct

from cortex.config.resolution import GRACE_VARIABLE
from cortex.config.spec import ApiSpec, SidePort
from cortex.lib.client.runtimes import is_pickle
from cortex.lib.errors import SpecError
from cortex.lib.storage import urls
from cortex.lib.storage.cache import DownloadCache
from cortex.lib.wording import quote
from cortex.models.records import needs_durable_state
from cortex.tools.deploy.apis import WrittenApi, model_sources, runtime_of
from cortex.tools.deploy.cluster_keys import ClusterKeys, key_error, read_cluster_keys
from cortex.tools.deploy.kubernetes.objects import dns_name
from cortex.tools.deploy.kubernetes.options import ClusterOptions

PORT_VARIABLES = {
    "http": "CORTEX_SERVING_PORT",
    "grpc": "CORTEX_GRPC_PORT",
    "flatbuffers": "CORTEX_FLATBUFFERS_PORT",
}
_HTTP_PORT, _GRPC_PORT, _SIDECAR_PORT = 8888, 8500, 9000
_DELAY_SECONDS = 10.0
_ANSWER_SECONDS = 2.0  # after a request's timeout, for its answer and the last metrics
_EXIT_SECONDS = 5


class Drain(Struct, frozen=True):
    """Each counts from SIGTERM."""

    delay: float  # while the Service is taking the pod out
    grace: float

    @property
    def kill_at(self) -> int:
        return math.ceil(self.grace) + _EXIT_SECONDS


class Plan(Struct, frozen=True):
    api: WrittenApi
    keys: ClusterKeys
    options: ClusterOptions
    name: str
    ports: dict[str, int]
    drain: Drain
    sidecar_port: int | None  # of a TF Serving in the pod
    is_pickled: bool
    is_shared: bool  # its queue and its state are where every pod can reach them

    @property
    def spec(self) -> ApiSpec:
        return self.api.spec

    @property
    def is_alone(self) -> bool:
        """Its queue is a file, so it cannot have a second pod."""
        return self.spec.has_queue and not self.is_shared

    @property
    def lanes(self) -> int:
        """The processes in a pod that hold the predictor."""
        return self.spec.predictor.workers


def plan_of(api: WrittenApi, options: ClusterOptions, cache: DownloadCache) -> Plan:
    """Raises StartError."""
    runtime, code = runtime_of(api.spec, cache).name, api.spec.predictor.code
    plan = Plan(
        api=api,
        keys=read_cluster_keys(api),
        options=options,
        name=dns_name(api.spec.name),
        ports=_ports(api.spec, options),
        drain=_drain(api, options),
        sidecar_port=_sidecar_port(api.spec, runtime) if options.has_sidecar else None,
        is_pickled=is_pickle(code.path) if code else runtime == "python",
        is_shared=_is_shared(api, options),
    )
    if plan.is_alone and not options.job and plan.keys.scaling.min_replicas > 1:
        problem = "replicas cannot share a queue that is a file; set queue: {type: sqs}"
        raise key_error(api.selection, "autoscaling.min_replicas", problem)
    has_lasting_place = urls.is_s3(api.spec.metadata_root or "")
    if needs_durable_state(api.spec) and not (has_lasting_place or options.job):
        raise api.selection.error(
            "rollout",
            "with remote models it needs a lasting place for its verdicts, or a new pod would "
            "serve a rejected version; set metadata_root to an s3:// prefix",
        )
    if len({*plan.ports.values(), plan.sidecar_port}) <= len(plan.ports):
        raise SpecError(f"{api.spec.name} would use one port twice; give it another with --env")
    return plan


def _ports(spec: ApiSpec, options: ClusterOptions) -> dict[str, int]:
    code = spec.predictor.code
    usual = {
        "http": SidePort(_HTTP_PORT),
        "grpc": SidePort(_GRPC_PORT) if code and code.protobuf_path else spec.listeners.grpc,
        "flatbuffers": spec.listeners.flatbuffers,
    }
    ports = {name: port.number for name, port in usual.items() if port and port.number}
    for name, variable in PORT_VARIABLES.items():
        if text := options.variables.get(variable):
            if not (text.isdecimal() and len(text) < 6 and 1024 <= int(text) <= 65535):
                raise SpecError(f"{variable}: expected 1024 to 65535, got {quote(text)}")
            ports[name] = int(text)
    return ports


def _drain(api: WrittenApi, options: ClusterOptions) -> Drain:
    """Unless the grace is given, it lets the last request that is taken have all of its time."""
    limits = api.spec.limits
    delay, finishing = limits.drain_delay, limits.shutdown_grace - limits.drain_delay
    is_given = api.selection.entry.limits.shutdown_grace or GRACE_VARIABLE in options.variables
    if limits.timeout and not is_given:
        finishing = max(finishing, limits.timeout + _ANSWER_SECONDS)
    return Drain(delay or _DELAY_SECONDS, (delay or _DELAY_SECONDS) + finishing)


def _sidecar_port(spec: ApiSpec, runtime: str) -> int | None:
    if not model_sources(spec):
        return None
    if server := spec.predictor.tf_serving:
        host, _, port = server.address.rpartition(":")
        return int(port) if host.lower() in ("localhost", "127.0.0.1") else None
    is_wanted = spec.kind == "realtime" and runtime == "tensorflow"
    return _SIDECAR_PORT if is_wanted else None


def _is_shared(api: WrittenApi, options: ClusterOptions) -> bool:
    spec = api.spec
    if spec.jobs.queue.type != "sqs" or not (spec.has_queue or options.job):
        return False
    if not urls.is_s3(spec.jobs.state or spec.metadata_root or ""):
        problem = "pods that share an SQS queue must share their state; give an s3:// prefix"
        raise api.selection.error("jobs.state", problem)
    return True
