"""The objects that run one API."""

from collections.abc import Iterator

from cortex.tools.deploy.kubernetes import roles
from cortex.tools.deploy.kubernetes.objects import Object, made, mark, selector
from cortex.tools.deploy.kubernetes.options import JobOrder
from cortex.tools.deploy.kubernetes.plan import Plan
from cortex.tools.deploy.kubernetes.scaling import Replicas, autoscaler, replicas_of

SERVICE_PORT = 80
_FRONTS = Replicas(2, 2, 2)
_ALONE = Replicas(1, 1, 1)
_STATE_SIZE = "10Gi"


def workloads(plan: Plan) -> Iterator[Object]:
    if plan.options.job:
        yield _job(plan, plan.options.job)
        return
    if plan.is_alone:
        yield _claim(plan)
        yield from _replicated(plan, plan.name, roles.server_pod(plan), _ALONE)
    elif plan.spec.kind == "realtime":
        yield from _replicated(plan, plan.name, roles.server_pod(plan), replicas_of(plan))
    else:
        yield from _replicated(plan, plan.name, roles.front_pod(plan), _FRONTS)
        name = f"{plan.name}-workers"
        yield from _replicated(plan, name, roles.worker_pod(plan), replicas_of(plan))
    yield _service(plan)
    if plan.sidecar_port:
        yield _fence(plan)
    if plan.spec.kind == "task":
        yield _job_template(plan)


def _replicated(plan: Plan, name: str, pod: Object, replicas: Replicas) -> Iterator[Object]:
    labels, update = pod["metadata"]["labels"], plan.keys.update
    pace = {"maxSurge": _pods(update.max_surge), "maxUnavailable": _pods(update.max_unavailable)}
    rolling = {"type": "RollingUpdate", "rollingUpdate": pace}
    spec = {
        "replicas": replicas.first,
        "selector": {"matchLabels": labels},
        "strategy": {"type": "Recreate"} if plan.is_alone else rolling,
        "progressDeadlineSeconds": roles.START_SECONDS,
        "template": pod,
    }
    yield (deployment := made("apps/v1", "Deployment", name, labels, spec))
    if replicas.least < replicas.most:
        yield autoscaler(plan, deployment, replicas)
    budget = {
        "selector": {"matchLabels": labels},
        "maxUnavailable": "10%",  # rounded up, so a lone replica does not hold up a node's drain
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    yield made("policy/v1", "PodDisruptionBudget", name, labels, budget)


def _pods(count: str) -> int | str:
    return count if count.endswith("%") else int(count)


def _service(plan: Plan) -> Object:
    numbers = plan.ports | {"http": SERVICE_PORT}
    protocols = {"http": "http", "grpc": "kubernetes.io/h2c"}
    ports = [
        {"name": name, "port": number, "targetPort": name, "appProtocol": protocols.get(name)}
        for name, number in numbers.items()
    ]
    labels = selector(plan.name, "api")
    return made("v1", "Service", plan.name, labels, {"selector": labels, "ports": ports})


def _claim(plan: Plan) -> Object:
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": _STATE_SIZE}}}
    return made(
        "v1", "PersistentVolumeClaim", f"{plan.name}-state", selector(plan.name, "api"), spec
    )


def _fence(plan: Plan) -> Object:
    """TF Serving listens on every address, and lets any caller replace its models."""
    labels = selector(plan.name)
    spec = {
        "podSelector": {"matchLabels": labels},
        "policyTypes": ["Ingress"],
        "ingress": [{"ports": [{"port": number} for number in plan.ports.values()]}],
    }
    return made("networking.k8s.io/v1", "NetworkPolicy", plan.name, labels, spec)


def _job(plan: Plan, order: JobOrder) -> Object:
    """A Job cannot be changed, so one that differs gets another name."""
    spec = _job_spec(plan, order)
    return made("batch/v1", "Job", f"{plan.name}-{mark(spec)}", selector(plan.name, "job"), spec)


def _job_template(plan: Plan) -> Object:
    """Return a suspended CronJob, from which `kubectl create job` starts the task.

    Each run is a Job of its own, so a later apply neither starts nor stops one.
    """
    labels = selector(plan.name, "job")
    job = {"metadata": {"labels": labels}, "spec": _job_spec(plan, JobOrder((), None, 1))}
    spec = {"schedule": "@yearly", "suspend": True, "jobTemplate": job}
    return made("batch/v1", "CronJob", plan.name, labels, spec)


def _job_spec(plan: Plan, order: JobOrder) -> Object:
    """Return a Job's spec. It replaces a failed pod unless the exit status says not to."""
    permanent = {"containerName": "job", "operator": "In", "values": [1, 2]}
    rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "FailJob", "onExitCodes": permanent},
    ]
    pod = roles.job_pod(plan, order)
    return {"backoffLimit": 6, "podFailurePolicy": {"rules": rules}, "template": pod}
