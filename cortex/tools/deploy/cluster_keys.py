"""Defines and reads the keys of cortex.yaml that describe a cluster, which a server ignores."""

import math
import re
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from cortex.config.keys import Amount, Duration, Section, Size, given_keys
from cortex.config.selection import Selection
from cortex.config.spec import Autoscaling
from cortex.config.validation import KeyValidator, S, normal_key, normal_keys
from cortex.lib.errors import SpecError

IMAGE_NAME = r"\A[A-Za-z0-9][A-Za-z0-9_.:/@-]{0,511}\Z"
CLUSTER_SECTIONS = ("compute", "autoscaling", "update_strategy")
_LEAST_MEMORY = 4 * 1024**2
_LONGEST_PERIOD = 3600.0  # an autoscaler's limit

Replicas = Annotated[int, Meta(ge=0, le=10_000, description="a whole number from 0 to 10000")]
Devices = Annotated[int, Meta(ge=0, le=64, description="a whole number from 0 to 64")]
Concurrency = Annotated[float, Meta(ge=0.001, le=1e6, description="a number from 0.001 to 1000000")]
Utilization = Annotated[int, Meta(ge=1, le=10_000, description="a percentage from 1 to 10000")]
DownscaleFactor = Annotated[float, Meta(ge=0, lt=1, description="a number from 0 to below 1")]
UpscaleFactor = Annotated[float, Meta(gt=1, le=10_000, description="a number above 1, up to 10000")]
Image = Annotated[str, Meta(pattern=IMAGE_NAME, description="a name such as team/iris:3")]
Pods = Annotated[
    str, Meta(pattern=r"\A([0-9]{1,4}|[0-9]{1,2}%|100%)\Z", description="a count or a percentage")
]


class Millicores(int):
    """Holds thousandths of a CPU core, written as in Kubernetes: `2`, `0.5` or `500m`."""

    @classmethod
    def parse(cls, value: object) -> "Millicores":
        """Return the amount that a number or a text gives. Raises ValueError."""
        if match := re.fullmatch(r"([0-9]{1,7}(?:\.[0-9]*)?|\.[0-9]+) *(m?)", str(value).strip()):
            count = math.ceil(round(float(match[1]) * (1 if match[2] else 1000), 6))
            if 0 < count <= 1024_000:
                return cls(count)
        raise ValueError("expected 1m to 1024 cores, such as 2, 0.5 or 500m")


class UpdateStrategy(Section, frozen=True):
    """Says how `cortex manifests` has pods replaced in a rolling update."""

    max_surge: Pods = "25%"
    """How many pods may be added during an update."""
    max_unavailable: Pods = "25%"
    """How many pods may be missing during an update."""


class Compute(UpdateStrategy, frozen=True):
    """Says what `cortex manifests` requests for each pod. Older files also scale it here."""

    cpu: Millicores = Millicores(200)
    """The CPU to request, with no limit; it also sets the compute threads."""
    mem: Size | None = None
    """The memory to request, with no limit."""
    gpu: Devices = 0
    """How many `nvidia.com/gpu` devices to request, with a toleration."""
    inf: Devices = 0
    """How many `aws.amazon.com/neuron` devices to request, with a toleration."""
    min_replicas: Replicas | None = None
    """An older name for `autoscaling.min_replicas`."""
    max_replicas: Replicas | None = None
    """An older name for `autoscaling.max_replicas`."""
    init_replicas: Replicas | None = None
    """An older name for `autoscaling.init_replicas`."""
    target_cpu_utilization: Utilization | None = None
    """An older name for `autoscaling.target_cpu_utilization`."""


class Scaling(Autoscaling, frozen=True):
    """Says how many replicas `cortex manifests` asks for, and how many requests each takes."""

    min_replicas: Replicas = 1
    """The autoscaler's lower bound; if it equals `max_replicas`, there is no autoscaler."""
    max_replicas: Replicas | None = None
    """The autoscaler's upper bound. Default: 100; for jobs, `jobs.max_workers` processes."""
    init_replicas: Replicas | None = None
    """The Deployment's count at every apply; without it, an apply leaves the count alone."""
    target_cpu_utilization: Utilization = 80
    """The CPU use to scale to, as a percentage of `compute.cpu`."""
    target_replica_concurrency: Concurrency | None = None
    """With `--keda`, the requests in flight to aim at for each replica.
    Default: processes times threads; for a queue's worker, its processes."""
    window: Duration = Duration(60)
    """With `--keda`, the time that requests in flight are averaged over, up to `1h`."""
    downscale_stabilization_period: Duration = Duration(300)
    """The autoscaler's stabilisation window for scaling down, up to `1h`."""
    upscale_stabilization_period: Duration = Duration(60)
    """The autoscaler's stabilisation window for scaling up, up to `1h`."""
    max_downscale_factor: DownscaleFactor = 0.75
    """The largest step down in 15 s, as a multiple of the current count."""
    max_upscale_factor: UpscaleFactor = 1.5
    """The largest step up in 15 s, as a multiple of the current count."""
    downscale_tolerance: Amount | None = None
    """Accepted and not acted on, as the cluster has its own tolerance."""
    upscale_tolerance: Amount | None = None
    """Accepted and not acted on, as the cluster has its own tolerance."""


