import json
import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from cortex.config.keys import Size
from cortex.tools.deploy.cluster_keys import Millicores
from cortex.tools.deploy.manifests import as_yaml
from cortex.tools.deploy.pods import quantity
from cortex.tools.deploy.workload import dns_name
from tests.support.manifests import EVERYTHING, Manifests, variables

PLAIN = "name: api\npredictor: {path: predictor.py}\n"
KEDA = "--keda=http://prometheus.monitoring:9090"


@pytest.fixture
def render(project, monkeypatch, tmp_path):
    monkeypatch.setenv("CORTEX_CACHE_DIR", str(tmp_path / "cache"))
    return lambda spec, *flags, **options: Manifests(project(spec, "pass"), *flags, **options)


def test_every_api_gets_its_objects(render):
    made = render(EVERYTHING)
    servers = ["classic-v1-2", "graph", "fixed", "later", "scores", "train"]
    workers = ["later-workers", "scores-workers"]
    assert made.names("Service") == servers
    assert sorted(made.names("Deployment")) == sorted(servers + workers)
    assert made.names("PodDisruptionBudget") == made.names("Deployment")
    assert made.names("HorizontalPodAutoscaler") == ["classic-v1-2", "graph", *workers]
    for name in servers:
        wanted = made.spec("Service", name)["selector"].items()
        pods = (x for x in made.objects if "template" in x["spec"])
        chosen = [x for x in pods if wanted <= x["spec"]["template"]["metadata"]["labels"].items()]
        assert [each["metadata"]["name"] for each in chosen] == [name]
    assert render(EVERYTHING).text == made.text
    assert render(EVERYTHING, "--api=fixed").names("Deployment") == ["fixed"]


def test_cortexs_keys_give_resources_replicas_and_the_update(render):
    made = render(EVERYTHING)
    deployment, pod = made.spec("Deployment", "classic-v1-2"), made.pod("classic-v1-2")
    assert pod["containers"][0]["resources"] == {
        "requests": {"cpu": "4000m", "memory": "2G"},
        "limits": {"nvidia.com/gpu": 1},
    }
    assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "128Mi"}} in pod["volumes"]
    assert variables(pod)["OMP_NUM_THREADS"] == "2"
    assert variables(pod)["CORTEX_API_NAME"] == "Classic_v1.2"
    assert deployment["replicas"] == made.spec("Deployment", "fixed")["replicas"] == 3
    assert "replicas" not in made.spec("Deployment", "graph")
    assert deployment["strategy"]["rollingUpdate"] == {"maxSurge": 2, "maxUnavailable": "0%"}
    scaler = made.spec("HorizontalPodAutoscaler", "classic-v1-2")
    assert (scaler["minReplicas"], scaler["maxReplicas"]) == (2, 20)
    assert scaler["behavior"]["scaleUp"]["policies"][0]["value"] == 200
    assert scaler["behavior"]["scaleDown"]["stabilizationWindowSeconds"] == 600
    assert '"target_replica_concurrency", "window" would need --keda' in made.log


def test_early_cortex_had_the_counts_under_compute(render):
    spec = """
        - {kind: deployment, name: app}
        - kind: api
          name: a
          predictor: {type: python, path: predictor.py}
          compute: {min_replicas: 2, max_replicas: 4, target_cpu_utilization: 60, max_surge: 1}
    """
    made = render(spec)
    scaler = made.spec("HorizontalPodAutoscaler")
    assert (scaler["minReplicas"], scaler["maxReplicas"]) == (2, 4)
    assert scaler["metrics"][0]["resource"]["target"]["averageUtilization"] == 60
    assert made.spec("Deployment")["strategy"]["rollingUpdate"]["maxSurge"] == 1


