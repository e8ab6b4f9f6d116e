"""How many replicas there are: an autoscaler on CPU, or KEDA on requests or a queue."""

import math

from msgspec import Struct

from cortex.tools.deploy.kubernetes.objects import Object, made
from cortex.tools.deploy.kubernetes.plan import Plan

_MOST_REPLICAS = 100
_STEP_SECONDS = 15


class Replicas(Struct, frozen=True):
    least: int
    most: int
    first: int | None  # None: applying the manifest again leaves the count as it is


def replicas_of(plan: Plan) -> Replicas:
    scaling, spec = plan.keys.scaling, plan.spec
    can_wake = plan.options.prometheus and spec.kind != "realtime"
    least = scaling.min_replicas if can_wake else max(scaling.min_replicas, 1)
    is_for_jobs = spec.kind in ("batch", "task")
    usual = math.ceil(spec.jobs.max_workers / plan.lanes) if is_for_jobs else _MOST_REPLICAS
    most = scaling.max_replicas or max(usual, least, scaling.init_replicas or 0)
    first = scaling.init_replicas and max(scaling.init_replicas, least)
    return Replicas(least, most, least if least == most else first or None)


def autoscaler(plan: Plan, deployment: Object, replicas: Replicas) -> Object:
    name, labels = deployment["metadata"]["name"], deployment["spec"]["selector"]["matchLabels"]
    scaling = plan.keys.scaling
    target = {"apiVersion": "apps/v1", "kind": "Deployment", "name": name}
    behavior = {
        "scaleUp": _rules(scaling.upscale_stabilization_period, scaling.max_upscale_factor - 1),
        "scaleDown": _rules(
            scaling.downscale_stabilization_period, 1 - scaling.max_downscale_factor
        ),
    }
    if plan.options.prometheus:
        scaled = {
            "scaleTargetRef": target,
            "minReplicaCount": replicas.least,
            "maxReplicaCount": replicas.most,
            "advanced": {"horizontalPodAutoscalerConfig": {"behavior": behavior}},
            "triggers": [{"type": "prometheus", "metadata": _trigger(plan)}],
        }
        if not replicas.least:
            scaled["cooldownPeriod"] = math.ceil(scaling.downscale_stabilization_period)
        return made("keda.sh/v1alpha1", "ScaledObject", name, labels, scaled)
    share = {"type": "Utilization", "averageUtilization": scaling.target_cpu_utilization}
    spec = {
        "scaleTargetRef": target,
        "minReplicas": replicas.least,
        "maxReplicas": replicas.most,
        "metrics": [{"type": "Resource", "resource": {"name": "cpu", "target": share}}],
        "behavior": behavior,
    }
    return made("autoscaling/v2", "HorizontalPodAutoscaler", name, labels, spec)


def _rules(calm_for: float, change: float) -> Object:
    step = {"type": "Percent", "value": max(round(change * 100), 1), "periodSeconds": _STEP_SECONDS}
    return {"stabilizationWindowSeconds": math.ceil(calm_for), "policies": [step]}


def _trigger(plan: Plan) -> dict[str, str]:
    spec, scaling, namespace = plan.spec, plan.keys.scaling, plan.options.namespace
    labels = f'api="{spec.name}"' + (f',namespace="{namespace}"' if namespace else "")
    if spec.kind == "realtime":
        window = max(math.ceil(scaling.window), 5)
        query = f"avg_over_time(sum(cortex_requests_in_flight{{{labels}}})[{window}s:5s])"
        at_once = plan.lanes * spec.predictor.threads
    else:  # each front tells of the whole queue
        metric = "cortex_async_backlog" if spec.kind == "async" else "cortex_job_backlog"
        query, at_once = f"max({metric}{{{labels}}})", plan.lanes
    return {
        "serverAddress": str(plan.options.prometheus),
        "query": query,
        "threshold": f"{scaling.target_replica_concurrency or at_once:.10g}",
        "ignoreNullValues": "false",  # a Prometheus that has lost the pods must not scale them in
    }
