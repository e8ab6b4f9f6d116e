"""Says where the manifests do otherwise than an API's keys ask."""

from collections.abc import Iterator

from cortex.config.keys import given_keys
from cortex.lib.wording import listing
from cortex.tools.deploy.kubernetes.plan import Plan

_FOR_KEDA = ("target_replica_concurrency", "window")
_UNUSED = ("downscale_tolerance", "upscale_tolerance")


def notes(plan: Plan) -> Iterator[str]:
    scaling, has_keda = plan.keys.scaling, bool(plan.options.prometheus)
    given = set(given_keys(scaling))
    if plan.keys.containers.image not in (None, plan.options.image):
        yield "--image is used, and not predictor.image"
    if plan.is_pickled and "CORTEX_ALLOW_PICKLE" not in plan.options.variables:
        yield "it is a pickle, so its pods need --env CORTEX_ALLOW_PICKLE=true"
    if plan.options.job:
        return
    if plan.is_alone:
        yield "it is one pod with a volume for its queue; to have more, set queue: {type: sqs}"
        return
    if not has_keda and (keys := [x for x in _FOR_KEDA if x in given]):
        yield f"it scales on CPU; {listing(keys)} would need --keda"
    if has_keda and "target_cpu_utilization" in given:
        yield 'with --keda, "target_cpu_utilization" is not acted on'
    if keys := [x for x in _UNUSED if x in given]:
        yield f"not acted on, as the cluster has its own tolerance: {listing(keys)}"
    if not scaling.min_replicas and not (has_keda and plan.spec.kind != "realtime"):
        yield "it keeps one replica: only a queue's workers, with --keda, can go down to none"