@pytest.mark.parametrize(
    ("limits", "flags", "delay", "grace"),
    [
        ("{}", [], 10, 72),
        ("{timeout: 5s}", [], 10, 40),
        ("{timeout: 10m}", [], 10, 612),
        ("{drain_delay: 2s, shutdown_grace: 8s}", [], 2, 8),
        ("{shutdown_grace: 8s}", [], 10, 18),
        ("{}", ["--env=CORTEX_DRAIN_DELAY=1m", "--env=CORTEX_SHUTDOWN_GRACE=90s"], 60, 90),
    ],
)
def test_probe_delay_and_grace_fit_inside_one_another(render, limits, flags, delay, grace):
    pod = render(f"{PLAIN}limits: {limits}", *flags).pod()
    probe, given = pod["containers"][0]["readinessProbe"], variables(pod)
    assert given["CORTEX_DRAIN_DELAY"] == f"{delay}s"
    assert given["CORTEX_SHUTDOWN_GRACE"] == f"{grace}s"
    assert probe["periodSeconds"] * probe["failureThreshold"] <= delay
    assert pod["terminationGracePeriodSeconds"] == grace + 5


def test_tensorflow_gets_a_sidecar_with_the_gpu_and_a_network_policy(render):
    made = render(EVERYTHING, "--api=graph")
    template = made.spec("Deployment")["template"]
    (sidecar,), (api,) = template["spec"]["initContainers"], template["spec"]["containers"]
    assert sidecar["resources"]["limits"] == {"nvidia.com/gpu": 2}
    assert api["resources"] == {"requests": {"cpu": "500m", "memory": "512Mi"}}
    assert f"--port={variables(made.pod())['CORTEX_TF_BASE_SERVING_PORT']}" in sidecar["command"]
    batching = template["metadata"]["annotations"]["cortex-serve/batching.config"]
    assert "max_batch_size { value: 8 } batch_timeout_micros { value: 50000 }" in batching
    assert made.spec("NetworkPolicy")["ingress"] == [{"ports": [{"port": 8888}]}]

    order = "--job=--input s3://b/in --output s3://b/out"
    (job,) = render(EVERYTHING, "--api=graph", order).spec("Job")["template"]["spec"]["containers"]
    assert job["command"][-1] == "--own-tf-serving"

    alone = render(EVERYTHING, "--api=graph", "--no-sidecar").pod()
    assert "initContainers" not in alone
    assert alone["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": 2}


def test_keda_takes_the_autoscalers_place(render):
    made = render(EVERYTHING, KEDA, "--namespace=ml")
    assert made.names("HorizontalPodAutoscaler") == []
    assert {each["metadata"]["namespace"] for each in made.objects} == {"ml"}
    trigger = made.spec("ScaledObject", "classic-v1-2")["triggers"][0]["metadata"]
    in_flight = 'cortex_requests_in_flight{api="Classic_v1.2",namespace="ml"}'
    assert trigger["query"] == f"avg_over_time(sum({in_flight})[30s:5s])"
    assert trigger["threshold"] == "1.5"
    assert made.spec("ScaledObject", "later-workers")["minReplicaCount"] == 0
    assert made.spec("ScaledObject", "scores-workers")["maxReplicaCount"] == 16


def test_queue_in_a_file_is_one_pod_on_a_volume(render):
    made = render(f"{PLAIN}async: true")
    deployment = made.spec("Deployment")
    assert (deployment["replicas"], deployment["strategy"]) == (1, {"type": "Recreate"})
    mounts = made.pod()["containers"][0]["volumeMounts"]
    assert {"name": "state", "mountPath": variables(made.pod())["CORTEX_STATE_DIR"]} in mounts
    assert made.names("PersistentVolumeClaim") == ["api-state"]
    assert made.names("HorizontalPodAutoscaler") == []


def test_an_apply_neither_starts_nor_stops_a_task(render):
    made = render(EVERYTHING)
    assert (made.names("Job"), made.spec("CronJob", "train")["suspend"]) == ([], True)
    assert "kubectl create job train-$(date +%s) --from cronjob/train\n" in made.log


def test_job_runs_the_command_that_was_given(render):
    flags = """--input s3://b/in --output s3://b/out --config '{"price": "$(HOME)"}'"""
    (job,) = render(PLAIN, f"--job={flags}").objects
    pod = job["spec"]["template"]["spec"]
    assert pod["containers"][0]["command"][-1] == '{"price": "$$(HOME)"}'
    assert variables(pod)["CORTEX_JOB_STATE"] == "s3://b/out-state"
    assert render(PLAIN, f"--job={flags} --workers 2").names("Job") != [job["metadata"]["name"]]


