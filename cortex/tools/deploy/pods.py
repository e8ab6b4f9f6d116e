"""Builds the pod templates of an API. They meet the restricted Pod Security level."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from cortex.config.keys import Duration
from cortex.config.options import CONTAINER_STATE_DIR
from cortex.config.predictor import TF_PORT_VARIABLE
from cortex.config.resolution import (
    DELAY_VARIABLE,
    GRACE_VARIABLE,
    STATE_VARIABLE,
    server_side_batching,
)
from cortex.lib.cpu import threads_per_worker
from cortex.tools.deploy.workload import PORT_VARIABLES, JobCommand, Workload

Object = dict[str, Any]  # a Kubernetes object, or a part of one. None values are not printed

START_SECONDS = 1800
_EXIT_SECONDS = 5  # between the end of the shutdown grace and SIGKILL
_HANG_SECONDS = 300.0  # for the liveness probe, where limits.hang_timeout is off
_READY_FILE = "/tmp/ready"
_MODEL_DIR = "/mnt/models"
_SIDECAR_IMAGE = "tensorflow/serving:2.19.0"
_SIDECAR_CONFIG_DIR = "/etc/tf-serving"
_RESTRICTED = {
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
}


def server_pod(workload: Workload) -> Object:
    """Return the pod that serves an API and does all of its work."""
    pod = _predictor_pod(workload, _server_container(workload, {}))
    if workload.is_single_pod:
        claim = {"persistentVolumeClaim": {"claimName": f"{workload.name}-state"}}
        _mount(pod, "state", CONTAINER_STATE_DIR, claim)
    return _with_metrics(workload, pod)


def front_end_pod(workload: Workload) -> Object:
    """Return the pod that queues jobs or async requests for workers, and reports their status."""
    container = _server_container(workload, {"CORTEX_JOB_WORKERS": "0"})
    if workload.spec.kind == "async" or workload.spec.runs_only_in_jobs:
        container["resources"] = {"requests": {"cpu": "200m", "memory": "256Mi"}}
        return _with_metrics(workload, _pod(workload, container))
    # A model with no code also answers /predict, so this pod loads it.
    return _with_metrics(workload, _predictor_pod(workload, container))


def worker_pod(workload: Workload) -> Object:
    """Return the pod that runs `cortex worker` on an SQS queue."""
    port = workload.ports["http"]
    variables = {
        "CORTEX_JOB_WORKERS": str(workload.processes),
        "CORTEX_METRICS_PORT": str(port),
        "CORTEX_READINESS_FILE": _READY_FILE,
    }
    container = _container(workload, "worker", ["cortex", "worker"], variables) | {
        "ports": [{"name": "metrics", "containerPort": port}],
        "readinessProbe": {"exec": {"command": ["test", "-f", _READY_FILE]}, "periodSeconds": 5},
    }
    return _with_metrics(workload, _predictor_pod(workload, container))


def job_pod(workload: Workload, job: JobCommand) -> Object:
    """Return the pod that runs one job. Unless it is on SQS, its state is beside its output."""
    state = f"{job.output}-state" if job.output else "/tmp/cortex/jobs"
    variables = {} if workload.has_shared_queue else {STATE_VARIABLE: state}
    command = ["cortex", "job", "submit", *job.arguments]
    command += ["--own-tf-serving"] if workload.sidecar_port else []
    pod = _predictor_pod(workload, _container(workload, "job", command, variables), job.workers)
    pod["spec"]["restartPolicy"] = "Never"
    return pod


def labels_for(name: str, component: str | None = None) -> dict[str, str]:
    """Return the labels that select an API's pods, or those of one of its components."""
    labels = {"app.kubernetes.io/name": name}
    return labels | {"app.kubernetes.io/component": component} if component else labels


def quantity(size: int) -> str:
    """Return a count of bytes as Kubernetes writes it, such as "2Gi"."""
    units = {"Gi": 1024**3, "G": 1000**3, "Mi": 1024**2, "M": 1000**2, "": 1}
    return next(f"{size // unit}{suffix}" for suffix, unit in units.items() if size % unit == 0)


