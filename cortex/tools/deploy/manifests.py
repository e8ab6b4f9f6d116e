"""Writes a project's APIs as Kubernetes objects, for `cortex manifests`."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import yaml
from msgspec.structs import replace

from cortex.config.options import LoadOptions
from cortex.config.selection import api_names, traffic_splitters
from cortex.config.splitter import Splitter, read_splitter
from cortex.config.target import locate
from cortex.config.validation import normal_keys
from cortex.lib.errors import SpecError
from cortex.lib.log import logger
from cortex.lib.storage import urls
from cortex.lib.storage.cache import DownloadCache
from cortex.lib.wording import listing, quote
from cortex.tools.deploy import pods
from cortex.tools.deploy.apis import TargetApi, read_apis
from cortex.tools.deploy.pods import Object, labels_for
from cortex.tools.deploy.workload import ClusterOptions, JobCommand, Workload, dns_name, short_hash

_SERVICE_PORT = 80
_FRONT_END_REPLICAS = 2
_DEFAULT_MAX_REPLICAS = 100


def render_manifests(load: LoadOptions, options: ClusterOptions) -> str:
    """Return the YAML for a target's APIs and traffic splitters. Raises StartError."""
    if urls.is_s3(load.target) and load.target.lower().endswith((".json", ".yaml", ".msgpack")):
        options = replace(options, spec=options.spec or load.target)
    if options.spec and urls.is_s3(options.spec):
        if load.target not in (".", options.spec):
            logger.info("TARGET is not read, as the pods will serve %s", options.spec)
        load = replace(load, target=options.spec)

    objects = list(_objects(load, options))
    counts = Counter((item["kind"], item["metadata"]["name"]) for item in objects)
    for (kind, name), count in counts.items():
        if count > 1:
            raise SpecError(f"two APIs would have a {kind} named {quote(name)}; rename one")
        if kind == "CronJob":
            where = f" --namespace {options.namespace}" if options.namespace else ""
            command = f"kubectl create job {name}-$(date +%s) --from cronjob/{name}{where}"
            logger.info("to run the task: %s", command)
    for item in objects:
        item["metadata"]["namespace"] = options.namespace
    if not options.spec:
        logger.info("with no --spec, %s must be one that `cortex image` built", options.image)
    return as_yaml(objects)


def _objects(load: LoadOptions, options: ClusterOptions) -> Iterator[Object]:
    """Yield the objects of each chosen API, and then the route of each chosen splitter."""
    cache = DownloadCache(load.cache_dir)
    target = locate(load.target, cache, load.variables)
    splitters = {
        path: keys
        for path, keys in traffic_splitters(target.document).items()
        if not options.job and load.api in (None, str(normal_keys(keys).get("name")))
    }
    apis = []
    if api_names(target.document) or not splitters:
        apis = read_apis(target, None if splitters else load.api, load.variables, options.variables)
    if options.job:
        _check_job([api for api in apis if api.is_chosen], options.job)
    kinds = {api.spec.name: api.spec.kind for api in apis}
    is_for_splitter = splitters and load.api  # The APIs were read only to check it.
    for api in (each for each in apis if each.is_chosen and not is_for_splitter):
        called = [each for each in apis if api.spec.name in each.spec.callers]
        workload = Workload(api, called, options, cache)
        for warning in workload.warnings():
            logger.warning("%s: %s", api.spec.name, warning)
        if options.job:
            yield _job(workload, options.job)
        else:
            yield from _api_objects(workload)
    for path, keys in splitters.items():
        splitter = read_splitter(target.document, path, keys, kinds)
        for name in (share.name for share in splitter.apis if share.name not in kinds):
            logger.warning("%s: %s is not in this file, so deploy it too", splitter.name, name)
        yield _route(splitter, options.gateway)


def _object(version: str, kind: str, name: str, labels: dict[str, str], spec: Object) -> Object:
    labels = labels | {"app.kubernetes.io/managed-by": "cortex-serve"}
    metadata = {"name": name, "namespace": None, "labels": labels}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}


