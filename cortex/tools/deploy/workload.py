"""Decides what one API needs in a Kubernetes cluster, from its spec and the command line."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from cortex.config.keys import Size, given_keys
from cortex.config.resolution import GRACE_VARIABLE
from cortex.config.spec import ApiSpec
from cortex.lib.client.layout import is_pickle
from cortex.lib.errors import SpecError
from cortex.lib.storage import urls
from cortex.lib.storage.cache import DownloadCache
from cortex.lib.wording import listing, quote
from cortex.models.records import needs_durable_state
from cortex.tools.deploy.apis import TargetApi, model_sources, runtime_of
from cortex.tools.deploy.cluster_keys import ClusterKeys, Millicores, key_error, read_cluster_keys

PORT_VARIABLES = {
    "http": "CORTEX_SERVING_PORT",
    "grpc": "CORTEX_GRPC_PORT",
    "flatbuffers": "CORTEX_FLATBUFFERS_PORT",
}
_HTTP_PORT, _GRPC_PORT, _SIDECAR_PORT = 8888, 8500, 9000
_DRAIN_DELAY_SECONDS = 10.0
_REPLY_SECONDS = 2.0  # after a request's timeout, for its reply and the last metrics
_LONGEST_NAME = 52  # This leaves room for a suffix in a DNS label's 63 characters.


class JobCommand(Struct, frozen=True):
    """Holds the `cortex job submit` command that a Job runs. The default runs a task."""

    arguments: tuple[str, ...] = ()
    output: str | None = None
    workers: int = 1


class ClusterOptions(Struct, frozen=True):
    """Holds the flags of `cortex manifests`, whose help describes them."""

    image: str
    spec: str | None
    namespace: str | None
    secret: str | None
    service_account: str | None
    variables: Mapping[str, str]
    keda: str | None
    gateway: str | None
    no_sidecar: bool
    job: JobCommand | None


class Workload:
    """Holds the decisions about one API's pods, which also run the APIs that it has `called`.

    Raises StartError if it cannot run in a cluster.
    """

    def __init__(
        self,
        api: TargetApi,
        called: Sequence[TargetApi],
        options: ClusterOptions,
        cache: DownloadCache,
    ) -> None:
        self.selection, self.spec, self.options = api.selection, api.spec, options
        spec, limits = api.spec, api.spec.limits
        runtime = runtime_of(spec, cache).name
        self.keys = _with_compute_of(called, read_cluster_keys(api.selection))
        self._apis = [api, *called]
        self.name = dns_name(spec.name)
        self.processes = spec.predictor.workers  # in each pod, each with a predictor
        self.ports = self._ports()
        self.sidecar_port = None if options.no_sidecar else self._sidecar_port(runtime)
        self._is_pickle = _is_pickle(spec, runtime) or any(
            _is_pickle(each.spec, runtime_of(each.spec, cache).name) for each in called
        )

        # The delay and the grace count from SIGTERM. The delay lets the Service remove the pod.
        # The default grace then lets the last accepted request use all of its timeout.
        self.drain_delay = limits.drain_delay or _DRAIN_DELAY_SECONDS
        finishing = limits.shutdown_grace - limits.drain_delay
        is_given = api.selection.entry.limits.shutdown_grace or GRACE_VARIABLE in options.variables
        if limits.timeout and not is_given:
            finishing = max(finishing, limits.timeout + _REPLY_SECONDS)
        self.shutdown_grace = self.drain_delay + finishing

        is_on_sqs = spec.jobs.queue.type == "sqs"
        self.has_shared_queue = is_on_sqs and bool(spec.has_queue or options.job)
        self.is_single_pod = spec.has_queue and not self.has_shared_queue  # Its queue is a file.
        self._check()

    def warnings(self) -> Iterator[str]:
        """Yield a sentence for each way in which the manifests differ from what the keys ask."""
        scaling, keda = self.keys.scaling, self.options.keda
        given = given_keys(scaling)
        if self.keys.containers.image not in (None, self.options.image):
            yield "--image is used, and not predictor.image"
        if self._is_pickle and "CORTEX_ALLOW_PICKLE" not in self.options.variables:
            yield "it loads a pickle, so its pods need --env CORTEX_ALLOW_PICKLE=true"
        if self.options.job:
            return
        if self.is_single_pod:
            yield "it is one pod with a volume for its queue; to have more, set queue: {type: sqs}"
            return
        keda_keys = [key for key in ("target_replica_concurrency", "window") if key in given]
        if keda_keys and not keda:
            yield f"it scales on CPU; {listing(keda_keys)} would need --keda"
        if keda and "target_cpu_utilization" in given:
            yield 'with --keda, "target_cpu_utilization" is not acted on'
        if unused := [x for x in ("downscale_tolerance", "upscale_tolerance") if x in given]:
            yield f"not acted on, as the cluster has its own tolerance: {listing(unused)}"
        if not scaling.min_replicas and not self.can_scale_to_zero:
            yield "it keeps one replica: only a queue's workers, with --keda, can go down to none"

    @property
    def can_scale_to_zero(self) -> bool:
        # Nothing would hold a realtime request while a pod starts.
        return bool(self.options.keda) and self.spec.kind != "realtime"

    def _ports(self) -> dict[str, int]:
        ports, code, listeners = {"http": _HTTP_PORT}, self.spec.predictor.code, self.spec.listeners
        if code and code.protobuf_path:
            ports["grpc"] = _GRPC_PORT
        for name, port in (("grpc", listeners.grpc), ("flatbuffers", listeners.flatbuffers)):
            if port and port.number:
                ports.setdefault(name, port.number)
        for name, variable in PORT_VARIABLES.items():
            if text := self.options.variables.get(variable):
                if not (text.isdecimal() and len(text) < 6 and 1024 <= int(text) <= 65535):
                    raise SpecError(f"{variable}: expected 1024 to 65535, got {quote(text)}")
                ports[name] = int(text)
        return ports

    def _sidecar_port(self, runtime: str) -> int | None:
        """Return the port of a TF Serving to run in the pod, if the API needs one there."""
        if not model_sources(self.spec):
            return None
        if server := self.spec.predictor.tf_serving:
            host, _, port = server.address.rpartition(":")
            return int(port) if host.lower() in ("localhost", "127.0.0.1") else None
        return _SIDECAR_PORT if self.spec.kind == "realtime" and runtime == "tensorflow" else None

    def _check(self) -> None:
        """Raise SpecError if the keys and flags ask for pods that could not work."""
        spec, is_job = self.spec, self.options.job is not None
        if self.has_shared_queue and not urls.is_s3(spec.jobs.state or spec.metadata_root or ""):
            problem = "pods that share an SQS queue must share their state; give an s3:// prefix"
            raise self.selection.error("jobs.state", problem)
        if self.is_single_pod and not is_job and self.keys.scaling.min_replicas > 1:
            problem = "replicas cannot share a queue that is a file; set queue: {type: sqs}"
            raise key_error(self.selection, "autoscaling.min_replicas", problem)
        for api in () if is_job else self._apis:
            if needs_durable_state(api.spec) and not urls.is_s3(api.spec.metadata_root or ""):
                raise api.selection.error(
                    "rollout",
                    "with remote models it needs a lasting place for its verdicts, or a new pod "
                    "would serve a rejected version; set metadata_root to an s3:// prefix",
                )
        ports = [*self.ports.values(), self.sidecar_port]
        if len(set(ports)) < len(ports):
            raise SpecError(f"{spec.name} would use one port twice; give it another with --env")


def _is_pickle(spec: ApiSpec, runtime: str) -> bool:
    code = spec.predictor.code
    return is_pickle(code.path) if code else runtime == "python"


def _with_compute_of(called: Sequence[TargetApi], keys: ClusterKeys) -> ClusterKeys:
    """Add the CPU and memory of the called APIs to a pod's. They share its devices."""
    computes = [keys.compute, *(read_cluster_keys(api.selection).compute for api in called)]
    memory = sum(each.mem or 0 for each in computes)
    compute = replace(
        keys.compute,
        cpu=Millicores(sum(each.cpu for each in computes)),
        mem=Size(memory) if memory else None,
        gpu=max(each.gpu for each in computes),
        inf=max(each.inf for each in computes),
    )
    return replace(keys, compute=compute)


def dns_name(name: str) -> str:
    """Return an API's name as a Service's name, which has no capitals, dots or underscores."""
    plain = "-".join(re.findall("[a-z0-9]+", name.lower()))
    plain = plain if plain[0].isalpha() else f"api-{plain}"
    if len(plain) <= _LONGEST_NAME:
        return plain
    return f"{plain[: _LONGEST_NAME - 9]}-{short_hash(name)}"


def short_hash(value: object) -> str:
    """Return eight characters that tell a value from others, for the end of a name."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:8]