def test_splitter_is_a_route(render):
    made = render(EVERYTHING, "--api=split", "--gateway=edge/public")
    assert len(made.objects) == 1
    assert made.spec("HTTPRoute")["parentRefs"] == [{"name": "public", "namespace": "edge"}]
    (rule,) = made.spec("HTTPRoute")["rules"]
    assert rule["matches"] == [{"path": {"type": "Exact", "value": "/v1/classify"}}]
    assert rule["backendRefs"] == [
        {"name": "classic-v1-2", "port": 80, "weight": 80},
        {"name": "graph", "port": 80, "weight": 20},
    ]
    assert rule["filters"][1]["requestMirror"] == {"backendRef": {"name": "fixed", "port": 80}}

    apis = "[{name: a, weight: 100}, {name: b, weight: 10, shadow: true}]"
    alone = render(f"- {{name: s, kind: TrafficSplitter, apis: {apis}}}")
    assert alone.spec("HTTPRoute")["rules"][0]["filters"][1]["requestMirror"]["percent"] == 10
    assert "a is not in this file" in alone.log


def test_pods_listen_on_ipv4_and_ipv6(render):
    made = render(EVERYTHING)
    assert {variables(made.pod(name))["CORTEX_HOST"] for name in made.names("Deployment")} == {"*"}


def test_keys_come_from_a_secret_and_the_host_from_the_node(render):
    made = render(PLAIN, "--secret=keys", "--service-account=reader", "--env=OMP_NUM_THREADS=7")
    (api,) = made.pod()["containers"]
    assert api["envFrom"] == [{"secretRef": {"name": "keys", "optional": False}}]
    host = {"name": "HOST_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.hostIP"}}}
    assert host in api["env"]
    assert [x["value"] for x in api["env"] if x["name"] == "OMP_NUM_THREADS"] == ["7"]
    assert made.pod()["serviceAccountName"] == "reader"


def test_pushed_spec_alone_gives_the_same_manifests(render, project, cortex, bucket):
    folder = project(EVERYTHING, "pass")
    url = cortex("push", folder, bucket.url, "--no-check").stdout.strip()
    from_afar = cortex("manifests", "--image=team/api:3", f"--spec={url}").stdout
    assert from_afar == render(EVERYTHING, f"--spec={url}").text == Manifests(url).text
    assert variables(Manifests(url).pod("fixed"))["CORTEX_API_SPEC"] == url


def test_manifests_follow_the_pushed_spec_and_not_a_folder_changed_since(project, cortex, bucket):
    spec = """
        - name: api
          kind: RealtimeAPI
          predictor: {path: predictor.py, models: {path: m}}
          compute: {mem: %s}
        - {name: split, kind: TrafficSplitter, apis: [{name: api, weight: 100}]}
    """
    folder = project(spec % "8Gi", "class PythonPredictor: ...", {"m/1/saved_model.pb": b"x"})
    url = cortex("push", folder, bucket.url, "--no-check").stdout.strip()
    project(spec % "1Gi")
    printed = cortex("manifests", "--image=team/api:3", f"--spec={url}", cwd=folder).stdout
    made = Manifests(folder, f"--spec={url}")
    assert (printed, "TARGET is not read" in made.log) == (made.text, True)
    assert made.pod()["containers"][0]["resources"]["requests"]["memory"] == "8Gi"
    assert "initContainers" not in made.pod()
    assert made.names("HTTPRoute") == ["split"]


def test_spec_that_cortex_stored_has_durations_in_nanoseconds(render, tmp_path):
    spec = {"name": "a", "id": "1", "project_key": "p.zip", "compute": {"cpu": "1", "gpu": 0}}
    spec |= {"predictor": {"type": "python", "path": "p.py"}, "autoscaling": {"window": 20 * 10**9}}
    (path := tmp_path / "spec.json").write_text(json.dumps(spec))
    assert "[20s:5s]" in Manifests(path, KEDA).text