def _api_objects(workload: Workload) -> Iterator[Object]:
    """Yield the objects that keep one API running."""
    name, labels = workload.name, labels_for(workload.name, "api")
    if workload.is_single_pod:
        claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "10Gi"}}}
        yield _object("v1", "PersistentVolumeClaim", f"{name}-state", labels, claim)
        yield from _deployment(workload, name, pods.server_pod(workload), replicas=1)
    elif workload.spec.kind == "realtime":
        yield from _deployment(workload, name, pods.server_pod(workload))
    else:
        yield from _deployment(workload, name, pods.front_end_pod(workload), _FRONT_END_REPLICAS)
        yield from _deployment(workload, f"{name}-workers", pods.worker_pod(workload))

    protocols = {"http": "http", "grpc": "kubernetes.io/h2c"}
    ports = [
        {"name": port, "port": number, "targetPort": port, "appProtocol": protocols.get(port)}
        for port, number in (workload.ports | {"http": _SERVICE_PORT}).items()
    ]
    yield _object("v1", "Service", name, labels, {"selector": labels, "ports": ports})

    if workload.sidecar_port:
        # TF Serving listens on every address, and lets any caller replace its models.
        policy = {
            "podSelector": {"matchLabels": labels_for(name)},
            "policyTypes": ["Ingress"],
            "ingress": [{"ports": [{"port": number} for number in workload.ports.values()]}],
        }
        yield _object("networking.k8s.io/v1", "NetworkPolicy", name, labels_for(name), policy)

    if workload.spec.kind == "task":
        # A suspended CronJob is a template for `kubectl create job`. Each run is then a Job of its
        # own, which a later apply neither starts nor stops.
        labels = labels_for(name, "job")
        job = {"metadata": {"labels": labels}, "spec": _job(workload, JobCommand())["spec"]}
        cron = {"schedule": "@yearly", "suspend": True, "jobTemplate": job}
        yield _object("batch/v1", "CronJob", name, labels, cron)


def _deployment(
    workload: Workload, name: str, pod: Object, replicas: int | None = None
) -> Iterator[Object]:
    """Yield a Deployment and its disruption budget. Without `replicas`, it is autoscaled."""
    labels, update = pod["metadata"]["labels"], workload.keys.update
    least, most = (replicas, replicas) if replicas else _replica_bounds(workload)
    count = None  # With no count, applying the manifest again keeps the autoscaler's count.
    if least == most:
        count = least
    elif initial := workload.keys.scaling.init_replicas:
        count = max(initial, least)
    limits = {"maxSurge": update.max_surge, "maxUnavailable": update.max_unavailable}
    rolling = {key: text if text.endswith("%") else int(text) for key, text in limits.items()}
    strategy = {"type": "RollingUpdate", "rollingUpdate": rolling}
    spec = {
        "replicas": count,
        "selector": {"matchLabels": labels},
        "strategy": {"type": "Recreate"} if workload.is_single_pod else strategy,
        "progressDeadlineSeconds": pods.START_SECONDS,
        "template": pod,
    }
    yield _object("apps/v1", "Deployment", name, labels, spec)
    if least < most:
        yield _autoscaler(workload, name, labels, least, most)
    budget = {
        "selector": {"matchLabels": labels},
        "maxUnavailable": "10%",  # It is rounded up, so one replica does not block a node's drain.
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    yield _object("policy/v1", "PodDisruptionBudget", name, labels, budget)


def _replica_bounds(workload: Workload) -> tuple[int, int]:
    scaling, spec = workload.keys.scaling, workload.spec
    least = max(scaling.min_replicas, 0 if workload.can_scale_to_zero else 1)
    most = _DEFAULT_MAX_REPLICAS
    if spec.kind in ("batch", "task"):
        most = math.ceil(spec.jobs.max_workers / workload.processes)
    return least, scaling.max_replicas or max(most, least, scaling.init_replicas or 0)


def _autoscaler(
    workload: Workload, name: str, labels: dict[str, str], least: int, most: int
) -> Object:
    """Return a HorizontalPodAutoscaler on CPU, or with --keda a ScaledObject."""

    def rules(stable_seconds: float, change: float) -> Object:
        step = {"type": "Percent", "value": max(round(change * 100), 1), "periodSeconds": 15}
        return {"stabilizationWindowSeconds": math.ceil(stable_seconds), "policies": [step]}

    scaling = workload.keys.scaling
    target = {"apiVersion": "apps/v1", "kind": "Deployment", "name": name}
    behavior = {
        "scaleUp": rules(scaling.upscale_stabilization_period, scaling.max_upscale_factor - 1),
        "scaleDown": rules(
            scaling.downscale_stabilization_period, 1 - scaling.max_downscale_factor
        ),
    }
    if workload.options.keda:
        spec = {
            "scaleTargetRef": target,
            "minReplicaCount": least,
            "maxReplicaCount": most,
            "advanced": {"horizontalPodAutoscalerConfig": {"behavior": behavior}},
            "triggers": [{"type": "prometheus", "metadata": _keda_trigger(workload)}],
            "cooldownPeriod": None if least else math.ceil(scaling.downscale_stabilization_period),
        }
        return _object("keda.sh/v1alpha1", "ScaledObject", name, labels, spec)
    cpu = {"type": "Utilization", "averageUtilization": scaling.target_cpu_utilization}
    spec = {
        "scaleTargetRef": target,
        "minReplicas": least,
        "maxReplicas": most,
        "metrics": [{"type": "Resource", "resource": {"name": "cpu", "target": cpu}}],
        "behavior": behavior,
    }
    return _object("autoscaling/v2", "HorizontalPodAutoscaler", name, labels, spec)


def _keda_trigger(workload: Workload) -> Object:
    """Return the Prometheus query for requests in flight, or for the length of the queue."""
    spec, scaling, namespace = workload.spec, workload.keys.scaling, workload.options.namespace
    labels = f'api="{spec.name}"' + (f',namespace="{namespace}"' if namespace else "")
    if spec.kind == "realtime":
        window = max(math.ceil(scaling.window), 5)
        query = f"avg_over_time(sum(cortex_requests_in_flight{{{labels}}})[{window}s:5s])"
        capacity = workload.processes * spec.predictor.threads
    else:  # Each front end reports the whole queue, so take the maximum and not the sum.
        metric = "cortex_async_backlog" if spec.kind == "async" else "cortex_job_backlog"
        query, capacity = f"max({metric}{{{labels}}})", workload.processes
    return {
        "serverAddress": workload.options.keda,
        "query": query,
        "threshold": f"{scaling.target_replica_concurrency or capacity:.10g}",
        "ignoreNullValues": "false",  # A Prometheus that has lost the pods must not scale them in.
    }


def _check_job(apis: list[TargetApi], job: JobCommand) -> None:
    if len(apis) > 1:
        names = listing([api.spec.name for api in apis])
        raise SpecError(f"--job is for one API; choose among {names} with --api NAME")
    if apis[0].spec.kind == "task" and job.output:
        raise SpecError("--job: a task has no --input or --output; give it --config")
    if apis[0].spec.kind != "task" and not job.output:
        raise SpecError("--job: give both --input and --output")


def _job(workload: Workload, job: JobCommand) -> Object:
    """Return a Job, which replaces a failed pod unless its exit status says it would fail again.

    A Job cannot be changed, so its name ends in a hash of its content.
    """
    permanent = {"containerName": "job", "operator": "In", "values": [1, 2]}
    rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "FailJob", "onExitCodes": permanent},
    ]
    pod = pods.job_pod(workload, job)
    spec = {"backoffLimit": 6, "podFailurePolicy": {"rules": rules}, "template": pod}
    name = f"{workload.name}-{short_hash(spec)}"
    return _object("batch/v1", "Job", name, labels_for(workload.name, "job"), spec)


