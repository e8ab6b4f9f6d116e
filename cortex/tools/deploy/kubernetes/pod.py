"""The parts that every pod has, fit for the restricted Pod Security level."""

from collections.abc import Mapping, Sequence

from cortex.config.keys import Duration
from cortex.config.options import CONTAINER_STATE_DIR
from cortex.config.predictor import TF_PORT_VARIABLE
from cortex.config.resolution import DELAY_VARIABLE, GRACE_VARIABLE
from cortex.lib.cpu import threads_per_worker
from cortex.tools.deploy.kubernetes.objects import Object, literal, quantity, selector
from cortex.tools.deploy.kubernetes.plan import Plan

USER = 65532
MODELS = {"name": "models", "mountPath": "/mnt/models"}
CONFINED = {
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
}
_DEVICES = {"gpu": "nvidia.com/gpu", "inf": "aws.amazon.com/neuron"}


def devices(plan: Plan) -> dict[str, int]:
    counts = {name: getattr(plan.keys.compute, key) for key, name in _DEVICES.items()}
    return {name: count for name, count in counts.items() if count}


def resources(plan: Plan, *, with_devices: bool) -> Object:
    """With a sidecar, each of the two asks for half. Only devices have a limit, as in Cortex."""
    compute, parts = plan.keys.compute, 2 if plan.sidecar_port else 1
    memory = compute.mem and quantity(compute.mem // parts)
    requests = {"cpu": f"{max(compute.cpu // parts, 1)}m", "memory": memory}
    return {"requests": requests, "limits": (devices(plan) or None) if with_devices else None}


def model_variables(plan: Plan, processes: int) -> dict[str, str]:
    """With no limit on its CPU, a process would size its threads by the node's cores."""
    predictor, variables = plan.spec.predictor, {}
    if not predictor.compute_threads:
        threads = threads_per_worker(plan.keys.compute.cpu / 1000, processes)
        variables["OMP_NUM_THREADS"] = str(threads)
    if plan.sidecar_port:
        variables[TF_PORT_VARIABLE] = str(plan.sidecar_port)
        variables["CORTEX_MODEL_DIR"] = MODELS["mountPath"]
    return variables


def container(plan: Plan, name: str, command: Sequence[str], own: Mapping[str, str]) -> Object:
    """`--env` beats the variables that are not `own`."""
    options = plan.options
    usual = {
        "CORTEX_API_SPEC": options.spec,
        "CORTEX_API_NAME": plan.api.selection.entry.name,
        "CORTEX_HOST": "*",
        "CORTEX_CACHE_DIR": "/tmp/cortex/cache",
        "CORTEX_STATE_DIR": CONTAINER_STATE_DIR,
    }
    drain = {DELAY_VARIABLE: plan.drain.delay, GRACE_VARIABLE: plan.drain.grace}
    own = {name: Duration(seconds).written() for name, seconds in drain.items()} | dict(own)
    variables = (usual | dict(options.variables) | own).items()
    env: list[Object] = [
        {"name": key, "value": literal(x)} for key, x in variables if x is not None
    ]
    if "HOST_IP" not in options.variables:
        env.append({"name": "HOST_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.hostIP"}}})
    secret = {"name": options.secret or f"{plan.name}-keys", "optional": not options.secret}
    return {
        "name": name,
        "image": options.image,
        "command": list(map(literal, command)),
        "env": env,
        "envFrom": [{"secretRef": secret}],
        "volumeMounts": [{"name": "tmp", "mountPath": "/tmp"}],
        "securityContext": CONFINED,
    }


def template(plan: Plan, main: Object) -> Object:
    return {
        "metadata": {"labels": selector(plan.name, main["name"]), "annotations": {}},
        "spec": {
            "containers": [main],
            "volumes": [{"name": "tmp", "emptyDir": {}}],
            "terminationGracePeriodSeconds": plan.drain.kill_at,
            "serviceAccountName": plan.options.service_account,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,  # a Service named "cortex-grpc" would set CORTEX_GRPC_PORT
            "securityContext": {
                "runAsNonRoot": True,
                **dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup"), USER),
                "seccompProfile": {"type": "RuntimeDefault"},
            },
        },
    }


def mount(pod: Object, name: str, path: str, source: Object) -> None:
    pod["spec"]["volumes"].append({"name": name, **source})
    pod["spec"]["containers"][0]["volumeMounts"].append({"name": name, "mountPath": path})
