"""The port that serves only metrics."""

import requests

from tests.support.process import TIMEOUT


def test_metrics_port_has_one_path_and_checks_the_host(job_project):
    port = job_project.worker("--metrics-port", 0).side_port("metrics")

    def status(path, **headers):
        url = f"http://127.0.0.1:{port}{path}"
        return requests.get(url, headers=headers, timeout=TIMEOUT).status_code

    assert (status("/metrics/?a=b"), status("/predict")) == (200, 404)
    assert status("/metrics", Host="example.com") == 403
