"""A TF Serving beside the API's container. It starts empty, and the API registers its models."""

from cortex.config.resolution import server_side_batching
from cortex.tools.deploy.kubernetes.objects import Object
from cortex.tools.deploy.kubernetes.plan import Plan
from cortex.tools.deploy.kubernetes.pod import CONFINED, MODELS, mount, resources

_IMAGE = "tensorflow/serving:2.19.0"
_FOLDER = "/etc/tf-serving"
_MOST_BATCHES = 100_000  # that may wait. The API's own queue is the bound that counts


def add_sidecar(plan: Plan, pod: Object) -> None:
    """As an init container that keeps running, it starts before the API and stops after it."""
    files = {"models.config": "model_config_list {}"}
    command = [
        "tensorflow_model_server",
        f"--port={plan.sidecar_port}",
        f"--model_config_file={_FOLDER}/models.config",
        "--max_num_load_retries=0",
    ]
    if batching := _batching(plan):
        files["batching.config"] = batching
        command += [
            "--enable_batching=true",
            f"--batching_parameters_file={_FOLDER}/batching.config",
        ]
    usual = f"{_IMAGE}-gpu" if plan.keys.compute.gpu else _IMAGE
    pod["spec"]["initContainers"] = [
        {
            "name": "tf-serving",
            "image": plan.keys.containers.tensorflow_serving_image or usual,
            "restartPolicy": "Always",
            "command": command,
            "resources": resources(plan, with_devices=True),
            "startupProbe": {
                "tcpSocket": {"port": plan.sidecar_port},
                "periodSeconds": 1,
                "failureThreshold": 120,
            },
            "volumeMounts": [
                MODELS | {"readOnly": True},
                {"name": "tf-serving", "mountPath": _FOLDER},
                {"name": "tmp", "mountPath": "/tmp", "subPath": "tf-serving"},
            ],
            "securityContext": CONFINED,
        }
    ]
    mount(pod, MODELS["name"], MODELS["mountPath"], {"emptyDir": {}})
    _add_files(pod, files)


def _batching(plan: Plan) -> str | None:
    if (batching := server_side_batching(plan.api.selection)) is None:
        return None
    values = {
        "max_batch_size": batching.max_batch_size,
        "batch_timeout_micros": round(batching.max_wait * 1e6),
        "max_enqueued_batches": _MOST_BATCHES,
        "num_batch_threads": plan.spec.predictor.workers,
    }
    return " ".join(f"{name} {{ value: {value} }}" for name, value in values.items())


def _add_files(pod: Object, files: dict[str, str]) -> None:
    """From the pod's own annotations: unlike a ConfigMap, they roll out and back with it."""
    items = []
    for name, text in files.items():
        pod["metadata"]["annotations"][key := f"cortex-serve/{name}"] = text
        items.append({"path": name, "fieldRef": {"fieldPath": f"metadata.annotations['{key}']"}})
    pod["spec"]["volumes"].append({"name": "tf-serving", "downwardAPI": {"items": items}})