class Containers(Section, frozen=True):
    """Holds the keys under `predictor` that only `cortex manifests` reads."""

    image: Image | None = None
    """For `cortex manifests`: accepted, but the pods run `--image`."""
    tensorflow_serving_image: Image | None = None
    """For `cortex manifests`: the image of the TF Serving in each pod.
    Default: a pinned `tensorflow/serving`."""
    shm_size: Size | None = None
    """For `cortex manifests`: the size of `/dev/shm`."""


class ClusterKeys(Struct, frozen=True):
    """Holds all of one API's keys that describe its pods."""

    compute: Compute
    scaling: Scaling
    update: UpdateStrategy
    containers: Containers


def read_cluster_keys(selection: Selection) -> ClusterKeys:
    """Validate and return an API's cluster keys. Raises SpecError."""
    given = selection.raw_keys
    validator = KeyValidator(selection.document, lenient=selection.is_stored_by_cortex)

    def section(cls: type[S], key: str, value: object) -> S:
        return validator.section(cls, {} if value is None else value, (*selection.path, key))

    compute = section(Compute, "compute", given.get("compute"))
    scaling = section(Scaling, "autoscaling", _with_units(selection, given.get("autoscaling")))
    update = section(UpdateStrategy, "update_strategy", given.get("update_strategy"))
    top = "definition" if "definition" in given else "predictor"
    inner = normal_keys(given.get(top)).items()
    containers = section(
        Containers, top, {k: x for k, x in inner if k in Containers.__struct_fields__}
    )
    keys = ClusterKeys(
        compute, _with_older_keys(scaling, compute), _with_older_keys(update, compute), containers
    )
    _check(selection, keys)
    return keys


def _with_units(selection: Selection, keys: object) -> object:
    """Add the unit to durations that Cortex stored as Go does, in nanoseconds."""
    if not selection.is_stored_by_cortex or not isinstance(keys, dict):
        return keys
    return {
        key: f"{x}ns" if type(x) is int and normal_key(key).endswith(("window", "period")) else x
        for key, x in keys.items()
    }


def _with_older_keys(section: S, compute: Compute) -> S:
    """Fill in the keys that a section lacks from those of the same name under `compute`."""
    older = {*given_keys(compute)} & {*section.__struct_fields__}
    return replace(section, **{x: getattr(compute, x) for x in older - {*given_keys(section)}})


def _check(selection: Selection, keys: ClusterKeys) -> None:
    """Raise SpecError for keys that are out of range, or that contradict each other."""
    compute, scaling = keys.compute, keys.scaling
    least, most, first = scaling.min_replicas, scaling.max_replicas, scaling.init_replicas
    if compute.mem and compute.mem < _LEAST_MEMORY:
        raise selection.error("compute.mem", f"that is {compute.mem} bytes; give a unit, as in 2Gi")
    if compute.gpu and compute.inf:
        raise selection.error("compute.inf", 'give "gpu" or "inf", not both')
    if most is not None and most < max(least, 1):
        raise key_error(selection, "autoscaling.max_replicas", f"expected {max(least, 1)} or more")
    if first is not None and not least <= first <= (most or first):
        problem = "expected a count from min_replicas to max_replicas"
        raise key_error(selection, "autoscaling.init_replicas", problem)
    for key in ("window", "downscale_stabilization_period", "upscale_stabilization_period"):
        if getattr(scaling, key) > _LONGEST_PERIOD:
            raise selection.error(f"autoscaling.{key}", "expected at most 1h")
    if not any(int(x.rstrip("%")) for x in (keys.update.max_surge, keys.update.max_unavailable)):
        problem = "it and max_unavailable are both 0, so no replica could be replaced"
        raise key_error(selection, "update_strategy.max_surge", problem)


def key_error(selection: Selection, key: str, problem: str) -> SpecError:
    """Return an error at a key, or at its older name under `compute` if the file uses that."""
    name = key.partition(".")[2]
    is_older = name in normal_keys(selection.raw_keys.get("compute"))
    return selection.error(f"compute.{name}" if is_older else key, problem)