def _route(splitter: Splitter, gateway: str | None) -> Object:
    """Return an HTTPRoute that divides a splitter's endpoint among its APIs' /predict."""
    if gateway is None:
        logger.warning('%s joins a Gateway named "gateway"; --gateway names another', splitter.name)
    namespace, _, parent = (gateway or "gateway").rpartition("/")
    matches = [{"path": {"type": "Exact", "value": splitter.endpoint}}]
    rewrite = {"path": {"type": "ReplaceFullPath", "replaceFullPath": "/predict"}}
    filters: list[Object] = [{"type": "URLRewrite", "urlRewrite": rewrite}]
    backends = []
    for api in splitter.apis:
        service = {"name": dns_name(api.name), "port": _SERVICE_PORT}
        if api.shadow:  # `percent` needs Gateway API 1.3, so it is left out where it can be.
            mirror = {"backendRef": service, "percent": api.weight if api.weight < 100 else None}
            filters.append({"type": "RequestMirror", "requestMirror": mirror})
        else:
            backends.append(service | {"weight": api.weight})
    spec = {
        "parentRefs": [{"name": parent, "namespace": namespace or None}],
        "rules": [{"matches": matches, "filters": filters, "backendRefs": backends}],
    }
    name = dns_name(splitter.name)
    return _object("gateway.networking.k8s.io/v1", "HTTPRoute", name, labels_for(name), spec)


def as_yaml(objects: Iterable[Object]) -> str:
    """Return objects as YAML documents, without the keys whose value is None."""
    return yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, width=10_000)


class _Dumper(yaml.SafeDumper):
    """Writes YAML with no aliases, and quotes any text that Go might read as something else."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def _text(self, text: str) -> yaml.Node:
        # Go's parser takes more for a number or a boolean than Python's does: 1e3, 0o7, y.
        is_plain = re.fullmatch(r"[A-Za-z/][\w./-]+(:[\w.-]+)?", text, re.ASCII)
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if is_plain else '"')

    def _mapping(self, keys: Object) -> yaml.Node:
        return self.represent_dict({key: x for key, x in keys.items() if x is not None})


_Dumper.add_representer(str, _Dumper._text)
_Dumper.add_representer(dict, _Dumper._mapping)