def _server_container(workload: Workload, variables: dict[str, str]) -> Object:
    """Return the container that runs `cortex serve`, with its three probes.

    A start may take 30 minutes. Readiness fails within the drain delay (6 s by default). Liveness
    waits longer than limits.hang_timeout (330 s), so that the server replaces a hung worker first.
    """

    def probe(path: str, period: int, failures: int) -> Object:
        return {
            "httpGet": {"path": path, "port": "http"},
            "periodSeconds": period,
            "timeoutSeconds": 5,
            "failureThreshold": failures,
        }

    ports, delay = workload.ports.items(), workload.drain_delay
    variables = variables | {PORT_VARIABLES[name]: str(number) for name, number in ports}
    hang_seconds = workload.spec.limits.hang_timeout or _HANG_SECONDS
    period = min(max(int(delay / 4), 1), 5)
    return _container(workload, "api", ["cortex", "serve"], variables) | {
        "ports": [{"name": name, "containerPort": number} for name, number in ports],
        "startupProbe": probe("/readyz", 2, START_SECONDS // 2),
        "readinessProbe": probe("/readyz", period, min(max(int(delay / period), 1), 3)),
        "livenessProbe": probe("/healthz", 10, math.ceil(hang_seconds / 10) + 3),
    }


def _container(
    workload: Workload, name: str, command: Sequence[str], fixed: Mapping[str, str]
) -> Object:
    """Return a container of the user's image. `--env` cannot replace the `fixed` variables."""
    options = workload.options
    variables = {
        "CORTEX_API_SPEC": options.spec,
        "CORTEX_API_NAME": workload.selection.entry.name,
        "CORTEX_HOST": "*",
        "CORTEX_CACHE_DIR": "/tmp/cortex/cache",
        "CORTEX_STATE_DIR": CONTAINER_STATE_DIR,
        **options.variables,
        DELAY_VARIABLE: Duration(workload.drain_delay).written(),
        GRACE_VARIABLE: Duration(workload.shutdown_grace).written(),
        **fixed,
    }
    # Kubernetes would expand $(NAME) in the variables and the command, so each $ is doubled.
    env: list[Object] = [
        {"name": key, "value": value.replace("$", "$$")}
        for key, value in variables.items()
        if value is not None
    ]
    if "HOST_IP" not in options.variables:  # It sends statsd lines to a daemon on the node.
        env.append({"name": "HOST_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.hostIP"}}})
    secret = {"name": options.secret or f"{workload.name}-keys", "optional": not options.secret}
    return {
        "name": name,
        "image": options.image,
        "command": [word.replace("$", "$$") for word in command],
        "env": env,
        "envFrom": [{"secretRef": secret}],
        "volumeMounts": [{"name": "tmp", "mountPath": "/tmp"}],
        "securityContext": _RESTRICTED,
    }


def _pod(workload: Workload, container: Object) -> Object:
    return {
        "metadata": {"labels": labels_for(workload.name, container["name"]), "annotations": {}},
        "spec": {
            "containers": [container],
            "volumes": [{"name": "tmp", "emptyDir": {}}],
            "terminationGracePeriodSeconds": math.ceil(workload.shutdown_grace) + _EXIT_SECONDS,
            "serviceAccountName": workload.options.service_account,
            "automountServiceAccountToken": False,
            # With links, a Service named "cortex-grpc" would set CORTEX_GRPC_PORT.
            "enableServiceLinks": False,
            "securityContext": {
                "runAsNonRoot": True,
                **dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup"), 65532),
                "seccompProfile": {"type": "RuntimeDefault"},
            },
        },
    }


