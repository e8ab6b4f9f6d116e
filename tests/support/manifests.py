"""Runs `cortex manifests` on a project with every kind of API, and reads what it prints."""

import io
import logging
from unittest import mock

import yaml
from click.testing import CliRunner

from cortex.cli import main
from cortex.lib.log import logger

EVERYTHING = """
- name: Classic_v1.2
  kind: RealtimeAPI
  predictor: {type: python, path: predictor.py, shm_size: 128Mi, processes_per_replica: 2}
  compute: {cpu: 4, mem: 2G, gpu: 1}
  autoscaling:
    min_replicas: 2
    max_replicas: 20
    init_replicas: 3
    target_replica_concurrency: 1.5
    window: 30s
    max_upscale_factor: 3
    downscale_stabilization_period: 10m
  update_strategy: {max_surge: 2, max_unavailable: 0%}
- name: graph
  kind: RealtimeAPI
  predictor:
    type: tensorflow
    path: predictor.py
    models: {path: "s3://b/graph/"}
    threads_per_process: 8
    server_side_batching: {max_batch_size: 8, batch_interval: 50ms}
  compute: {cpu: 1, mem: 1Gi, gpu: 2}
- name: fixed
  kind: RealtimeAPI
  predictor: {type: python, path: predictor.py}
  compute: {inf: 1}
  autoscaling: {min_replicas: 3, max_replicas: 3}
- name: later
  kind: AsyncAPI
  predictor: {type: python, path: predictor.py}
  queue: {type: sqs}
  jobs: {state: "s3://b/state"}
  autoscaling: {min_replicas: 0}
- name: scores
  kind: BatchAPI
  predictor: {type: python, path: predictor.py}
  queue: {type: sqs}
  jobs: {state: "s3://b/state"}
- name: train
  kind: TaskAPI
  definition: {path: predictor.py}
- name: split
  kind: TrafficSplitter
  networking: {endpoint: /v1/classify/}
  apis:
    - {name: Classic_v1.2, weight: 80}
    - {name: graph, weight: 20}
    - {name: fixed, weight: 100, shadow: true}
"""


class Manifests:
    """Holds the output of one run of `cortex manifests`."""

    def __init__(self, *arguments, status=0):
        """Run the command in this process, without changing this process's log."""
        notes, own = io.StringIO(), logging.Logger("notes")
        own.addHandler(logging.StreamHandler(notes))
        with (
            mock.patch("cortex.cli.options.configure_logging"),
            mock.patch.multiple(logger, info=own.info, warning=own.warning),
        ):
            command = ["manifests", "--image=team/api:3", *map(str, arguments)]
            done = CliRunner().invoke(main, command)
        assert done.exit_code == status, (done.stderr, done.exception)
        assert done.exception is None or isinstance(done.exception, SystemExit)
        self.text, self.log = done.stdout, notes.getvalue() + done.stderr
        self.objects = list(yaml.safe_load_all(self.text))

    def names(self, kind):
        return [each["metadata"]["name"] for each in self.objects if each["kind"] == kind]

    def spec(self, kind, name=None):
        found = (each for each in self.objects if each["kind"] == kind)
        (one,) = (each for each in found if name in (None, each["metadata"]["name"]))
        return one["spec"]

    def pod(self, name=None, kind="Deployment"):
        return self.spec(kind, name)["template"]["spec"]


def variables(pod):
    """Return the environment of a pod's first container."""
    listed = pod["containers"][0]["env"]
    return {each["name"]: each["value"].replace("$$", "$") for each in listed if "value" in each}
