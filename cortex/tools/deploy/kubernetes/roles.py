"""The pod for each part that an API has: a server, a front, a worker or a job."""

import math

from cortex.config.options import CONTAINER_STATE_DIR
from cortex.config.resolution import STATE_VARIABLE
from cortex.tools.deploy.kubernetes.objects import Object, quantity
from cortex.tools.deploy.kubernetes.options import JobOrder
from cortex.tools.deploy.kubernetes.plan import PORT_VARIABLES, Plan
from cortex.tools.deploy.kubernetes.pod import (
    container,
    devices,
    model_variables,
    mount,
    resources,
    template,
)
from cortex.tools.deploy.kubernetes.sidecar import add_sidecar

START_SECONDS = 1800
_READY_FILE = "/tmp/ready"
_FROZEN_SECONDS = 300.0
_FRONT = {"requests": {"cpu": "200m", "memory": "256Mi"}}


def server_pod(plan: Plan) -> Object:
    pod = _with_the_model(plan, _serving(plan, {}))
    if plan.is_alone:
        claim = {"persistentVolumeClaim": {"claimName": f"{plan.name}-state"}}
        mount(pod, "state", CONTAINER_STATE_DIR, claim)
    return _scraped(pod, plan.ports["http"])


def front_pod(plan: Plan) -> Object:
    """It only takes work in, and tells how that goes."""
    main = _serving(plan, {"CORTEX_JOB_WORKERS": "0"})
    if plan.spec.kind == "async" or plan.spec.runs_only_in_jobs:
        return _scraped(template(plan, main | {"resources": _FRONT}), plan.ports["http"])
    return _scraped(_with_the_model(plan, main), plan.ports["http"])  # a bare one serves too


def worker_pod(plan: Plan) -> Object:
    port = plan.ports["http"]
    own = {
        "CORTEX_JOB_WORKERS": str(plan.lanes),
        "CORTEX_METRICS_PORT": str(port),
        "CORTEX_READINESS_FILE": _READY_FILE,
    }
    main = container(plan, "worker", ["cortex", "worker"], own) | {
        "ports": [{"name": "metrics", "containerPort": port}],
        "readinessProbe": {"exec": {"command": ["test", "-f", _READY_FILE]}, "periodSeconds": 5},
    }
    return _scraped(_with_the_model(plan, main), port)


def job_pod(plan: Plan, order: JobOrder) -> Object:
    """With a queue of its own, it must keep out of the state that the API's server has."""
    state = f"{order.output}-state" if order.output else "/tmp/cortex/jobs"
    own = {} if plan.is_shared else {STATE_VARIABLE: state}
    command = ["cortex", "job", "submit", *order.arguments]
    command += ["--own-tf-serving"] if plan.sidecar_port else []
    pod = _with_the_model(plan, container(plan, "job", command, own), order.workers)
    pod["spec"]["restartPolicy"] = "Never"
    return pod


def _serving(plan: Plan, own: dict[str, str]) -> Object:
    own = own | {PORT_VARIABLES[name]: str(number) for name, number in plan.ports.items()}
    delay, frozen = plan.drain.delay, plan.spec.limits.hang_timeout or _FROZEN_SECONDS
    period = min(max(int(delay / 4), 1), 5)
    return container(plan, "api", ["cortex", "serve"], own) | {
        "ports": [{"name": name, "containerPort": number} for name, number in plan.ports.items()],
        "startupProbe": _probe("/readyz", 2, START_SECONDS // 2),
        "readinessProbe": _probe("/readyz", period, min(max(int(delay / period), 1), 3)),
        # The server replaces a hung worker by itself, so this waits for longer than that takes.
        "livenessProbe": _probe("/healthz", 10, math.ceil(frozen / 10) + 3),
    }


def _probe(path: str, period: int, failures: int) -> Object:
    return {
        "httpGet": {"path": path, "port": "http"},
        "periodSeconds": period,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }


def _with_the_model(plan: Plan, main: Object, processes: int | None = None) -> Object:
    given = {each["name"] for each in main["env"]}
    variables = model_variables(plan, processes or plan.lanes).items()
    main["env"] += [{"name": name, "value": x} for name, x in variables if name not in given]
    pod = template(plan, main | {"resources": resources(plan, with_devices=not plan.sidecar_port)})
    if names := devices(plan):
        pod["spec"]["tolerations"] = [
            {"key": name, "operator": "Exists", "effect": "NoSchedule"} for name in names
        ]
    if size := plan.keys.containers.shm_size:
        memory = {"emptyDir": {"medium": "Memory", "sizeLimit": quantity(size)}}
        mount(pod, "shm", "/dev/shm", memory)
    if plan.sidecar_port:
        add_sidecar(plan, pod)
    return pod


def _scraped(pod: Object, port: int) -> Object:
    pod["metadata"]["annotations"] |= {
        "prometheus.io/scrape": "true",
        "prometheus.io/port": str(port),
    }
    return pod