def _predictor_pod(workload: Workload, container: Object, processes: int | None = None) -> Object:
    """Return a pod that loads the predictor, and so has the API's CPU, memory and devices."""
    compute, has_sidecar = workload.keys.compute, bool(workload.sidecar_port)
    variables = {}
    if not workload.spec.predictor.compute_threads:
        # With no limit on its CPU, a process would size its thread pools by the node's cores.
        threads = threads_per_worker(compute.cpu / 1000, processes or workload.processes)
        variables["OMP_NUM_THREADS"] = str(threads)
    if has_sidecar:
        variables |= {TF_PORT_VARIABLE: str(workload.sidecar_port), "CORTEX_MODEL_DIR": _MODEL_DIR}
    given = {variable["name"] for variable in container["env"]}
    container["env"] += [{"name": k, "value": v} for k, v in variables.items() if k not in given]

    # A sidecar takes half of the CPU and memory, and all the devices. Only devices have a limit.
    share = 2 if has_sidecar else 1
    memory = compute.mem and quantity(compute.mem // share)
    requests = {"cpu": f"{max(compute.cpu // share, 1)}m", "memory": memory}
    counts = {"nvidia.com/gpu": compute.gpu, "aws.amazon.com/neuron": compute.inf}
    devices = {name: count for name, count in counts.items() if count} or None
    container["resources"] = {"requests": requests, "limits": None if has_sidecar else devices}
    pod = _pod(workload, container)
    if devices:
        pod["spec"]["tolerations"] = [
            {"key": name, "operator": "Exists", "effect": "NoSchedule"} for name in devices
        ]
    if size := workload.keys.containers.shm_size:
        _mount(
            pod, "shm", "/dev/shm", {"emptyDir": {"medium": "Memory", "sizeLimit": quantity(size)}}
        )
    if has_sidecar:
        _add_sidecar(workload, pod, {"requests": requests, "limits": devices})
    return pod


def _add_sidecar(workload: Workload, pod: Object, resources: Object) -> None:
    """Add a TF Serving that starts with no models. The API registers them from a shared volume.

    As an init container that keeps running, it starts before the API and stops after it.
    """
    files = {"models.config": "model_config_list {}"}
    command = [
        "tensorflow_model_server",
        f"--port={workload.sidecar_port}",
        f"--model_config_file={_SIDECAR_CONFIG_DIR}/models.config",
        "--max_num_load_retries=0",
    ]
    if batching := server_side_batching(workload.selection):
        values = {
            "max_batch_size": batching.max_batch_size,
            "batch_timeout_micros": round(batching.max_wait * 1e6),
            "max_enqueued_batches": 100_000,  # The API's own queue is the limit that counts.
            "num_batch_threads": workload.processes,
        }
        files["batching.config"] = " ".join(f"{k} {{ value: {v} }}" for k, v in values.items())
        command.append("--enable_batching=true")
        command.append(f"--batching_parameters_file={_SIDECAR_CONFIG_DIR}/batching.config")
    image = f"{_SIDECAR_IMAGE}-gpu" if workload.keys.compute.gpu else _SIDECAR_IMAGE
    sidecar = {
        "name": "tf-serving",
        "image": workload.keys.containers.tensorflow_serving_image or image,
        "restartPolicy": "Always",
        "command": command,
        "resources": resources,
        "startupProbe": {
            "tcpSocket": {"port": workload.sidecar_port},
            "periodSeconds": 1,
            "failureThreshold": 120,
        },
        "volumeMounts": [
            {"name": "models", "mountPath": _MODEL_DIR, "readOnly": True},
            {"name": "tf-serving", "mountPath": _SIDECAR_CONFIG_DIR},
            {"name": "tmp", "mountPath": "/tmp", "subPath": "tf-serving"},
        ],
        "securityContext": _RESTRICTED,
    }
    pod["spec"]["initContainers"] = [sidecar]
    _mount(pod, "models", _MODEL_DIR, {"emptyDir": {}})
    # The files come from annotations: unlike a ConfigMap, those roll out and back with the pod.
    items = []
    for name, text in files.items():
        pod["metadata"]["annotations"][key := f"cortex-serve/{name}"] = text
        items.append({"path": name, "fieldRef": {"fieldPath": f"metadata.annotations['{key}']"}})
    pod["spec"]["volumes"].append({"name": "tf-serving", "downwardAPI": {"items": items}})


def _mount(pod: Object, name: str, path: str, source: Object) -> None:
    pod["spec"]["volumes"].append({"name": name, **source})
    pod["spec"]["containers"][0]["volumeMounts"].append({"name": name, "mountPath": path})


def _with_metrics(workload: Workload, pod: Object) -> Object:
    pod["metadata"]["annotations"] |= {
        "prometheus.io/scrape": "true",
        "prometheus.io/port": str(workload.ports["http"]),
    }
    return pod