@pytest.mark.parametrize(
    ("keys", "error"),
    [
        ("compute: {cpus: 2}", r'cortex.yaml:3: unknown key "cpus" in compute; did you mean "cpu"'),
        ("compute: {cpu: lots}", r"compute.cpu: expected 1m to 1024 cores"),
        ("compute: {mem: 512}", r"512 bytes; give a unit"),
        ("autoscaling: {min_replicas: 5, max_replicas: 2}", r"max_replicas: expected 5 or more"),
        ("autoscaling: {init_replicas: 9, max_replicas: 2}", r"init_replicas: expected a count"),
        ("update_strategy: {max_surge: 0, max_unavailable: 0%}", r"no replica could be replaced"),
        ("async: true\nautoscaling: {min_replicas: 2}", r"cannot share a queue that is a file"),
        ("async: true\nqueue: {type: sqs}", r"must share their state"),
    ],
)
def test_keys_that_cannot_work_are_refused(render, keys, error):
    failed = render(PLAIN + keys, status=1)
    assert re.search(error, failed.log), failed.log
    assert failed.text == ""


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ("weight: 80", "weight: 70", "the weights add up to 90"),
        ("{name: graph,", "{name: later,", '"later" is not a realtime API'),
        ("{name: graph,", "{name: fixed,", '"fixed" is there twice'),
        ("- name: fixed", "- name: later_workers", 'a Deployment named "later-workers"'),
    ],
)
def test_apis_that_do_not_fit_together_are_refused(render, old, new, error):
    assert error in render(EVERYTHING.replace(old, new), status=1).log


@pytest.mark.parametrize(
    ("flag", "status", "error"),
    [
        ("--env=CORTEX_API_KEYS=k", 2, "put it in a Secret"),
        ("--env=HF_TOKEN=k", 2, "put it in a Secret"),
        ("--env=AZURE_STORAGE_CONNECTION_STRING=k", 2, "put it in a Secret"),
        ("--env=DATABASE=postgres://me:secret@db/x", 2, "put it in a Secret"),
        ("--job=--input https://h/rows.csv?sig=k --output s3://b/o", 2, "would be printed"),
        ("--env=NAME", 2, "expected NAME=VALUE"),
        ("--env=CORTEX_SERVING_PORT=80", 1, "expected 1024 to 65535"),
        ("--env=CORTEX_GRPC_PORT=8888", 1, "one port twice"),
        ("--env=CORTEX_DRAIN_DELAY=soon", 1, "CORTEX_DRAIN_DELAY: expected a duration"),
        ("--image=a b", 2, "expected a name such as"),
        ("--namespace=ML", 2, "small letters"),
        ("--spec=spec.json", 2, "expected an s3:// URL"),
        ("--keda=http://me:secret@p", 2, "no password"),
        ("--job=--input rows.csv --output s3://b/o", 2, "give s3:// URLs"),
        ("--job=--inptu s3://b/i", 2, "--input"),
        ("--job='", 2, "no closing quotation"),
        ("--job=", 1, "give both --input and --output"),
    ],
)
def test_wrong_flag_is_named(render, flag, status, error):
    assert error in render(PLAIN, flag, status=status).log


@given(st.from_regex(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}", fullmatch=True))
def test_any_name_of_an_api_gives_names_that_kubernetes_takes(name):
    assert re.fullmatch(r"[a-z]([a-z0-9-]{0,50}[a-z0-9])?", dns_name(name))


@given(st.text() | st.sampled_from(["y", "no", "1e3", "0o7", "null", "1_000", "~", "a: b"]))
def test_text_stays_text(text):
    assert yaml.safe_load(as_yaml([{"value": text}])) == {"value": text}


@given(st.integers(1, 1024_000), st.integers(1, 2**40))
def test_amounts_keep_their_value(millicores, size):
    assert Millicores.parse(millicores / 1000) == Millicores.parse(f"{millicores}m") == millicores
    assert Size.parse(quantity(size)) == size


def test_pickle_gets_a_warning_about_its_variable(render, project):
    spec = "name: api\npredictor: {models: {path: m.joblib}}"
    project(spec, files={"m.joblib": b"\x80"})
    assert "need --env CORTEX_ALLOW_PICKLE=true" in render(spec).log
    assert "PICKLE" not in render(spec, "--env=CORTEX_ALLOW_PICKLE=true").log + render(PLAIN).log


def test_rollout_of_remote_models_needs_its_verdicts_in_s3(render):
    rolling = "name: api\npredictor: {models: {path: s3://b/m.onnx}}\nrollout: {mode: shadow}\n"
    for root in ("", "metadata_root: /tmp/verdicts"):
        assert "set metadata_root to an s3:// prefix" in render(rolling + root, status=1).log
    assert render(rolling + "metadata_root: s3://b/meta").names("Deployment") == ["api"]
