"""What `cortex manifests` prints, put to a real API server."""

import pytest

from conformance.cluster import Cluster
from tests.support.manifests import EVERYTHING, Manifests
from tests.support.process import eventually

AWKWARD = f"""
name: 9_{"Long." * 25}
predictor: {{path: predictor.py}}
async: true
"""
CASES = {
    "plain": (EVERYTHING, []),
    "keda": (
        EVERYTHING,
        ["--keda=http://p:9090", "--gateway=edge/public", "--namespace=keda", "--secret=keys"],
    ),
    "job": (EVERYTHING, ["--api=graph", "--job=--input s3://b/in --output s3://b/out"]),
    "awkward": (
        AWKWARD,
        [
            f"--env={x}"
            for x in ("CORTEX_GRPC_PORT=8500", "A=y", "B=1e3", "C=0o7", "D=é\n$(A)", "E=")
        ],
    ),
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster.start()


@pytest.mark.parametrize("case", CASES)
def test_every_object_and_pod_is_accepted_at_the_restricted_level(cluster, project, case):
    spec, flags = CASES[case]
    made = Manifests(project(spec, "pass"), "--spec=/app/spec.json", *flags)
    cluster.restricted_namespace(case)
    for _ in ("first", "again"):
        applied = cluster.apply(case, made.text)
        assert (applied.returncode, applied.stderr) == (0, "")
        assert len(applied.stdout.splitlines()) == len(made.objects)
    for name in made.names("CronJob"):
        cluster.must("create", "job", "run", f"--from=cronjob/{name}", f"--namespace={case}")

    # The level is enforced on pods, which the controllers make.
    owners = [each["spec"] for each in made.objects if "template" in each["spec"]]
    count = sum(each.get("replicas", 1) for each in owners) + len(made.names("CronJob"))
    eventually(lambda: len(cluster.get(case, "pods")) == count)
    if case == "awkward":
        (pod,) = cluster.get(case, "pods")
        given = {x["name"]: x.get("value", "") for x in pod["spec"]["containers"][0]["env"]}
        assert [given[name] for name in "ABCDE"] == ["y", "1e3", "0o7", "é\n$$(A)", ""]


def test_an_apply_keeps_scaled_replicas_and_a_running_task(cluster, project):
    text = Manifests(project(EVERYTHING, "pass")).text
    cluster.restricted_namespace("again")
    cluster.must("apply", "--namespace=again", "-f-", text=text)
    cluster.must("scale", "deployment/graph", "--replicas=7", "--namespace=again")
    cluster.must("create", "job", "run", "--from=cronjob/train", "--namespace=again")
    cluster.must("apply", "--namespace=again", "-f-", text=text)
    counts = {x["metadata"]["name"]: x["spec"]["replicas"] for x in cluster.get("again", "deploy")}
    (job,) = cluster.get("again", "jobs")
    assert (counts["graph"], job["spec"]["suspend"]) == (7, False)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("runAsNonRoot: true", "runAsNonRoot: false", "would violate PodSecurity"),
        ("startupProbe", "startProbe", "startProbe"),
        ("minReplicaCount", "minReplicas", "minReplicas"),
        ("replaceFullPath", "fullPath", "fullPath"),
    ],
)
def test_that_server_refuses_a_spoilt_manifest(cluster, project, old, new, complaint):
    text = Manifests(project(EVERYTHING, "pass"), "--keda=http://p:9090").text
    cluster.restricted_namespace(name := old.lower().partition(":")[0])
    applied = cluster.apply(name, text.replace(old, new))
    assert applied.returncode == 1
    assert complaint in applied.stderr
