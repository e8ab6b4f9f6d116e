"""A rendered pod answers on whichever of IPv4 and IPv6 its node has.

It listens on every address, so it runs in a network namespace that has only loopback.
"""

import json
import re
import subprocess
import sys

import pytest

from conformance.tools import output, tool
from tests.support import models
from tests.support.manifests import Manifests, variables
from tests.support.server import CORTEX, ROOT

NODES = {
    "dual stack": ("true", ["127.0.0.1", "[::1]"]),
    "IPv6 only": ("ip -4 address flush dev lo", ["[::1]"]),
    "IPv6 switched off": ("echo 1 >/proc/sys/net/ipv6/conf/lo/disable_ipv6", ["127.0.0.1"]),
    "no IPv6 at all": ("true", ["127.0.0.1"]),
}
CALLS = """
import json, sys, grpc, requests

for host in sys.argv[1:]:
    assert requests.get(f"http://{host}:8888/readyz").ok
    print(json.dumps(requests.post(f"http://{host}:8888/predict", json=[1]).json()))
    live = "/inference.GRPCInferenceService/ServerLive"
    grpc.insecure_channel(f"{host}:8500").unary_unary(live)(b"", timeout=60)
"""


@pytest.mark.parametrize("node", NODES)
def test_pod_answers_on_every_address_of_its_node(node, engine, project, launch, tmp_path):
    unshare = [tool("unshare"), "--user", "--map-root-user", "--net"]
    if subprocess.call([*unshare, "true"]):
        pytest.skip("network namespaces are not allowed here")
    setup, hosts = NODES[node]
    folder = project("predictor: {models: {path: m.onnx}}", files={"m.onnx": models.times(2)})
    rendered = variables(Manifests(folder, "--env=CORTEX_GRPC_PORT=8500").pod())
    env = {name: x for name, x in rendered.items() if name.endswith(("_HOST", "_PORT"))}
    if node == "no IPv6 at all":
        files = {"sitecustomize.py": "import socket; socket.has_ipv6 = False"}
        env["PYTHONPATH"] = models.write_files(tmp_path / "site", files)
    script = f'{tool("ip")} link set lo up && {setup} && exec "$@"'
    command = [*unshare, "sh", "-c", script, "sh", CORTEX, "serve"]
    server = launch(folder, "--access-log", env=env, command=command)
    server.expect("serving .* at ")

    enter = [tool("nsenter"), f"--target={server.popen.pid}", "--user", "--net"]
    enter += ["--preserve-credentials", "env", "no_proxy=*", "no_grpc_proxy=127.0.0.1,::1"]
    answers = output(*enter, sys.executable, "-c", CALLS, *hosts, cwd=ROOT).splitlines()
    assert list(map(json.loads, answers)) == [{"y": [2]}] * len(hosts)
    server.expect(rf"(?<![:\w]){re.escape(hosts[-1].strip('[]'))} ")
    assert "::ffff:" not in server.log
